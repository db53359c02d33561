"""Saves what a step may change besides its parameters' state, so that a rehearsal can be taken back."""

import random
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from logging import Logger
from numbers import Number
from operator import is_not
from re import Pattern
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep._compiler.frontend.captured import is_library
from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._compiler.frontend.recording.tapes import StandIn, is_host_value
from fusestep._integrations.recorded.reach import Variable, read, write

ATOMS = frozenset({float, int, bool, str, type(None), torch.dtype, torch.device, FunctionType})
PLAIN = frozenset({float, bool, str, type(None), torch.dtype, torch.device})  # can neither change nor be an `id`
_SKIPPED = PLAIN | {int}
_UNCHANGED = Pattern, Number, bytes, frozenset, range, Enum, ModuleType, Logger, torch.nn.Module, torch.Generator
_MUTABLE = dict, list, set, deque
_MOST_CONTAINERS = 5000

VariablesOf = Callable[[FunctionType], Iterable[Variable]]


def is_immutable(value: Any) -> bool:
    return type(value) in ATOMS or isinstance(value, Number) or (type(value) is tuple and all(map(is_immutable, value)))


class Snapshot:
    """The contents of the containers, objects and host values that some roots lead to."""

    def __init__(
        self,
        roots: Iterable[Any],
        left_out: Iterable[Any],
        used: Iterable[Any],
        variables: Iterable[Variable],
        variables_of: VariablesOf,
    ) -> None:
        """The step's code names `used` and `variables`. It may call those, so what functions hold counts too."""
        self.containers: list[tuple[Any, Any]] = []  # each with a copy
        self.host_values: list[tuple[Tensor, Any]] = []  # each with its number
        self._seen = set(map(id, left_out))
        self._cells = [(variable, read(*variable)) for variable in variables]
        self._variables_of: VariablesOf | None = variables_of
        self._visit([*used, *[value for _, value in self._cells]])
        self._variables_of = None
        self._visit(roots)

    def _visit(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) in _SKIPPED or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, _MUTABLE):
                if len(self.containers) == _MOST_CONTAINERS:
                    raise Unrecordable("its attributes lead to too many objects to keep track of")
                if isinstance(value, dict):
                    self.containers.append((value, dict(value)))
                    self._visit(value.values())
                else:
                    self.containers.append((value, list(value)))
                    self._visit(value)
            elif isinstance(value, tuple):
                self._visit(value)
            elif isinstance(value, Tensor):
                if isinstance(value, StandIn):
                    raise Unrecordable("it keeps a result in a tensor outside its parameters' state")
                if is_host_value(value):
                    self.host_values.append((value, value.item()))
            elif isinstance(value, Optimizer):
                raise Unrecordable(f"it holds another optimizer, a {type(value).__name__}")
            elif isinstance(value, _UNCHANGED):
                continue
            elif callable(value):
                if self._variables_of:
                    self._visit(self._held_by(value, self._variables_of))
            else:
                if not hasattr(value, "__dict__") or isinstance(value, random.Random):
                    raise Unrecordable(f"it holds a {type(value).__name__}, whose changes cannot be taken back")
                self._visit([vars(value)])

    def _held_by(self, function: Any, variables_of: VariablesOf) -> list[Any]:
        """Returns the objects that a call could change."""
        if isinstance(function, partial):
            return [function.func, *function.args, *function.keywords.values()]
        if hasattr(function, "__self__"):
            return [function.__self__, getattr(function, "__func__", None)]
        if isinstance(function, type) or is_library(getattr(function, "__module__", None)):
            return []
        if not isinstance(function, FunctionType):
            return [getattr(function, "__dict__", None)]
        found = [(variable, read(*variable)) for variable in variables_of(function)]
        self._cells += found
        return [*(function.__defaults__ or ()), *[value for _, value in found]]

    def restore(self) -> None:
        """Puts the contents back."""
        for variable, value in self._cells:
            write(*variable, value)
        for container, contents in self.containers:
            _refill(container, contents)
        for tensor, number in self.host_values:
            if tensor.item() != number:
                tensor.fill_(number)

    def changes(self) -> set[Any]:
        """Returns a name for each place whose contents have changed since."""
        found: set[Any] = {at for at, (tensor, number) in enumerate(self.host_values) if tensor.item() != number}
        found.update([(id(place), name) for (place, name), value in self._cells if read(place, name) is not value])
        for at, (container, contents) in enumerate(self.containers):
            if len(container) != len(contents):
                found.add((at,))
            elif isinstance(container, dict):
                found.update([(at, key) for key, value in contents.items() if container.get(key) is not value])
            elif any(map(is_not, container, contents)):
                found.add((at,))
        return found

    def outline(self) -> list[Any]:
        """Returns what is equal for two snapshots of the same numbers, strings and keys."""

        def outlined(value: Any) -> Any:
            return repr(value) if is_immutable(value) else type(value)

        items = [
            (*contents, *contents.values()) if type(contents) is dict else contents for _, contents in self.containers
        ]
        numbers = [outlined(value) for _, value in (*self.host_values, *self._cells)]
        return [[*map(outlined, values)] for values in items] + numbers


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):  # never empty meanwhile, since it may be an object's attributes
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
