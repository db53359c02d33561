"""Runs a lowered graph in place: with `torch._foreach_*` operations, or with a call for each tensor."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.interpreter import prologue
from fusestep._backends.aten.lowering import Lowered, lower
from fusestep._backends.aten.operations import evaluate
from fusestep._backends.aten.tensors import Lists, alike, as_working, buckets, element_indices, outline, store
from fusestep._backends.counters import counts
from fusestep._backends.dtypes import LARGEST_FLOAT16, working_dtype
from fusestep._compiler.ir import Domain, Graph, Node, Op
from fusestep._native import Number
from fusestep._torch_internals.tensors import foreach_operation


def run(graph: Graph, scalars: Sequence[Number], lists: Lists, *, multi_tensor: bool, widen: bool) -> None:
    """Applies the graph to entries that share no memory and keep their scalar state on the CPU.

    There is a list for each operand. With `widen`, 16-bit tensors are computed in float32 and rounded once, as a
    kernel would.
    """
    lowered, per_element, per_tensor = lower(graph), graph.operands_in(Domain.ELEMENT), graph.operands_in(Domain.TENSOR)
    for group in alike(lists, per_tensor):
        device, dtypes = group[0][0].device, [group[position][0].dtype for position in per_element]
        state = {position: group[position][0].item() for position in per_tensor}
        working = working_dtype(dtypes)
        uniforms, new_state = prologue(graph, scalars, state, device, working)
        may_stay_narrow = not (widen or lowered.needs_bits or len(set(dtypes)) > 1)
        if may_stay_narrow and not (dtypes[0].to_real() is torch.float16 and _exceed_float16(graph, uniforms)):
            working = dtypes[0].to_real()
        outlines = [list(map(outline, group[0]))] if lowered.indices is not None else []
        for bucket in buckets([group[position] for position in per_element] + outlines):
            values = dict(uniforms)
            if lowered.indices is not None:
                values[lowered.indices] = [element_indices(piece, device) for piece in bucket.pop()]
            originals = dict(zip(per_element, bucket, strict=True))
            converted = {
                position: tensors if tensors[0].dtype == working else [as_working(x, working) for x in tensors]
                for position, tensors in originals.items()
            }
            _execute(lowered, values, converted, working, multi_tensor)
            for position, _ in graph.element_outputs:
                if converted[position] is not originals[position]:
                    _store_working(originals[position], converted[position], multi_tensor)
        for position, value in new_state.items():
            _function("fill_", multi_tensor)(group[position], value)
    counts["foreach" if multi_tensor else "loop"] += len(lists[0])


def _exceed_float16(graph: Graph, uniforms: dict[int, Any]) -> bool:
    # PyTorch refuses an `alpha` that the tensors' dtype cannot hold.
    return any(isinstance(uniforms[i], float) and abs(uniforms[i]) > LARGEST_FLOAT16 for i in graph.uniforms)


def _execute(
    lowered: Lowered,
    values: dict[int, Any],
    operands: dict[int, list[Tensor]],
    working: torch.dtype,
    multi_tensor: bool,
) -> None:
    """Runs the instructions. In `values`, a uniform is a scalar and everything else a list of tensors."""
    for position, index in lowered.loads:
        values[index] = operands[position]
    for step in lowered.instructions:
        factor = step.sign if step.factor is None else step.sign * values[step.factor]
        keywords = {} if factor == 1 else {step.keyword: factor}
        if step.node:
            function: Callable[..., Any] = partial(_for_each, partial(_new_tensor, step.node, working))
        else:
            function = _function(step.name + "_" * step.in_place, multi_tensor)
        values[step.result] = function(*[values[index] for index in step.operands], **keywords)
        if step.in_place:
            values[step.result] = values[step.operands[0]]
        for index in step.frees:
            values[index] = None
    for position, index in lowered.stores:
        name = "copy_" if isinstance(values[index], Sequence) else "fill_"
        _function(name, multi_tensor)(operands[position], values[index])


def _store_working(tensors: Sequence[Tensor], values: Sequence[Tensor], multi_tensor: bool) -> None:
    if multi_tensor and not tensors[0].is_complex():
        foreach_operation("copy_")(list(tensors), list(values))
        return
    for tensor, value in zip(tensors, values, strict=True):
        is_view = value.dtype == tensor.dtype.to_real() and not (tensor.is_conj() or tensor.is_neg())
        if not is_view:
            store(tensor, value)


@cache
def _function(name: str, multi_tensor: bool) -> Callable[..., Any]:
    """Returns an operation on lists of tensors."""
    if multi_tensor and name in _MENDED:
        return _MENDED[name]
    if multi_tensor and name not in ("clone", "full_like"):
        return foreach_operation(name)
    return partial(_for_each, torch.full_like if name == "full_like" else getattr(Tensor, name))


def _for_each(function: Callable[..., Tensor], *operands: Any, **keywords: Any) -> list[Tensor]:
    """Calls a function for each tensor. An operand that is not a list serves every call."""
    lists = [x if isinstance(x, (list, tuple)) else repeat(x) for x in operands]
    return list(map(partial(function, **keywords) if keywords else function, *lists))


def _new_tensor(node: Node, working: torch.dtype, *args: Any) -> Any:
    """Evaluates a node into memory of its own, which a later instruction may overwrite."""
    if node.op is Op.WHERE and not isinstance(args[0], Tensor):
        chosen, other = args[1:] if args[0] else args[:0:-1]
        return chosen.clone() if isinstance(chosen, Tensor) else torch.full_like(other, chosen)
    result = evaluate(node, args, working)
    return result.clone() if node.op in (Op.TO_BITS, Op.FROM_BITS) else result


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
