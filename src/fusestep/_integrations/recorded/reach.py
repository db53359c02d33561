"""Finds the Python code that a step can reach, and the variables that it names."""

from functools import cache
from logging import Logger
from operator import setitem
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from fusestep._compiler.frontend.captured import content_of, is_library
from fusestep._integrations.recorded.syntax import doubt_about

Variable = tuple[Any, str]
"""A namespace, a class or a closure's cell, and a name there."""

_CODE = FunctionType, ModuleType, type, staticmethod, classmethod, property, Logger
# A draw could be taken back only by rewinding a generator, from which other threads may have drawn too.
_RANDOM_NAMES = frozenset({"random", "manual_seed", "set_rng_state"})
_RANDOM_MODULES = "random", "numpy.random"


class Reach(NamedTuple):
    """What some code can get at."""

    names: frozenset[str]  # of attributes and globals, and its strings
    variables: tuple[Variable, ...]  # those that hold data
    doubt: str | None  # why it may treat parameters differently that look alike
    refusal: str | None  # why it must not be rehearsed


def read(place: Any, name: str) -> Any:
    """Returns a variable's value, or None if it has none."""
    if isinstance(place, CellType):
        return content_of(place)
    return (place if isinstance(place, dict) else vars(place)).get(name)


def write(place: Any, name: str, value: Any) -> None:
    """Gives a variable a value, unless it has that one."""
    if read(place, name) is not value:
        (setitem if isinstance(place, dict) else setattr)(place, name, value)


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
    pending, seen, doubt, refusal = [] if is_class else [start], set(), None, None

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
            return Reach(frozenset(names), tuple(data), doubt, refusal)
        while pending:
            value = pending.pop()
            if isinstance(value, ModuleType | type):
                if not is_library(value.__module__ if isinstance(value, type) else value.__name__):
                    namespaces[value] = None
            elif isinstance(value, staticmethod | classmethod | property):
                pending.append(value.fget if isinstance(value, property) else value.__func__)
            elif isinstance(value, FunctionType) and value not in seen:
                seen.add(value)
                pending.append(getattr(value, "__wrapped__", None))
                names |= (used := _names_in(value.__code__))
                if not is_library(value.__globals__.get("__name__")):
                    doubt = doubt or doubt_about(value, used)
                    if _may_draw(code := value.__code__, value.__globals__):
                        refusal = f"it may draw random numbers, at {code.co_filename}:{code.co_firstlineno}"
                    for cell in value.__closure__ or ():
                        add(cell, "cell_contents")
                    for name in sorted(used & value.__globals__.keys()):
                        add(value.__globals__, name)


def _is_code(value: Any) -> bool:
    """Returns whether a value is one that `reach_of` follows by itself, or that has no state."""
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | None)  # else a method, such as a list's `pop`
    return isinstance(value, _CODE)


def _may_draw(code: CodeType, scope: dict[str, Any]) -> bool:
    """Returns whether code names Python's or NumPy's random numbers, or seeds PyTorch's."""
    modules = [value.__name__ for value in map(scope.get, code.co_names) if isinstance(value, ModuleType)]
    if _RANDOM_NAMES.intersection(code.co_names) or any(name in _RANDOM_MODULES for name in modules):
        return True
    return any(_may_draw(inner, scope) for inner in code.co_consts if isinstance(inner, CodeType))


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(value) for value in code.co_consts if isinstance(value, CodeType)]
    return set(code.co_names).union([value for value in code.co_consts if isinstance(value, str)], *inner)
