"""Records one rehearsal, which is always taken back."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._compiler.frontend.recording.formulas import STATE, Formula, Subject, formulas_of
from fusestep._compiler.frontend.recording.recorder import Recorder, Restart
from fusestep._compiler.frontend.recording.tapes import is_host_value
from fusestep._compiler.ir import GRAD, PARAM
from fusestep._integrations.recorded.rehearsals import Actor, Rehearsal
from fusestep._integrations.recorded.snapshots import is_immutable
from fusestep._integrations.recorded.storing import Keeper
from fusestep._native.interrupts import Uninterrupted


class Part(NamedTuple):
    """What a recording shows of one parameter."""

    actor: Actor  # with its state after the step
    start: dict[Any, Any]  # its state before, with the tensors that the step got
    host_keys: tuple[Any, ...]  # the keys in `start` that hold host values, such as a step count
    formula: Formula
    positions: list[int]  # of its scalars on the tape
    behaviour: tuple[Any, ...]  # is equal for parameters to which the step has done the same


class Recording(NamedTuple):
    recorder: Recorder
    parts: list[Part]
    outside: list[Any]  # an outline of the groups and attributes after the step, and of its result
    changes: set[Any]  # where the step has written to the groups and attributes


def record(
    optimizer: Any,
    actors: Callable[[], Sequence[Actor]],
    keeper: Keeper,
    varying: set[Any],
    has_closure: bool,
    originals: Sequence[Tensor] = (),
) -> Recording:
    """Records a step of the parameters that `actors` gives. If those are copies of `originals`, they really step."""
    while True:
        recorder, rehearsal = Recorder(varying, executes=bool(originals)), Rehearsal(optimizer)
        with Uninterrupted():
            try:
                _list_copies(rehearsal, originals, cast := actors())
                return _recorded(recorder, rehearsal, cast, keeper, has_closure)
            except Restart:
                continue
            except Exception as error:  # the class's own step will raise it again, if it is no fault of the rehearsal's
                raise Unrecordable(f"it raised {type(error).__name__} while it was recorded: {error}") from error
            finally:
                rehearsal.undo()


def _list_copies(rehearsal: Rehearsal, originals: Sequence[Tensor], actors: Sequence[Actor]) -> None:
    """Lets the optimizer's own tables, such as one of names, find a copy where they find its original."""
    for table, _ in rehearsal.before.containers if originals else ():
        keys = set(map(id, table)) if isinstance(table, dict) else set()
        for original, actor in zip(originals, actors, strict=True):
            if id(original) in keys:
                table[actor.param] = table[original]
            elif keys and id(original) in table:
                table[id(actor.param)] = table[id(original)]


def _recorded(
    recorder: Recorder, rehearsal: Rehearsal, actors: Sequence[Actor], keeper: Keeper, has_closure: bool
) -> Recording:
    for tensor, _ in rehearsal.before.host_values:
        recorder.add_host_value(tensor)
    met = set(recorder.host_values)
    subjects = [_subject(recorder, keeper, owner, actor, met) for owner, actor in enumerate(actors)]
    starts = [dict(actor.state) for actor in actors]
    before = [_numbers_in(actor.state, recorder) for actor in actors]
    try:
        result = rehearsal.run(recorder, actors, has_closure or None)
    finally:
        if recorder.refusal:
            raise recorder.refusal
    kept = [id(tensor) for tensor, _ in rehearsal.after.host_values]
    kept += [id(value) for actor in actors for value in actor.state.values() if id(value) in recorder.host_values]
    if len(set(kept)) < len(kept):
        raise Unrecordable("it shares a one-element tensor between parameters")
    parts = []
    for actor, start, numbers, (formula, positions) in zip(
        actors, starts, before, formulas_of(recorder, subjects), strict=True
    ):
        scalars = [float(recorder.arguments[at]) for at in positions]
        behaviour = formula, repr(scalars), numbers, _numbers_in(actor.state, recorder)
        host_keys = tuple(key for key, value in start.items() if id(value) in recorder.host_values)
        parts.append(Part(actor, start, host_keys, formula, positions, behaviour))
    return Recording(recorder, parts, [rehearsal.after.outline(), result], rehearsal.before.changes())


def _subject(recorder: Recorder, keeper: Keeper, owner: int, actor: Actor, met: set[int]) -> Subject:
    """Tells the recorder of a parameter, and puts what the step is to get into its state."""
    _, param, state = actor
    recorder.add_parameter(owner, param)
    loaded: dict[str, Any] = {PARAM.name: recorder.symbols[id(param)], GRAD.name: recorder.gradients[id(param)]}
    for key, value in state.items():
        if is_host_value(value) and key not in recorder.varying:
            if id(value) in met:
                raise Unrecordable("it shares a one-element tensor between parameters")
            met.add(id(value))
            state[key] = value.clone()
            recorder.add_host_value(state[key], key)
        elif isinstance(value, Tensor):
            dtype = value.dtype if recorder.executes else keeper.dtype_of(param, key, value.dtype)
            loaded[f"{STATE}{key}"] = symbol = recorder.add(f"{STATE}{key}", owner, value, param, dtype)
            state[key] = symbol.tensor
    return Subject(param, {name: symbol for name, symbol in loaded.items() if symbol}, state)


def _numbers_in(state: dict[Any, Any], recorder: Recorder) -> tuple[Any, ...]:
    """Returns a parameter's state but for the values of its elements."""
    found: list[Any] = []
    for key, value in state.items():
        if isinstance(value, Tensor):
            found.append((key, value.dtype, repr(value.tolist()) if id(value) in recorder.host_values else None))
        elif is_immutable(value):
            found.append((key, None, repr(value)))
        else:
            raise Unrecordable(f"its state {key!r} is a {type(value).__name__}")
    return tuple(found)
