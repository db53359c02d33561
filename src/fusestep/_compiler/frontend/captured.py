"""Notices when something that a traced function reads from outside has changed, so that it can be traced again.

The search errs on the side of watching too much, which costs a needless trace and no compiling. It starts at the
function's globals, closure and defaults. It goes on into the functions that it finds there, into the items of
containers, and into each attribute whose name occurs in any of that code.
"""

import dis
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Number
from operator import is_
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from fusestep._compiler.ir import Graph, Op
from fusestep._torch_internals.tensors import version_of

_LIBRARIES = sys.stdlib_module_names | {"fusestep", "torch", "numpy"}  # whose code reads no setting of the user's
_CALLED_UNNAMED = "__call__", "__getitem__", "__getattr__", "__float__", "__bool__", "forward"
_PLAIN = Number, str, bytes, MethodType, BuiltinMethodType  # compared by value, since a read may make a new object
_MOST_VALUES = 2000  # checking more would take as long as a trace
_SMALL_ARRAY = 64
_MANY_CONSTANTS = 8  # so many graphs from one piece of code, alike but for their constants, are worth a warning
_MISSING = object()

_Reader = Callable[[], list[Any]]


class Captured:
    """The values that a function can read, other than its arguments, as they are now."""

    def __init__(self, function: Callable[..., Any]) -> None:
        names: set[str] = set()
        while (search := _Search(function, names)).names != names:  # a helper's code may name more attributes
            names = search.names
        self.readers, self._values = search.readers, search.values

    def have_changed(self) -> bool:
        """Returns whether a trace that was made with these values could be out of date."""
        if len(self._values) > _MOST_VALUES:
            return True
        values: list[Any] = []
        try:
            for read in self.readers:
                values += read()
        except Exception:  # if the function reads that too, its trace will raise
            return True
        old = self._values
        return len(values) != len(old) or not (all(map(is_, values, old)) or all(map(_is_same, values, old)))


def captured_by(function: Callable[..., Any]) -> Captured | None:
    """Returns the outside values that a function can read, or None if it reads none, like the built-in rules."""
    captured = Captured(function)
    return captured if captured.readers else None


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, _PLAIN) and bool(new == old))


class _Search:
    """Walks all that a function can reach, given the names of attributes that are known so far."""

    def __init__(self, function: Callable[..., Any], names: set[str]) -> None:
        self.names = set(names)
        self.readers: list[_Reader] = []
        self.values: list[Any] = []  # what the readers gave
        self._attributes = sorted(names)
        self._pending: list[Any] = [function]
        seen: dict[int, Any] = {}
        while self._pending and len(self.values) <= _MOST_VALUES:
            if id(value := self._pending.pop()) not in seen:
                seen[id(value)] = value
                self._visit(value)

    def _watch(self, read: _Reader) -> None:
        try:
            values = read()
        except Exception:  # it will raise again, which counts as a change
            values = []
        self.readers.append(read)
        self.values += values
        self._pending += values

    def _visit(self, value: Any) -> None:
        if value is None or value is _MISSING or isinstance(value, Number | str | bytes):
            return
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType | BuiltinMethodType):
            self._pending += value.__self__, getattr(value, "__func__", None)
        elif isinstance(value, partial):
            self._pending += value.func, *value.args, *value.keywords.values()
        elif isinstance(value, Tensor) or (type(value).__module__, type(value).__name__) == ("numpy", "ndarray"):
            self._watch(partial(_contents, value))
        elif isinstance(value, ModuleType | type):
            if not is_library(value.__module__ if isinstance(value, type) else value.__name__):
                self._visit_object(value, value if isinstance(value, type) else type(value))
        else:
            if isinstance(value, Mapping):
                self._watch(lambda: [*value, *value.values()])
            elif isinstance(value, list | set | deque):
                self._watch(partial(list, value))
            elif isinstance(value, tuple):
                self._pending += value
            if type(value) not in (dict, list, set, deque, tuple):
                self._visit_object(value, type(value))

    def _visit_function(self, function: FunctionType) -> None:
        self._pending.append(getattr(function, "__wrapped__", None))  # a library's decorator may hold a user's function
        scope = function.__globals__
        if is_library(scope.get("__name__")):
            return
        instructions = list(_instructions(function.__code__))
        self.names |= {x.argval for x in instructions if x.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")}
        read = sorted({x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        if not {"getattr", "hasattr", "vars"}.isdisjoint(read):  # any attribute may be meant
            self.names |= {x.argval for x in instructions if isinstance(x.argval, str)} | {"__dict__"}
        imported = [x.argval for x in instructions if x.opname == "IMPORT_NAME"]
        if read:
            self._watch(lambda: list(map(scope.get, read)))
        if imported:
            self._watch(lambda: list(map(sys.modules.get, imported)))
        if cells := function.__closure__:
            self._watch(lambda: list(map(content_of, cells)))
        self._pending += function.__defaults__, *(function.__kwdefaults__ or {}).values()

    def _visit_object(self, value: Any, kind: type) -> None:
        constructor = ["__init__"] if value is kind else []
        self._pending += [vars(base).get(name) for base in kind.__mro__ for name in (*_CALLED_UNNAMED, *constructor)]
        if names := [name for name in (*self._attributes, "__wrapped__") if _has(value, name)]:
            self._watch(lambda: [getattr(value, name, _MISSING) for name in names])


def is_library(module: Any) -> bool:
    """Returns whether a module's name is of Python, PyTorch, NumPy or fusestep."""
    return str(module).partition(".")[0] in _LIBRARIES


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Gives those of nested functions and comprehensions too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _has(value: Any, name: str) -> bool:
    try:
        return hasattr(value, name)
    except Exception:  # a property or a `__getattr__` may raise anything for a name that was meant for another object
        return False


def content_of(cell: Any) -> Any:
    """Returns the value of a closure's variable, or None."""
    try:
        return cell.cell_contents
    except ValueError:  # the variable has yet to be assigned
        return None


def _contents(array: Any) -> list[Any]:
    """Returns a small array's values. A tensor that is large or on a device gives its count of writes instead."""
    if not isinstance(array, Tensor):
        return [array.tobytes()]
    is_readable = array.is_cpu and array.numel() <= _SMALL_ARRAY
    return [repr(array.detach().to_dense().tolist()) if is_readable else version_of(array)]


_constants_seen: weakref.WeakKeyDictionary[Any, dict[int, set[tuple[str, ...]]]] = weakref.WeakKeyDictionary()


def warn_of_many_constants(function: Callable[..., Any], graph: Graph, message: str) -> None:
    """Warns once if the same code keeps being traced with new constants, each of which compiles another kernel."""
    if (code := getattr(getattr(function, "func", function), "__code__", None)) is None:
        return
    structure = hash(tuple((node.op, node.args) for node in graph.nodes))
    seen = _constants_seen.setdefault(code, {}).setdefault(structure, set())
    if len(seen) < _MANY_CONSTANTS:
        seen.add(tuple(node.label for node in graph.nodes if node.op is Op.CONSTANT))
        if len(seen) == _MANY_CONSTANTS:
            warnings.warn_explicit(message, UserWarning, code.co_filename, code.co_firstlineno)
