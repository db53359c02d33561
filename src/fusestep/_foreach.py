"""A user's element-wise function, over lists of tensors."""

import functools
import inspect
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

from torch import Tensor

from fusestep import _routing
from fusestep._expressions import Graph, Tracer
from fusestep._host import HAS_COMPLEX, MAX_COLUMNS, Batch, Number, Path, Table
from fusestep._step.checks import element_fault, write_fault
from fusestep._step.numbers import read_scalar
from fusestep._torch_internals import uncompiled

_LIST, _ZERO, _NONZERO = object(), object(), object()  # the kinds of argument, beside constants


def foreach(function: Callable[..., Any]) -> Callable[..., None]:
    """Turns a function of elements into an in-place operation on lists of tensors. Autograd does not record it.

    The result takes the same arguments. Where it is given a list of tensors, the function sees one element of each
    list at a time. A number or a one-element tensor is a scalar, read at run time. A bool, a string or None is passed
    as it is. The function's result is stored in the first list; a tuple fills the first few, and None skips one.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, but is {function!r}")
    operation = Operation(function)

    @functools.wraps(function)
    @uncompiled
    def apply(*args: Any, **kwargs: Any) -> None:
        table = operation.survey(*args, **kwargs)
        if table.leftovers or any(table.formats(c) & HAS_COMPLEX for c in range(table.batches[0].graph.elements)):
            operation.validate(table, args, kwargs)
        _routing.run(table)

    return apply


class Operation:
    """Has a graph for each pattern of arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graphs: dict[tuple[Any, ...], Graph] = {}

    def survey(self, /, *args: Any, **kwargs: Any) -> Table:
        kinds: list[Any] = []
        columns: list[list[Tensor]] = []
        numbers: list[Number] = []
        for key, value in self._in_order(args, kwargs):
            if value is None or isinstance(value, bool | str):
                kinds.append((key, value))
            elif isinstance(value, Tensor | Real):
                if isinstance(value, Tensor) and value.numel() != 1:
                    raise ValueError(
                        f"{self._name(key)} must be a list of tensors or a scalar: for one, write [tensor]"
                    )
                numbers.append(number := read_scalar(self._name(key), value))
                kinds.append((key, _NONZERO if isinstance(value, Tensor) or number else _ZERO))
            elif isinstance(value, Iterable):
                columns.append(list(value))
                kinds.append((key, _LIST))
                if len(columns[-1]) != len(columns[0]):
                    count, expected = len(columns[-1]), len(columns[0])
                    raise ValueError(f"{self._name(key)} has {count} tensors, but the first list has {expected}")
            else:
                raise TypeError(f"{self._name(key)} must be a list of tensors or a scalar, but is {value!r}")
        pattern = tuple(kinds)
        if pattern not in self._graphs:
            self._graphs[pattern] = self._trace(pattern)
        return _routing.survey([Batch(self._graphs[pattern], tuple(numbers), columns, Path.KERNEL)])

    def validate(self, table: Table, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        (batch,) = table.batches
        lists = [(key, value) for key, value in self._in_order(args, kwargs) if isinstance(value, Iterable)]
        names = [self._name(key) for key, value in lists if not isinstance(value, str | Tensor)]
        hindered = {position: obstacles for _, position, obstacles in table.leftovers}
        has_complex = any(table.formats(column) & HAS_COMPLEX for column in range(len(names)))
        for position in range(len(batch.columns[0])) if has_complex else hindered:
            row = batch.row(position)
            for column, tensor in enumerate(row):
                is_written = bool(batch.graph.written >> column & 1)
                if fault := _fault(tensor, row[0], hindered.get(position, 0), is_written):
                    raise RuntimeError(f"{names[column]}[{position}] {fault}")

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
        """The order of keywords in a call must not decide which list is written."""
        declared = {name: kwargs[name] for name in self._names if name in kwargs}
        return [*enumerate(args), *(declared | kwargs).items()]

    @functools.cached_property
    def _names(self) -> list[str]:
        try:
            parameters = inspect.signature(self._function).parameters.values()
        except ValueError:  # a built-in function, such as torch.lerp
            return []
        return [f"*{p.name}" if p.kind is p.VAR_POSITIONAL else p.name for p in parameters]

    def _name(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        is_named = key < len(self._names) and not any(name.startswith("*") for name in self._names[: key + 1])
        return self._names[key] if is_named else f"argument {key}"

    def _trace(self, pattern: tuple[tuple[Any, Any], ...]) -> Graph:
        tracer, columns, count = Tracer(), [], 0
        values: dict[Any, Any] = dict(pattern)
        for key, kind in pattern:
            if kind is _LIST:
                values[key] = tracer.column()
                columns.append(values[key])
            elif kind is _ZERO or kind is _NONZERO:
                values[key], count = tracer.number(count, nonzero=kind is _NONZERO), count + 1
        if not 0 < len(columns) <= MAX_COLUMNS:
            raise TypeError(f"the operation needs 1 to {MAX_COLUMNS} lists of tensors, but got {len(columns)}")
        args = [value for key, value in values.items() if isinstance(key, int)]
        returned = self._function(*args, **{key: value for key, value in values.items() if isinstance(key, str)})
        results = returned if isinstance(returned, tuple | list) else [returned]
        if len(results) > len(columns) or all(result is None for result in results):
            raise TypeError(f"the function must return a new value for the first list, or for up to {len(columns)}")
        changed = [place for place, result in enumerate(results) if result is not None and result is not columns[place]]
        return tracer.graph(columns, {place: results[place] for place in changed})


def _fault(tensor: Any, first: Tensor, obstacles: int, is_written: bool) -> str | None:
    if fault := element_fault(tensor, first, obstacles, "the first list's"):
        return fault
    if tensor.is_complex():
        return "is complex, but the function works on real numbers: pass torch.view_as_real of it"
    return write_fault(tensor, Path.KERNEL) if is_written else None
