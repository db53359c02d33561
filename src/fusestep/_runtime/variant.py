"""Traces a rule under one choice of options, with the pipeline's own arithmetic around it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NoReturn

from fusestep._compiler import Graph, Tracer, Value
from fusestep._runtime.evidence import Decision, Evidence
from fusestep._runtime.numbers import in_two_parts
from fusestep._runtime.options import Option
from fusestep._runtime.state import PerElement, Slot
from fusestep._runtime.storage import AS_IN_PYTORCH, Storage, holds_integers


class Mode:
    """Bits for what the pipeline adds to a rule."""

    UNSCALE: Final = 1  # the gradient is multiplied by the inverse of the loss scale,
    STORE_UNSCALED: Final = 2  # and written back so
    CLIP: Final = 4  # it is then multiplied by the clipping factor,
    TINY_FACTOR: Final = 8  # in two parts
    DEFERRED: Final = 16  # the graph itself decides by the evidence, and changes nothing if that says to skip
    FIRST: Final = 32  # state that has no first value is None,
    MAYBE_FIRST: Final = 64  # or is so unless a flag in one more column is set, which the step then sets


class State(dict[str, Any]):
    """What a rule reads its state from, and assigns new state to."""

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(f"the rule uses state[{key!r}], which is not declared in state_slots")

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]

    def _refuse_to_look(self, *_: Any) -> NoReturn:
        raise TypeError(
            "declared state is always there, so a rule cannot ask for it with `in`, `len` or `setdefault`. To supply a "
            "first value, declare `PerElement(None)` and write `if state[key] is None:`"
        )

    __contains__ = __len__ = setdefault = _refuse_to_look


class Variant(dict[int, Graph]):
    """A graph for each mode, traced when first needed. Its columns are parameter, gradient, then `state_keys`.

    Its numbers are a `Decision`, or in deferred mode the `Evidence`, and then the group's.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        slots: Mapping[str, Slot],
        options: Sequence[Option],
        signs: Sequence[int],
        storage: Storage = AS_IN_PYTORCH,
    ) -> None:
        self._function, self._declared, self._options, self._signs = function, slots, options, signs
        self._siblings: dict[Storage, Variant] = {storage: self}
        self.storage, self.slots = storage, storage.all_slots(slots)
        tracer = Tracer()
        columns, results = self._trace(tracer, Mode.MAYBE_FIRST)  # which covers a first step and a later one
        needed = tracer.needs(results.values())
        self.slots = {key: slot for key, slot in self.slots.items() if key in results or columns[key].node in needed}
        self.state_keys = tuple(sorted(self.slots, key=lambda key: not isinstance(self.slots[key], PerElement)))
        self.__missing__(0)  # for its errors

    def stored_in(self, storage: Storage) -> "Variant":
        if storage not in self._siblings:
            self._siblings[storage] = Variant(self._function, self._declared, self._options, self._signs, storage)
        return self._siblings[storage]

    def __missing__(self, mode: int) -> Graph:
        tracer = Tracer()
        columns, results = self._trace(tracer, mode)
        order = [_PARAM, _GRAD, *self.state_keys, *([_STARTED] if mode & Mode.MAYBE_FIRST else [])]
        integers = sum(1 << order.index(key) for key, slot in self.slots.items() if holds_integers(slot))
        outputs = {order.index(key): value for key, value in results.items()}
        return self.setdefault(mode, tracer.graph([columns[key] for key in order], outputs, integers))

    def _trace(self, tracer: Tracer, mode: int) -> tuple[dict[Any, Value], dict[Any, Value]]:
        """Every column's value, and the new values of those that change."""
        shared = [tracer.number(place) for place in range(len(Evidence() if mode & Mode.DEFERRED else Decision()))]
        decision = Evidence(*shared).decision(clips=True) if mode & Mode.DEFERRED else Decision(*shared)
        old: dict[Any, Value] = {_PARAM: tracer.column(), _GRAD: tracer.column()}
        slots = self.storage.all_slots(self._declared)
        old |= {key: tracer.column(isinstance(slot, PerElement)) for key, slot in slots.items()}
        grad = unscaled = old[_GRAD] * decision.inverse_scale if mode & Mode.UNSCALE else old[_GRAD]
        if mode & Mode.CLIP:
            may_be_tiny = mode & (Mode.TINY_FACTOR | Mode.DEFERRED)
            grad = in_two_parts(grad, decision.clip_factor) if may_be_tiny else grad * decision.clip_factor

        arguments = self._arguments(tracer, len(shared))
        loaded = old | {_PARAM: self.storage.load(old[_PARAM], old)}
        new = self._apply(loaded, grad, arguments, is_first=bool(mode & Mode.FIRST))
        if mode & Mode.MAYBE_FIRST:
            started = old[_STARTED] = tracer.column(per_element=False)
            later, first = new, self._apply(loaded, grad, arguments, is_first=True)
            new = {key: (loaded | later)[key].where(started, (loaded | first)[key]) for key in later | first}
            new[_STARTED] = tracer.value(1.0)
        param, new = self.storage.store(new.pop(_PARAM), new, old)
        new[_PARAM] = param
        if mode & Mode.STORE_UNSCALED:
            new[_GRAD] = unscaled
        if mode & Mode.DEFERRED:
            new = {key: old[key].where(decision.skip, value) for key, value in new.items()}
        return old, new

    def _apply(self, old: dict[Any, Value], grad: Value, arguments: dict[str, Any], is_first: bool) -> dict[Any, Value]:
        seen = {key: old[key].clone() for key in self._declared}
        state = State(seen)
        for key, slot in self._declared.items() if is_first else ():
            # A hyperparameter is read now, as it may have changed since a skipped step made the state.
            if slot.first is None or slot.first in arguments:
                state[key] = None if slot.first is None else arguments[str(slot.first)].clone()
        param = self._function(old[_PARAM].clone(), grad.clone(), state, **arguments)
        if param is None or isinstance(param, tuple):
            raise TypeError("update_rule must return the new parameter, and assign new state to `state[key]`")
        for key, value in state.items():
            if key not in self._declared:
                state.__missing__(key)
            if isinstance(value, Value) and value.is_stale:
                raise TypeError(f"`+=` and the like make a new value and leave state[{key!r}] alone: assign to it")
        new = {key: value for key, value in state.items() if value is not None and value is not seen[key]}
        return {key: grad.tracer.value(value) for key, value in (new | {_PARAM: param}).items()}

    def _arguments(self, tracer: Tracer, first_place: int) -> dict[str, Any]:
        numbers = (tracer.number(place, sign) for place, sign in enumerate(self._signs, first_place))
        arguments: dict[str, Any] = {}
        for option in self._options:
            if option.is_tuple:
                arguments[option.name] = tuple(next(numbers) for _ in option.ranges)
            else:
                arguments[option.name] = bool(next(numbers)) if option.is_flag else next(numbers)
        return arguments


_PARAM, _GRAD, _STARTED = object(), object(), object()  # beside the state's keys
