"""An update rule, and the reading of a group's options for it."""

import inspect
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple, get_type_hints

from torch import Tensor

from fusestep._expressions import Value
from fusestep._host import Number, Path
from fusestep._step.options import PATH_KEYS, Option, path_of
from fusestep._step.state import Slot
from fusestep._step.variant import Variant

State = dict[str, Value]
"""What a rule reads its state from, and assigns new state to."""

_REMEMBERED_SETTINGS = 4096


class Settings(NamedTuple):
    """A group's options, checked."""

    variant: Variant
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
        self._variants: dict[tuple[bool, ...], Variant] = {}

    def settings(self, group: Mapping[str, Any]) -> Settings:
        """Reads the group as it is now. Only values that cannot change in place are remembered."""
        try:
            values = self._values_of(group)
            return self._settings[values]
        except (KeyError, TypeError):
            pass
        numbers = tuple([number for option in self._options for number in option.read(group)])
        settings = Settings(self.variant(numbers), numbers, path_of(group))
        if all(key in group for key in PATH_KEYS) and _is_immutable(values):
            if len(self._settings) >= _REMEMBERED_SETTINGS:
                self._settings.clear()
            self._settings[values] = settings
        return settings

    def variant(self, numbers: tuple[Number, ...]) -> Variant:
        """What the rule's own `if`s make of it."""
        nonzero = tuple([isinstance(number, Tensor) or number != 0 for number in numbers])
        if nonzero not in self._variants:
            self._variants[nonzero] = Variant(self.function, self.state, self._options, nonzero)
        return self._variants[nonzero]


def _is_immutable(values: tuple[Any, ...]) -> bool:
    return all(
        value is None or isinstance(value, (float, int)) or (type(value) is tuple and _is_immutable(value))
        for value in values
    )
