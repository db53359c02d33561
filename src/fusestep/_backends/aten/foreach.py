"""Runs a lowered graph in place: with `torch._foreach_*` operations, or with a call for each tensor."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.interpreter import on_tensors, scalar_stage
from fusestep._backends.aten.lowering import ONE_BY_ONE, Program, lower
from fusestep._backends.aten.tensors import Columns, alike, as_real, buckets, store
from fusestep._backends.aten.words import Words, outline
from fusestep._backends.precision import LARGEST_FLOAT16, working_dtype
from fusestep._compiler import Graph
from fusestep._compiler.ir import bits
from fusestep._native import Number
from fusestep._torch_internals import foreach_operation


def run(graph: Graph, numbers: Sequence[Number], columns: Columns, *, lists: bool, widen: bool) -> None:
    """Applies the graph to rows that share no memory and keep their scalar state on the CPU.

    With `widen`, 16-bit tensors are computed in float32 and rounded once, as a kernel would.
    """
    split, program = graph.elements, lower(graph)
    needs_bits = program.needs_bits
    for group in alike(columns, split):
        device, dtypes = group[0][0].device, [column[0].dtype for column in group[:split]]
        wide = working_dtype(dtypes)
        here = [number.to(device, wide) if isinstance(number, Tensor) else number for number in numbers]
        scalars = scalar_stage(graph, here, [column[0].item() for column in group[split:]])
        working = dtypes[0].to_real()
        if (
            widen
            or needs_bits
            or len(set(dtypes)) > 1
            or (working is torch.float16 and _exceed_float16(graph, scalars))
        ):
            working = wide
        outlines = [list(map(outline, group[0]))] if needs_bits else []
        for bucket in buckets(group[:split] + outlines):
            words = [Words(piece, working, device) for piece in bucket.pop()] if needs_bits else []
            staged = [
                column if dtype == working else [as_real(tensor).to(working) for tensor in column]
                for column, dtype in zip(bucket, dtypes, strict=True)
            ]
            _execute(program, {index: scalars[index] for index in graph.bridge}, staged, words, lists)
            for place, _ in graph.element_outputs:
                if staged[place] is not bucket[place]:
                    _store_staged(bucket[place], staged[place], lists)
        for place, index in graph.scalar_outputs:
            _function("fill_", lists)(group[place], scalars[index])


def _exceed_float16(graph: Graph, scalars: list[Any]) -> bool:
    """PyTorch refuses an `alpha` that the tensors' dtype cannot hold."""
    return any(isinstance(scalars[index], float) and abs(scalars[index]) > LARGEST_FLOAT16 for index in graph.bridge)


def _execute(program: Program, values: dict[int, Any], columns: Columns, words: list[Words], lists: bool) -> None:
    """`values` holds the scalars at first. Every other value is a list of tensors."""
    for column, index in program.loads:
        values[index] = columns[column]
    for step in program.instructions:
        factor = step.sign if step.factor is None else step.sign * values[step.factor]
        keywords = {} if factor == 1 else {step.keyword: factor}
        if step.name in bits.OPERATIONS:
            function: Callable[..., Any] = partial(_for_each, bits.OPERATIONS[step.name], words, step.place)
        else:
            function = _function(step.name + "_" * step.in_place, lists)
        values[step.result] = function(*[values[index] for index in step.operands], **keywords)
        if step.in_place:
            values[step.result] = values[step.operands[0]]
        for index in step.frees:
            values[index] = None
    for column, index in program.stores:
        name = "copy_" if isinstance(values[index], Sequence) else "fill_"
        _function(name, lists)(columns[column], values[index])


def _store_staged(tensors: Sequence[Tensor], values: Sequence[Tensor], lists: bool) -> None:
    if lists and not tensors[0].is_complex():
        foreach_operation("copy_")(list(tensors), list(values))
        return
    for tensor, value in zip(tensors, values, strict=True):
        is_view = value.dtype == tensor.dtype.to_real() and not (tensor.is_conj() or tensor.is_neg())
        if not is_view:
            store(tensor, value)


@cache
def _function(name: str, lists: bool) -> Callable[..., Any]:
    """An operation on lists of tensors."""
    if name in ONE_BY_ONE:
        return partial(_for_each, lambda *operands: _new_tensor(name, operands))
    if lists and name in _MENDED:
        return _MENDED[name]
    if lists and name not in ("clone", "full_like"):
        return foreach_operation(name)
    return partial(_for_each, torch.full_like if name == "full_like" else getattr(Tensor, name))


def _for_each(function: Callable[..., Tensor], *operands: Any, **keywords: Any) -> list[Tensor]:
    """An operand that is not a list serves every call."""
    columns = [x if isinstance(x, (list, tuple)) else repeat(x) for x in operands]
    return list(map(partial(function, **keywords) if keywords else function, *columns))


def _new_tensor(op: str, operands: Sequence[Any]) -> Any:
    if op != "where" or isinstance(operands[0], Tensor):
        return on_tensors(op, operands)
    chosen, other = operands[1:] if operands[0] else operands[:0:-1]
    return chosen.clone() if isinstance(chosen, Tensor) else torch.full_like(other, chosen)


def _fill(tensors: list[Tensor], value: Number) -> None:
    if isinstance(value, Tensor) or value:
        _for_each(Tensor.fill_, tensors, value)
    else:
        foreach_operation("zero_")(tensors)


def _multiply(tensors: list[Tensor], other: Any) -> None:
    # On the CPU, PyTorch would round a plain number to the tensors' dtype: 0.999 is 1 in bfloat16.
    if isinstance(other, float) and tensors[0].is_cpu:
        other = torch.scalar_tensor(other, dtype=torch.float64, device="cpu")
    foreach_operation("mul_")(tensors, other)


_MENDED: dict[str, Callable[..., None]] = {"fill_": _fill, "mul_": _multiply}
