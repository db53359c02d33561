"""An update rule, and the graphs that it becomes under a group's options."""

import inspect
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple, get_type_hints

from torch import Tensor

from fusestep._expressions import Graph, Tracer, Value
from fusestep._host import Number, Path
from fusestep._step.options import PATH_KEYS, Option, path_of
from fusestep._step.state import PerElement, Slot

State = dict[str, Value]
"""What a rule reads its state from, and assigns new state to."""

_REMEMBERED_SETTINGS = 4096


class Variant(NamedTuple):
    """What the rule's own `if`s make of it. Its columns are the parameter, the gradient, then `keys`."""

    graph: Graph
    keys: tuple[str, ...]


class Settings(NamedTuple):
    """A group's options, checked."""

    graph: Graph
    keys: tuple[str, ...]
    numbers: tuple[Number, ...]
    path: Path


class Rule:
    """`function(param, grad, state, *, options...)` updates `state` and returns the new parameter.

    Its keyword parameters name the group's keys. It may branch on a flag, and on whether a number is zero.
    `sparse_refusal(group)` says why a sparse gradient is an error, or gives None.
    """

    def __init__(
        self,
        function: Callable[..., Value],
        state: Mapping[str, Slot],
        sparse_refusal: Callable[[Mapping[str, Any]], str | None] = lambda group: None,
    ) -> None:
        self.function = function
        self.state = state
        self.sparse_refusal = sparse_refusal
        annotations = get_type_hints(function, include_extras=True)
        names = inspect.getfullargspec(function).kwonlyargs
        self._options = [Option(name, annotations[name]) for name in names]
        self._values_of = itemgetter(*names, *PATH_KEYS)
        self._settings: dict[tuple[Any, ...], Settings] = {}
        self._variants: dict[tuple[tuple[bool, ...], bool, bool], Variant] = {}

    def settings(self, group: Mapping[str, Any]) -> Settings:
        """Reads the group as it is now. Only values that cannot change in place are remembered."""
        try:
            values = self._values_of(group)
            return self._settings[values]
        except (KeyError, TypeError):
            pass
        numbers = tuple([number for option in self._options for number in option.read(group)])
        settings = Settings(*self.variant(numbers), numbers, path_of(group))
        if all(key in group for key in PATH_KEYS) and _is_immutable(values):
            if len(self._settings) >= _REMEMBERED_SETTINGS:
                self._settings.clear()
            self._settings[values] = settings
        return settings

    def variant(self, numbers: tuple[Number, ...], *, first: bool = False, unscale: bool = False) -> Variant:
        """With `first`, for a parameter's first step. With `unscale`, the loss scale precedes the numbers."""
        key = tuple([isinstance(number, Tensor) or number != 0 for number in numbers]), first, unscale
        if key not in self._variants:
            self._variants[key] = self._trace(*key, keys=self.variant(numbers).keys if first else None)
        return self._variants[key]

    def _trace(self, nonzero: tuple[bool, ...], first: bool, unscale: bool, keys: tuple[str, ...] | None) -> Variant:
        tracer = Tracer()
        param, stored_grad = tracer.column(), tracer.column()
        grad = stored_grad / tracer.number(0) if unscale else stored_grad
        numbers = (tracer.number(index, flag) for index, flag in enumerate(nonzero, int(unscale)))
        options: dict[str, Any] = {}
        for option in self._options:
            if option.is_tuple:
                options[option.name] = tuple(next(numbers) for _ in option.ranges)
            else:
                options[option.name] = bool(next(numbers)) if option.is_flag else next(numbers)

        old = {key: tracer.column(isinstance(slot, PerElement)) for key, slot in self.state.items()}
        new: dict[str, Any] = {key: None if first and self.state[key].first is None else old[key] for key in old}
        new_param = self.function(param, grad, new, **options)

        changed = {key: value for key, value in new.items() if value is not None and value is not old[key]}
        if keys is None:
            needed = tracer.needs([new_param, *changed.values()])
            used = [key for key in old if key in changed or old[key].node in needed]
            keys = tuple(sorted(used, key=lambda key: not isinstance(self.state[key], PerElement)))
        results = {0: new_param} | {2 + keys.index(key): value for key, value in changed.items()}
        if unscale:
            results[1] = grad
        return Variant(tracer.graph([param, stored_grad, *(old[key] for key in keys)], results), keys)


def _is_immutable(values: tuple[Any, ...]) -> bool:
    return all(
        value is None or isinstance(value, (float, int)) or (type(value) is tuple and _is_immutable(value))
        for value in values
    )
