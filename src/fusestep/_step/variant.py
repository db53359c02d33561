"""Traces a rule under one choice of options, with the pipeline's own arithmetic around it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple

from fusestep._expressions import Graph, Tracer, Value
from fusestep._host import Number
from fusestep._step.numbers import TINY
from fusestep._step.options import Option
from fusestep._step.state import PerElement, Slot


class Mode:
    """Bits for what the pipeline adds to a rule."""

    UNSCALE: Final = 1  # the gradient is multiplied by the inverse of the loss scale,
    STORE_UNSCALED: Final = 2  # and written back so
    CLIP: Final = 4  # it is then multiplied by the clipping factor,
    TINY_FACTOR: Final = 8  # in two parts
    GUARD: Final = 16  # parameter and state keep their values if the skip flag is set
    FIRST: Final = 32  # state that has no first value is None


class Decision(NamedTuple):
    """The numbers that every graph of a step reads before its group's. Each may be a tensor on a device."""

    inverse_scale: Number = 1.0
    clip_factor: Number = 1.0
    skip: Number = False


class Variant(dict[int, Graph]):
    """A graph for each mode, traced when first needed. Its columns are parameter, gradient, then `state_keys`."""

    def __init__(
        self,
        function: Callable[..., Value],
        slots: Mapping[str, Slot],
        options: Sequence[Option],
        nonzero: Sequence[bool],
    ) -> None:
        self._function, self._slots, self._options, self._nonzero = function, slots, options, nonzero
        tracer = Tracer()
        columns, results = self._trace(tracer, 0)
        needed = tracer.needs(results.values())
        used = [key for key in slots if key in results or columns[key].node in needed]
        self.state_keys = tuple(sorted(used, key=lambda key: not isinstance(slots[key], PerElement)))

    def __missing__(self, mode: int) -> Graph:
        tracer = Tracer()
        columns, results = self._trace(tracer, mode)
        order = [_PARAM, _GRAD, *self.state_keys]
        graph = tracer.graph([columns[key] for key in order], {order.index(key): results[key] for key in results})
        return self.setdefault(mode, graph)

    def _trace(self, tracer: Tracer, mode: int) -> tuple[dict[Any, Value], dict[Any, Value]]:
        """Every column's value, and the new values of those that change."""
        inverse_scale, clip_factor, skip = map(tracer.number, range(len(Decision._fields)))
        old: dict[Any, Value] = {_PARAM: tracer.column(), _GRAD: tracer.column()}
        old |= {key: tracer.column(isinstance(slot, PerElement)) for key, slot in self._slots.items()}
        unscaled = old[_GRAD] * inverse_scale if mode & Mode.UNSCALE else old[_GRAD]
        grad = unscaled
        if mode & Mode.TINY_FACTOR:
            grad, clip_factor = grad * TINY, clip_factor / TINY
        if mode & Mode.CLIP:
            grad = grad * clip_factor

        state = {
            key: None if mode & Mode.FIRST and slot.first is None else old[key] for key, slot in self._slots.items()
        }
        new: dict[Any, Value] = {_PARAM: self._function(old[_PARAM], grad, state, **self._arguments(tracer))}
        new |= {key: value for key, value in state.items() if value is not None and value is not old[key]}

        if mode & Mode.GUARD:
            new = {key: tracer.apply("where", skip, old[key], value) for key, value in new.items()}
        if mode & Mode.STORE_UNSCALED:
            new[_GRAD] = unscaled
        return old, new

    def _arguments(self, tracer: Tracer) -> dict[str, Any]:
        numbers = (tracer.number(place, flag) for place, flag in enumerate(self._nonzero, len(Decision._fields)))
        arguments: dict[str, Any] = {}
        for option in self._options:
            if option.is_tuple:
                arguments[option.name] = tuple(next(numbers) for _ in option.ranges)
            else:
                arguments[option.name] = bool(next(numbers)) if option.is_flag else next(numbers)
        return arguments


_PARAM, _GRAD = object(), object()  # beside the state's keys
