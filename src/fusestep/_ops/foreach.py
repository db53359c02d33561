"""A user's element-wise function, over lists of tensors."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from fusestep import _runtime
from fusestep._compiler import Graph, Tracer, sign_of
from fusestep._native import HAS_COMPLEX, MAX_COLUMNS, Batch, Number, Path, Table
from fusestep._runtime.checks import element_fault, write_fault
from fusestep._runtime.distributed import shards
from fusestep._runtime.numbers import read_scalar
from fusestep._torch_internals import uncompiled

_LIST = object()
_SIGNS = {sign: object() for sign in (-1, 0, 1)}  # with `_LIST`, the kinds of argument that are not constants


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
        _validate(table)
        _runtime.run(table)

    return apply


class Operation:
    """Has a graph for each pattern of arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graphs: dict[tuple[Any, ...], tuple[Graph, list[str]]] = {}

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
                kinds.append((key, _SIGNS[sign_of(number)]))
            elif isinstance(value, Iterable):
                columns.append(listed(self._name(key), value))
                kinds.append((key, _LIST))
                if len(columns[-1]) != len(columns[0]):
                    count, expected = len(columns[-1]), len(columns[0])
                    raise ValueError(f"{self._name(key)} has {count} tensors, but the first list has {expected}")
            else:
                raise TypeError(f"{self._name(key)} must be a list of tensors or a scalar, but is {value!r}")
        pattern = tuple(kinds)
        if pattern not in self._graphs:
            self._graphs[pattern] = self._trace(pattern)
        graph, names = self._graphs[pattern]
        batch = Batch(graph, tuple(numbers), columns, Path.KERNEL, names)
        return _runtime.survey(_localised(batch) if shards.is_distributed() else [batch])

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
        """The order of keywords in a call must not decide which list is written."""
        declared = {name: kwargs[name] for name in self._names if name in kwargs}
        return [*enumerate(args), *(declared | kwargs).items()]

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        try:
            return list(inspect.signature(self._function).parameters.values())
        except ValueError:  # a built-in function, such as torch.lerp
            return []

    @functools.cached_property
    def _names(self) -> list[str]:
        return [f"*{p.name}" if p.kind is p.VAR_POSITIONAL else p.name for p in self._parameters]

    def _name(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        is_named = key < len(self._names) and not any(name.startswith("*") for name in self._names[: key + 1])
        return self._names[key] if is_named else f"argument {key}"

    def _trace(self, pattern: tuple[tuple[Any, Any], ...]) -> tuple[Graph, list[str]]:
        """The graph, and the names of its lists."""
        tracer, places = Tracer(), itertools.count()
        signs = {kind: sign for sign, kind in _SIGNS.items()}
        lists = {key: tracer.column() for key, kind in pattern if kind is _LIST}
        values = dict(pattern) | lists
        values |= {key: tracer.number(next(places), signs[kind]) for key, kind in pattern if kind in signs}
        if not 0 < len(lists) <= MAX_COLUMNS:
            raise TypeError(f"the operation needs 1 to {MAX_COLUMNS} lists of tensors, but got {len(lists)}")
        given = set(map(self._name, values))
        for p in self._parameters:
            if p.name not in given and type(p.default) in (int, float) and p.kind is not p.POSITIONAL_ONLY:
                values[p.name] = tracer.value(p.default)

        args = [value for key, value in values.items() if isinstance(key, int)]
        returned = self._function(*args, **{key: value for key, value in values.items() if isinstance(key, str)})
        results = returned if isinstance(returned, tuple | list) else [returned]
        if len(results) > len(lists) or all(result is None for result in results):
            raise TypeError(f"the function must return a new value for the first list, or for up to {len(lists)}")
        columns, names = list(lists.values()), list(map(self._name, lists))
        changed = {place: x for place, x in enumerate(results) if x is not None and x is not columns[place]}
        for place, column in enumerate(columns):
            if column.is_stale and place not in changed:
                raise TypeError(f"`+=` and the like make a new value and leave {names[place]} alone: return it too")
        return tracer.graph(columns, changed), names


def _localised(batch: Batch) -> list[Batch]:
    """DTensors that are laid out alike go to the kernels. Otherwise their own operations sort it out."""
    first, *others = map(shards.layouts_of, batch.columns) if shards.any_sharded(batch.columns[0]) else [[]]
    if (
        not first
        or any(layouts != first for layouts in others)
        or any(shards.placement_fault(x, False) for x in set(first))
    ):
        return [batch]
    shards.note_writes([batch], len(batch.columns))
    return shards.localised([batch])


def listed(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Mapping):
        raise TypeError(f"{name} must be a list of tensors, but is a dict: pass its values()")
    result = list(tensors)
    if not result and isinstance(tensors, Iterator):
        warnings.warn(f"{name} is an empty iterator, so nothing is updated: was it already used up?", stacklevel=5)
    return result


def _validate(table: Table) -> None:
    (batch,) = table.batches
    hindered = {position: obstacles for _, position, obstacles in table.leftovers}
    has_complex = any(table.formats(column) & HAS_COMPLEX for column in range(len(batch.columns)))
    for position in range(len(batch.columns[0])) if has_complex else hindered:
        row = batch.row(position)
        for column, name in enumerate(batch.origin):
            if fault := _fault(row[column], row[0], hindered.get(position, 0), bool(batch.graph.written >> column & 1)):
                raise RuntimeError(f"{name}[{position}] {fault}")


def _fault(tensor: Any, first: Tensor, obstacles: int, is_written: bool) -> str | None:
    if fault := element_fault(tensor, first, obstacles, "the first list's"):
        return fault
    if tensor.is_complex():
        return "is complex, but the function works on real numbers: pass torch.view_as_real of it"
    return write_fault(tensor, Path.KERNEL) if is_written else None
