"""Finds the Python code that a step can reach, and the variables that it names."""

import sys
from contextlib import suppress
from functools import cache
from logging import Logger
from operator import setitem
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from fusestep._integrations.recorded.syntax import doubt_about

Variable = tuple[Any, str]
"""A namespace, a class or a closure's cell, and a name there."""

_CODE = FunctionType, ModuleType, type, staticmethod, classmethod, property, Logger


class Reach(NamedTuple):
    """What some code can get at."""

    names: frozenset[str]  # of attributes and globals, and its strings
    variables: tuple[Variable, ...]  # those that hold data
    doubt: str | None  # why it may treat parameters differently that look alike


def read(place: Any, name: str) -> Any:
    """Returns a variable's value, or None if it has none."""
    if not isinstance(place, CellType):
        return (place if isinstance(place, dict) else vars(place)).get(name)
    with suppress(ValueError):  # it is empty
        return place.cell_contents
    return None


def write(place: Any, name: str, value: Any) -> None:
    """Gives a variable a value, unless it has that one."""
    if read(place, name) is not value:
        (setitem if isinstance(place, dict) else setattr)(place, name, value)


def is_trusted(module: str | None) -> bool:
    """Returns whether a module belongs to Python, PyTorch, NumPy or fusestep."""
    package = (module or "").partition(".")[0]
    return package in ("torch", "numpy", "fusestep") or package in sys.stdlib_module_names


@cache
def reach_of_step(kind: type) -> Reach:
    """Returns what an optimizer class's `step` can get at."""
    return reach_of(kind, frozenset({"step"}))


def reach_of(start: Any, known: frozenset[str]) -> Reach:
    """Follows a function, or a class's methods that have `known` names, through all code that it names."""
    is_class = isinstance(start, type)
    namespaces: dict[Any, None] = dict.fromkeys(start.__mro__ if is_class else ())
    names = {"__call__", *known}
    variables: dict[tuple[int, str], Variable] = {}
    pending, seen, doubt = [] if is_class else [start], set(), None

    def add(place: Any, name: str) -> None:
        if (id(place), name) not in variables:
            variables[id(place), name] = place, name
            pending.append(read(place, name))

    while True:
        for namespace in list(namespaces):
            for name in sorted(names & vars(namespace).keys()):
                if name == "__call__" or not name.startswith("__"):
                    add(namespace, name)
        if not pending:
            data = [place for place in variables.values() if not _is_code(read(*place))]
            return Reach(frozenset(names), tuple(data), doubt)
        while pending:
            value = pending.pop()
            if isinstance(value, ModuleType | type):
                if not is_trusted(value.__module__ if isinstance(value, type) else value.__name__):
                    namespaces[value] = None
            elif isinstance(value, staticmethod | classmethod | property):
                pending.append(value.fget if isinstance(value, property) else value.__func__)
            elif isinstance(value, FunctionType) and value not in seen:
                seen.add(value)
                pending.append(getattr(value, "__wrapped__", None))
                names |= (used := _names_in(value.__code__))
                if not is_trusted(value.__globals__.get("__name__")):
                    doubt = doubt or doubt_about(value, used)
                    for cell in value.__closure__ or ():
                        add(cell, "cell_contents")
                    for name in sorted(used & value.__globals__.keys()):
                        add(value.__globals__, name)


def _is_code(value: Any) -> bool:
    """Returns whether a value is one that `reach_of` follows by itself, or that has no state."""
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | None)  # else a method, such as a list's `pop`
    return isinstance(value, _CODE)


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(value) for value in code.co_consts if isinstance(value, CodeType)]
    return set(code.co_names).union([value for value in code.co_consts if isinstance(value, str)], *inner)
