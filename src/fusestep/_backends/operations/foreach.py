"""Runs a lowered graph in place: on lists with `torch._foreach_*`, or on one tensor at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.operations.interpreter import scalar_stage
from fusestep._backends.operations.lowering import Program, lower
from fusestep._backends.operations.tensors import as_real, buckets, store
from fusestep._backends.precision import working_dtype
from fusestep._expressions import Graph
from fusestep._host import Number

Row = Sequence[Tensor]


def run(graph: Graph, numbers: Sequence[Number], rows: Sequence[Row], *, lists: bool, widen: bool) -> None:
    """Applies the graph to rows that share no memory and keep their scalar state on the CPU.

    With `widen`, 16-bit tensors are computed in float32 and rounded once, as a kernel would.
    """
    split = graph.elements
    alike: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for row in rows:
        alike[(row[0].device, *[t.dtype for t in row[:split]], *[t.item() for t in row[split:]])].append(row)
    for (device, *key), group in alike.items():
        dtypes, state = key[:split], key[split:]
        working = working_dtype(dtypes) if widen or len(set(dtypes)) > 1 else dtypes[0].to_real()
        here = [n.to(device, working_dtype(dtypes)) if isinstance(n, Tensor) else n for n in numbers]
        scalars = scalar_stage(graph, here, state)
        execute = _Executor(lower(graph), {index: scalars[index] for index in graph.bridge}, lists)
        for bucket in buckets([row[:split] for row in group], device):
            columns = list(zip(*bucket, strict=True))
            staged = [
                column if dtype == working else [as_real(tensor).to(working) for tensor in column]
                for column, dtype in zip(columns, dtypes, strict=True)
            ]
            for operands in [staged] if lists else zip(*staged, strict=True):
                execute(operands)
            for place, _ in graph.element_outputs:
                if staged[place] is not columns[place]:
                    _store_staged(columns[place], staged[place])
        for place, index in graph.scalar_outputs:
            for row in group:
                row[place].fill_(scalars[index])


def _store_staged(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    if not tensors[0].is_complex():
        torch._foreach_copy_(list(tensors), list(values))
        return
    for tensor, value in zip(tensors, values, strict=True):
        if tensor.is_conj() or value.dtype != tensor.dtype.to_real():  # otherwise `value` is a view of it
            store(tensor, value)


class _Executor:
    """A program with its scalars filled in. Operands are all lists of tensors, or all tensors."""

    def __init__(self, program: Program, scalars: dict[int, Any], lists: bool) -> None:
        self.program = program
        self.scalars = scalars
        self.lists = lists
        self.calls = []
        for step in program.instructions:
            factor = step.sign if step.factor is None else step.sign * scalars[step.factor]
            keywords = {} if factor == 1 else {step.keyword: factor}
            self.calls.append((_function(step.name + "_" * step.in_place, lists), keywords, step))

    def __call__(self, columns: Sequence[Any]) -> None:
        values = self.scalars.copy()
        for column, index in self.program.loads:
            values[index] = columns[column]
        for function, keywords, step in self.calls:
            values[step.result] = function(*[values[index] for index in step.operands], **keywords)
            if step.in_place:
                values[step.result] = values[step.operands[0]]
            for index in step.frees:
                values[index] = None
        for column, index in self.program.stores:
            name = "fill_" if index in self.scalars else "copy_"
            _function(name, self.lists)(columns[column], values[index])


def _fill(tensors: list[Tensor], value: Number) -> None:
    if isinstance(value, Tensor) or value:
        for tensor in tensors:
            tensor.fill_(value)
    else:
        torch._foreach_zero_(tensors)


_WITHOUT_FOREACH: dict[str, Callable[..., Any]] = {
    "clone": lambda tensors: [tensor.clone() for tensor in tensors],
    "full": lambda tensors, value: [torch.full_like(tensor, value) for tensor in tensors],
    "fill_": _fill,
}


@cache
def _function(name: str, lists: bool) -> Any:
    if lists:
        return _WITHOUT_FOREACH.get(name) or getattr(torch, f"_foreach_{name}")
    return torch.full_like if name == "full" else getattr(Tensor, name)
