"""Each operation of a graph, on Python numbers or on tensors. Integers are int32 tensors."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.ir import DType, Node, Op

_OPERATORS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.NEG: operator.neg,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHIFT_LEFT: operator.lshift,
    Op.SHIFT_RIGHT: lambda x, shift: x >> shift & ~(-2 << 31 - shift),  # PyTorch's own shift repeats the sign
}
_COMPARISONS = {Op.LT: operator.lt, Op.LE: operator.le, Op.EQ: operator.eq, Op.NE: operator.ne}
_ON_NUMBERS: dict[Op, Callable[..., Any]] = {
    **_OPERATORS,
    **_COMPARISONS,
    **{op: getattr(math, str(op)) for op in (Op.SQRT, Op.POW, Op.EXP, Op.LOG, Op.TANH, Op.ATAN2, Op.FMOD)},
    Op.ABS: abs,
    Op.WHERE: lambda flag, x, y: x if flag else y,
    Op.MAXIMUM: lambda x, y: x if x > y or x != x else y,
    Op.MINIMUM: lambda x, y: x if x < y or x != x else y,
    Op.TO_INT: int,
}
_CONVERSIONS: dict[Op, Callable[[Tensor], Tensor]] = {
    Op.TO_INT: lambda x: x,
    Op.TO_BITS: lambda x: x.float().view(torch.int32),
    Op.FROM_BITS: lambda x: x.view(torch.float32),
    Op.ROUND_TO_FLOAT16: lambda x: x.float().half(),
}


def evaluate(node: Node, args: Sequence[Any], working: torch.dtype) -> Any:
    """Returns a node's value: a number if all arguments are, and else a tensor. Floats get the dtype `working`."""
    if any(isinstance(arg, Tensor) for arg in args):
        return _on_tensors(node, args, working)
    return on_numbers(node, args)


def on_numbers(node: Node, args: Sequence[Any]) -> Any:
    """Returns a node's value where all arguments are Python numbers."""
    try:
        result = _ON_NUMBERS[node.op](*args)
    except (KeyError, ArithmeticError, ValueError):  # Python raises where IEEE arithmetic gives inf or NaN
        tensors = [
            torch.tensor(x, dtype=torch.int32 if isinstance(x, int) else torch.float64, device="cpu") for x in args
        ]
        return _on_tensors(node, tensors, torch.float64).item()
    return (result + 2**31) % 2**32 - 2**31 if node.dtype is DType.INT else float(result)


def _on_tensors(node: Node, args: Sequence[Any], working: torch.dtype) -> Any:
    op, dtype = node.op, torch.int32 if node.dtype is DType.INT else working
    if op in _OPERATORS:
        return _OPERATORS[op](*args)
    if op in _COMPARISONS or op in _CONVERSIONS:
        return (_COMPARISONS.get(op) or _CONVERSIONS[op])(*args).to(dtype)
    sample = next(arg for arg in args if isinstance(arg, Tensor))
    if op is Op.WHERE and not isinstance(args[0], Tensor):
        args = [sample.new_full((), bool(args[0]), dtype=torch.bool), *args[1:]]
    first, *others = (arg if isinstance(arg, Tensor) else sample.new_full((), arg, dtype=dtype) for arg in args)
    return getattr(torch, str(op))(first != 0 if op is Op.WHERE else first, *others)
