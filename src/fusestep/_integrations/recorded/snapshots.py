"""Saves what a step may change besides its parameters' state, so that a rehearsal can be taken back."""

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from logging import Logger
from numbers import Number
from operator import setitem
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._compiler.frontend.recording.tapes import StandIn, is_host_value

ATOMS = frozenset({float, int, bool, str, type(None), torch.dtype, torch.device, FunctionType})
_UNCHANGED = Number, bytes, frozenset, range, Enum, ModuleType, Logger, torch.nn.Module, torch.Generator
_MUTABLE = dict, list, set, deque
_MOST_CONTAINERS = 5000
_LONGEST_GLOBAL = 1000


def is_immutable(value: Any) -> bool:
    return type(value) in ATOMS or isinstance(value, Number) or (type(value) is tuple and all(map(is_immutable, value)))


class Snapshot:
    """The contents of the containers, objects and host values that some roots lead to."""

    def __init__(self, roots: Iterable[Any], left_out: Iterable[Any]) -> None:
        self.containers: list[tuple[Any, Any]] = []  # each with a copy
        self.host_values: list[tuple[Tensor, Any]] = []  # each with its number
        self._seen = set(map(id, left_out))
        self._visit(roots)

    def _visit(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) in ATOMS or id(value) in self._seen:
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
            elif not (isinstance(value, _UNCHANGED) or callable(value)):
                if not hasattr(value, "__dict__") or isinstance(value, random.Random):
                    raise Unrecordable(f"it holds a {type(value).__name__}, whose changes cannot be taken back")
                self._visit([vars(value)])

    def restore(self) -> None:
        """Puts the contents back."""
        for container, contents in self.containers:
            _refill(container, contents)
        for tensor, number in self.host_values:
            if tensor.item() != number:
                tensor.fill_(number)

    def outline(self) -> list[Any]:
        """Returns what is equal for two snapshots of the same numbers, strings and keys."""

        def outlined(value: Any) -> Any:
            return repr(value) if is_immutable(value) else type(value)

        items = [
            (*contents, *contents.values()) if type(contents) is dict else contents for _, contents in self.containers
        ]
        return [[*map(outlined, values)] for values in items] + [repr(number) for _, number in self.host_values]


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):  # never empty meanwhile, since it may be an object's attributes
        for key in container.keys() - contents.keys():
            del container[key]
        for key, value in contents.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


@contextmanager
def without_side_effects(kind: type) -> Iterator[None]:
    """Raises if a block draws random numbers, or changes a variable that the class's code names. It takes that back."""
    generators: list[tuple[Any, Any]] = [(random.getstate, random.setstate), (torch.get_rng_state, torch.set_rng_state)]
    if numpy := sys.modules.get("numpy.random"):
        generators.append((numpy.get_state, numpy.set_state))
    drawn = [read() for read, _ in generators]
    variables = [(name, place, _read(place, name)) for place, name in _variables_of(kind)]
    contents = [
        (name, value, dict(value) if isinstance(value, dict) else list(value))
        for name, _, value in variables
        if isinstance(value, _MUTABLE) and len(value) <= _LONGEST_GLOBAL
    ]
    try:
        yield
    finally:
        changed = [name for name, place, value in variables if _read(place, name) is not value]
        for name, place, value in variables:
            if _read(place, name) is not value:
                (setitem if isinstance(place, dict) else setattr)(place, name, value)
        for name, container, before in contents:
            if _identities(container) != _identities(before):
                changed.append(name)
                _refill(container, before)
        draws = [_comparable(read()) != _comparable(old) for (read, _), old in zip(generators, drawn, strict=True)]
        for (_, write), old, has_drawn in zip(generators, drawn, draws, strict=True):
            if has_drawn:
                write(old)
    if any(draws):
        raise Unrecordable("it draws random numbers")
    if changed:
        name = "a closure's variable" if changed[0] == "cell_contents" else changed[0]
        raise Unrecordable(f"it changes {name}, which is outside the optimizer")


def _identities(container: Any) -> list[int]:
    return [*map(id, container), *map(id, container.values() if isinstance(container, dict) else ())]


def _comparable(state: Any) -> Any:
    if isinstance(state, tuple):
        return [item.tolist() if hasattr(item, "tolist") else item for item in state]
    return state.tolist() if hasattr(state, "tolist") else repr(state)


def _read(place: Any, name: str) -> Any:
    if not isinstance(place, CellType):
        return (place if isinstance(place, dict) else vars(place)).get(name)
    with suppress(ValueError):  # it is empty
        return place.cell_contents
    return None


def _variables_of(kind: type) -> Iterator[tuple[Any, str]]:
    """Yields the class attributes, globals and cells that its methods reach, each as a place and a name there."""
    bases = [base for base in kind.__mro__ if not _is_of_a_library(base.__module__)]
    pending = [getattr(value, "__func__", value) for base in bases for value in vars(base).values()]
    yield from ((base, name) for base in bases for name in vars(base) if not name.startswith("__"))
    seen = set()
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        pending.append(getattr(function, "__wrapped__", None))
        if _is_of_a_library(function.__globals__.get("__name__", "")):
            continue
        places: list[tuple[Any, str]] = [(cell, "cell_contents") for cell in function.__closure__ or ()]
        places += [(function.__globals__, name) for name in _names_in(function.__code__) & function.__globals__.keys()]
        pending += [_read(*place) for place in places]
        yield from places


def _is_of_a_library(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "fusestep", *sys.stdlib_module_names) and module != "__main__"


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
