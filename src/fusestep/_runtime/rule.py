"""An update rule, and the reading of a group's options for it."""

import inspect
from collections.abc import Callable, Mapping
from itertools import repeat
from typing import Any, NamedTuple

from fusestep._compiler import sign_of
from fusestep._native import MAX_COLUMNS, MAX_NUMBERS, Number, Path
from fusestep._runtime import options as ranges
from fusestep._runtime.options import PATH_KEYS, Option, keys_of, path_of
from fusestep._runtime.request import EXTRAS
from fusestep._runtime.state import Slot
from fusestep._runtime.storage import STORAGE_KEYS
from fusestep._runtime.variant import Variant

_REMEMBERED_SETTINGS = 4096
_MISSING = object()
_MAX_SLOTS, _MAX_NUMBERS = MAX_COLUMNS - 6, MAX_NUMBERS - 8  # the pipeline adds some of its own
_RESERVED = {"self", "params", "defaults", "capturable", *PATH_KEYS, *EXTRAS}


class Settings(NamedTuple):
    """A group's options, checked."""

    variant: Variant
    numbers: tuple[Number, ...]
    path: Path


class Rule:
    """`function(param, grad, state, *, options...)` updates `state` and returns the new parameter.

    Its keyword parameters name the group's keys. It may branch on a flag, and on a number's sign.
    `sparse_refusal(group)` says why a sparse gradient is an error, or gives None.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        state: Mapping[str, Slot],
        sparse_refusal: Callable[[Mapping[str, Any]], str | None],
    ) -> None:
        self.function = function
        self.state = state
        self.sparse_refusal = sparse_refusal
        self.options = _options_of(function)
        _check_declaration(state, self.options)
        self._keys = keys_of(self.options)
        self.readers: dict[int, Any] = {}  # for each mode, what C needs to read groups without `settings`
        self._settings: dict[tuple[Any, ...], Settings] = {}
        self._variants: dict[tuple[int, ...], Variant] = {}

    def settings(self, group: Mapping[str, Any]) -> Settings:
        """Reads the group as it is now. Only values that cannot change in place are remembered."""
        values = tuple(map(group.get, self._keys, repeat(_MISSING)))  # a missing key is not the same as None
        try:
            return self._settings[values]
        except (KeyError, TypeError):
            pass
        numbers = tuple([number for option in self.options for number in option.read(group)])
        settings = Settings(self._variant(numbers), numbers, path_of(group))
        if _is_immutable(values):
            if len(self._settings) >= _REMEMBERED_SETTINGS:
                self._settings.clear()
            self._settings[values] = settings
        return settings

    def _variant(self, numbers: tuple[Number, ...]) -> Variant:
        """What the rule's own `if`s make of it."""
        signs = tuple(map(sign_of, numbers))
        if signs not in self._variants:
            self._variants[signs] = Variant(self.function, self.state, self.options, signs)
        return self._variants[signs]


def _options_of(function: Callable[..., Any]) -> list[Option]:
    parameters = list(inspect.signature(function).parameters.values())
    is_positional = [p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters[:3]]
    is_named = [p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters[3:]]
    if is_positional != [True] * 3 or not all(is_named) or parameters[0].name in ("self", "cls"):
        raise TypeError("update_rule must be a static method of (param, grad, state, *, hyperparameters by name)")
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    return [Option(p.name, _evaluated(p.annotation, scope), p.default) for p in parameters[3:]]


def _evaluated(annotation: Any, scope: dict[str, Any]) -> Any:
    """`from __future__ import annotations` leaves text, which may name what only a type checker has imported."""
    try:
        return eval(annotation, vars(ranges) | scope) if isinstance(annotation, str) else annotation
    except NameError:
        return inspect.Parameter.empty


def _check_declaration(state: Mapping[str, Slot], options: list[Option]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state_slots must be a dict, but is {state!r}")
    for key, slot in state.items():
        if not (isinstance(key, str) and isinstance(slot, Slot) and isinstance(slot.first, int | float | str | None)):
            raise TypeError(
                f"state_slots must map names to PerElement(first) or Scalar(first), but has {key!r}: {slot!r}"
            )
    if taken := STORAGE_KEYS & state.keys():
        raise ValueError(f"a state slot cannot be called {min(taken)}: `precision` uses that key")
    if reserved := _RESERVED.intersection(option.name for option in options):
        raise ValueError(
            f"a hyperparameter cannot be called {min(reserved)}: every optimizer has an argument of that name"
        )
    if len(state) > _MAX_SLOTS or sum(len(option.ranges) or 1 for option in options) > _MAX_NUMBERS:
        raise ValueError(f"a rule can have at most {_MAX_SLOTS} state slots and {_MAX_NUMBERS} hyperparameters")


def _is_immutable(values: tuple[Any, ...]) -> bool:
    return all(
        value is None
        or value is _MISSING
        or isinstance(value, (float, int))
        or (type(value) is tuple and _is_immutable(value))
        for value in values
    )
