"""A usual step: the class's code runs for one parameter of each kind, and kernels do the same for all of them."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._compiler.frontend.recording.rules import range_of
from fusestep._compiler.frontend.recording.tapes import HostValues, Player, StandIn, picker
from fusestep._compiler.passes.precision import WEIGHT_KEYS, Codecs
from fusestep._integrations.recorded.recordings import Part, Recording
from fusestep._integrations.recorded.rehearsals import Actor, Rehearsal
from fusestep._integrations.recorded.snapshots import is_immutable
from fusestep._integrations.recorded.storing import Keeper, new_state, signature_of
from fusestep._native import Path, Signature
from fusestep._runtime.tensor_list import TensorList, trace_rewrite

_FILL = trace_rewrite(lambda _, number: number, "number")
_FEWEST_FOR_A_KERNEL = 16


class Kind:
    """Parameters of one group to which a step does the same."""

    def __init__(self, members: list[int], codecs: Codecs, part: Part) -> None:
        """`members` are their positions in the optimizer, and `part` is that of the first."""
        self.members, self.codecs, self.formula = members, codecs, part.formula
        self.group, self.has_gradients = part.actor.group, part.actor.param.grad is not None
        self.among = picker(members)
        self.host_keys = part.host_keys
        self.number_keys = [key for key, value in part.start.items() if not isinstance(value, Tensor)]
        self.makes_state = any(kind.is_new for kind in self.formula.state)
        self._signatures: dict[Any, Signature] = {}

    def is_uniform(self, states: Sequence[Any]) -> bool:
        """Returns whether all members still have the same numbers in their state."""
        for key in self.number_keys:
            if len(set(map(itemgetter(key), states))) > 1:
                return False
        return all(len(set(map(Tensor.item, map(itemgetter(key), states)))) == 1 for key in self.host_keys)

    def signature_for(self, scalars: tuple[float, ...], states: Sequence[Any]) -> Signature:
        ranges = tuple(map(range_of, scalars)) if self.codecs.state_bits else None
        if ranges not in self._signatures:
            self._signatures[ranges] = signature_of(self.formula, self.codecs, ranges, states)
        return self._signatures[ranges]


class Role(NamedTuple):
    """A parameter that stands for its kind."""

    position: int  # in the optimizer
    kind: int
    given: dict[Any, StandIn]  # the stand-ins that its state holds before the step
    left: list[tuple[Any, int]]  # the key and `id` of each that its state must hold afterwards
    scalars: Callable[[list[Any]], tuple[Any, ...]]  # picks the kernel's scalars from the step's arguments

    @staticmethod
    def of(position: int, kind: int, part: Part) -> "Role":
        given = {key: value for key, value in part.start.items() if type(value) is StandIn}
        return Role(position, kind, given, _stand_ins_in(part.actor.state), picker(part.positions))


def _stand_ins_in(state: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in state.items() if type(value) is StandIn]


class Outcome(NamedTuple):
    """What a replay has found: the step's result, the kernels to run, and the numbers to store."""

    result: Any
    kinds: list[tuple[Signature, tuple[Any, ...], int] | None]  # as `plan_kinds` takes them
    states: list[dict[Any, Any]]  # for each kind, as the step has left that of its first member


class Replay:
    """A step that has been recorded and checked, for one set of parameters, gradients and state."""

    def __init__(self, params: list[Tensor], kinds: list[Kind], roles: list[Role], recording: Recording) -> None:
        """`recording` is that of the roles."""
        self.params, self.kinds, self.roles = params, kinds, roles
        self.tape = tape = recording.recorder.tape()
        self._changes = recording.changes
        self._reads: list[Any] | None = None  # as in the first replay, which is of the step that was recorded
        scalars = [at for part in recording.parts for at in part.positions]
        self.kind_numbers = [0] * len(params)
        for number, kind in enumerate(kinds):
            for position in kind.members:
                self.kind_numbers[position] = number
        self.makes_state = any(kind.makes_state for kind in kinds)
        # A rate of 0 hides how a scalar depends on the parameter, so the step is recorded again when it moves.
        self._neutral = picker([at for at in scalars if abs(tape.arguments[at]) in (0, 1)])
        self._neutral_values = self._neutral(tape.arguments)

    def rehearse(self, rehearsal: Rehearsal, states: list[Any], keeper: Keeper, has_closure: bool) -> Outcome | None:
        """Follows the class's step. If that does anything else this time, it takes the step back and returns None."""
        try:
            if outcome := self._rehearse(rehearsal, states, keeper, has_closure):
                return outcome
        except (Unrecordable, Exception):  # a recording, or else the class's own step, will meet it again
            pass
        except BaseException:
            rehearsal.undo()
            raise
        rehearsal.undo()
        return None

    def _rehearse(self, rehearsal: Rehearsal, states: list[Any], keeper: Keeper, has_closure: bool) -> Outcome | None:
        for kind in self.kinds:
            if (kind.number_keys or kind.host_keys) and not kind.is_uniform(kind.among(states)):
                return None
        host_values: HostValues = {id(tensor): tensor for tensor, _ in rehearsal.before.host_values}
        actors = []
        for position, number, given, _, _ in self.roles:
            kind, state = self.kinds[number], keeper.as_seen(states[position])
            state.update(given)
            for key in kind.host_keys:
                state[key] = value = state[key].clone()
                host_values[id(value)] = value
            actors.append(Actor(kind.group, self.params[position], state))
        player = Player(self.tape, host_values)
        result = rehearsal.run(player, actors, has_closure or None)
        if not rehearsal.before.changes() <= self._changes:
            return None  # what it now writes, such as a count, may depend on how many parameters it has seen
        self._reads = rehearsal.reads if self._reads is None else self._reads
        if rehearsal.reads != self._reads:
            return None  # and so may what it now asks of its lists of parameters
        arguments = player.arguments
        if not self.tape.matches(arguments) or self._neutral(arguments) != self._neutral_values:
            return None

        found: dict[int, tuple[tuple[float, ...], list[Any], dict[Any, Any]]] = {}
        for role, (_, _, state) in zip(self.roles, actors, strict=True):
            others = [(key, value) for key, value in state.items() if type(value) is not StandIn]
            numbers = [(key, value.item() if id(value) in host_values else value) for key, value in others]
            scalars = tuple(map(float, role.scalars(arguments)))
            if _stand_ins_in(state) != role.left or not all(is_immutable(value) for _, value in numbers):
                return None
            if found.setdefault(role.kind, (scalars, numbers, state))[:2] != (scalars, numbers):
                return None  # two of a kind differ, so something depends on a parameter's position
        kinds = [
            (kind.signature_for(found[number][0], kind.among(states)), found[number][0], kind.group)
            if kind.has_gradients
            else None
            for number, kind in enumerate(self.kinds)
        ]
        return Outcome(result, kinds, [found[number][2] for number in range(len(kinds))])

    def with_new_state(self, outcome: Outcome, states: list[Any], keeper: Keeper) -> dict[Tensor, dict[Any, Any]]:
        """Returns copies of all parameters' dicts, with memory for the state that this step makes."""
        copies = {param: dict(state or {}) for param, state in zip(self.params, states, strict=True)}
        for kind, planned, left in zip(self.kinds, outcome.kinds, outcome.states, strict=True):
            for param in kind.among(self.params) if planned and kind.makes_state else ():
                made = new_state(kind.formula, planned[0], param)  # type: ignore[index]
                for key, dtype, *_ in kind.formula.state:
                    keeper.dtype_of(param, key, dtype)
                state = copies[param] | made
                copies[param] = {key: state.get(key) for key in left} | state  # in the order that the step gave them
        return copies

    def store_numbers(self, outcome: Outcome, states: list[Any], all_states: Any, keeper: Keeper) -> None:
        """Gives all members of each kind the numbers that the step has left in the state of its first."""
        for kind, left in zip(self.kinds, outcome.states, strict=True):
            members: Sequence[Any] = kind.among(states)
            if None in members:
                if not left:
                    continue
                members = [all_states.setdefault(param, {}) for param in kind.among(self.params)]
            first = members[0]
            for key in first.keys() - left.keys() - (WEIGHT_KEYS if keeper.has_encoded else set()):
                for state in members:
                    del state[key]
            for key, value in left.items():
                if type(value) is Tensor:
                    _store_host_value(members, key, value)
                elif type(value) is not StandIn and first.get(key, first) is not value:
                    for state in members:
                        state[key] = value


def _store_host_value(states: Sequence[dict[Any, Any]], key: Any, value: Tensor) -> None:
    old = states[0].get(key)
    if not (isinstance(old, Tensor) and (old.dtype, old.shape) == (value.dtype, value.shape)):
        for state in states:
            state[key] = value.clone()
    elif len(states) >= _FEWEST_FOR_A_KERNEL and value.dtype is torch.float32:
        TensorList.of(list(map(itemgetter(key), states)), _FILL, Path.KERNEL).rewrite(value.item())
    else:
        for state in states:
            state[key].copy_(value)
