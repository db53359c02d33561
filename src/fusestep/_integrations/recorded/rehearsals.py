"""Runs a class's own step on some of its parameters, or on copies, under a mode that records or follows it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._integrations.recorded.reach import Reach, reach_of_step
from fusestep._integrations.recorded.snapshots import PLAIN, Snapshot, is_immutable
from fusestep._torch_internals.optimizers import step_without_hooks
from fusestep._torch_internals.recording import WITHOUT_HOOKS, NotCompiling

OUR_ATTRIBUTES = "_stepper", "_step_options", "_step_result"
_PYTORCHS = frozenset({"state", "param_groups", "params", "step", *WITHOUT_HOOKS, *OUR_ATTRIBUTES})


def named_in(holders: Iterable[Mapping[Any, Any]], reach: Reach) -> list[tuple[str, Any]]:
    """Returns the objects in an optimizer's attributes or groups that its code names, less what PyTorch put there."""
    return [
        (name, value)
        for holder in holders
        for name, value in holder.items()
        if type(name) is str and name in reach.names and type(value) not in PLAIN and name not in _PYTORCHS
    ]


class Actor(NamedTuple):
    """A parameter that a rehearsal steps, with its group's index and its state."""

    group: int
    param: Tensor
    state: dict[Any, Any]  # a copy of the dict, which the step may change


class Loss:
    """What a rehearsal's closure returns. The step may only return it too."""

    def __bool__(self) -> bool:
        raise Unrecordable("it reads the closure's result")


LOSS = Loss()


class ClosureCalled(BaseException):
    """Ends a rehearsal that was only to see whether the closure comes first."""


def _noting(name: str) -> Callable[..., Any]:
    method = getattr(list, name)

    def read(params: "_ChosenParams", *args: Any) -> Any:
        params.reads.append(args if name == "__getitem__" else name)
        return method(params, *args)

    return read


class _ChosenParams(list[Tensor]):
    """A group's parameters during a rehearsal. It notes each read, since the whole list could give another answer."""

    reads: list[Any]

    __iter__, __reversed__, __len__, __getitem__, __contains__, __add__, copy, index = map(
        _noting, ("__iter__", "__reversed__", "__len__", "__getitem__", "__contains__", "__add__", "copy", "index")
    )


class Rehearsal:
    """One run. What it does to the optimizer's groups and attributes stays, unless `undo` is called."""

    def __init__(self, optimizer: Any, has_shared_state: bool = True) -> None:
        """`has_shared_state` is whether `optimizer.state` may have keys that are no parameters."""
        self.optimizer, self.has_shared_state = optimizer, has_shared_state
        self._shared = self._shared_state()
        self._reach = reach = reach_of_step(optimizer.original)
        self._used = [value for _, value in named_in([vars(optimizer), *optimizer.param_groups], reach)]
        self.before = self.after = self._snapshot(self._shared)
        self.reads: list[Any] = []  # of the groups' lists of parameters
        self._closure_calls = 0

    def _shared_state(self) -> dict[Any, Any]:
        items = self.optimizer.state.items() if self.has_shared_state else ()
        return {key: value for key, value in items if not isinstance(key, Tensor)}

    def _snapshot(self, shared: dict[Any, Any]) -> Snapshot:
        attributes = vars(self.optimizer)
        state, groups = attributes["state"], attributes["param_groups"]
        left_out = [self.optimizer, state, *[group["params"] for group in groups], *map(attributes.get, OUR_ATTRIBUTES)]
        reach_of, (names, variables, *_) = attributes["_stepper"].reach_of, self._reach
        return Snapshot(
            [attributes, shared], left_out, self._used, variables, lambda code: reach_of(code, names).variables
        )

    def run(self, mode: TorchFunctionMode, actors: Sequence[Actor], closure: Any = None) -> Any:
        """Steps these parameters alone, and returns the step's result. A closure of True is one that returns `LOSS`."""
        optimizer, attributes = self.optimizer, vars(self.optimizer)
        groups, state, shared = optimizer.param_groups, optimizer.state, self._shared
        whole = [group["params"] for group in groups]
        chosen: list[list[Tensor]] = [[] for _ in groups]
        stand_in: Any = defaultdict(state.default_factory, shared) if isinstance(state, defaultdict) else dict(shared)
        for group, param, values in actors:
            chosen[group].append(param)
            stand_in[param] = values
        replaced = {name: attributes[name] for name in WITHOUT_HOOKS if name in attributes}
        arguments = () if closure is None else (self._closure if closure is True else closure,)
        step, grad_mode = step_without_hooks(optimizer.original), torch.is_grad_enabled()
        marks = [(vars(param), dict(vars(param))) for _, param, _ in actors]
        try:
            attributes.update(WITHOUT_HOOKS, state=stand_in)
            for group, params in zip(groups, chosen, strict=True):
                group["params"] = watched = _ChosenParams(params)
                watched.reads = self.reads
            with NotCompiling(), mode:
                result = step(optimizer, *arguments)
            is_intact = optimizer.state is stand_in and optimizer.param_groups is groups
            listed = [list(map(id, group["params"])) for group in groups]
        finally:
            torch.set_grad_enabled(grad_mode)  # a mode that has given up also refuses the end of a `no_grad` block
            for group, params in zip(groups, whole, strict=False):
                group["params"] = params
            for name in WITHOUT_HOOKS:
                attributes.pop(name, None)
            attributes.update(replaced, state=state)
            has_marked = any([_restore(*pair) for pair in marks])  # noqa: C419 - each of them is restored

        if has_marked:
            raise Unrecordable("it sets an attribute of a parameter")
        is_intact &= listed == [list(map(id, params)) for params in chosen]
        if not (is_intact and all(stand_in.get(param) is values for _, param, values in actors)):
            raise Unrecordable("it replaces its groups' parameters, or their dicts of state")
        if closure is True and not self._closure_calls:
            raise Unrecordable("it does not call the closure")
        if not (result is LOSS or is_immutable(result)):
            raise Unrecordable(f"it returns a {type(result).__name__}")
        if shared or len(stand_in) > len(actors):
            self._take_shared(stand_in, len(actors))
        self.after = self._snapshot(self._shared_state())  # which raises if a stand-in was kept
        return result

    def _take_shared(self, stand_in: dict[Any, Any], count: int) -> None:
        shared = {key: value for key, value in stand_in.items() if not isinstance(key, Tensor)}
        if len(stand_in) - len(shared) > count:
            raise Unrecordable("it keeps its own list of the parameters")
        self.has_shared_state = True
        self._set_shared(shared)

    def _set_shared(self, shared: dict[Any, Any]) -> None:
        state = self.optimizer.state
        for key in [key for key in state if not isinstance(key, Tensor) and key not in shared]:
            del state[key]
        state.update(shared)

    def _closure(self) -> Loss:
        self._closure_calls += 1
        if self._closure_calls > 1:
            raise Unrecordable("it calls the closure more than once")
        return LOSS

    def undo(self) -> None:
        """Takes back all that the run has changed."""
        self.before.restore()
        if self.has_shared_state:
            self._set_shared(self._shared)


def _restore(attributes: dict[str, Any], saved: dict[str, Any]) -> bool:
    """Puts a parameter's attributes back, and returns whether they had changed."""
    if len(attributes) == len(saved) and all(map(is_, attributes.values(), saved.values())):
        return False
    attributes.clear()
    attributes.update(saved)
    return True
