"""Element-wise operations: arithmetic, comparisons, masks, copies and conversions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fusestep._compiler.frontend.recording.expressions import Expression, Unrecordable, apply
from fusestep._compiler.frontend.recording.operations.table import (
    Operand,
    device_of,
    elementwise,
    expression_of,
    floating,
    operation,
    promoted,
)
from fusestep._compiler.frontend.recording.symbols import Symbol, broadcast, fresh
from fusestep._compiler.frontend.values import POWERS
from fusestep._compiler.ir import Op


def map_elements(
    function: Callable[..., Expression], *operands: Operand, dtype: torch.dtype | None = None, is_exact: bool = False
) -> Symbol:
    """Returns a function's result for each element. One that `is_exact` needs no rounding."""
    symbols = [x for x in operands if isinstance(x, Symbol)]
    shape, dims = broadcast(symbols)
    value = function(*map(expression_of, operands))
    if value.op is Op.TOTAL and math.prod(shape) != 1:
        raise Unrecordable("it adds up the elements of different parameters")
    device = next((x.device for x in symbols if x.device.type != "cpu"), symbols[0].device)
    dtype = dtype or promoted(operands)
    result = fresh(value, shape, dims, dtype, device)
    if is_exact:
        result.cell.expression = value
    # Like PyTorch's, the result lies in memory as the first operand does that has all of its axes.
    result.cell.order = next((x.cell.order for x in symbols if x.shape == shape and x.cell.order), result.cell.order)
    return result


def _numeric(operands: Sequence[Operand]) -> torch.dtype:
    if (dtype := promoted(operands)) is torch.bool:
        raise TypeError("bools add up differently")
    return dtype


def _of_floats(function: Callable[..., Expression]) -> Callable[..., Symbol]:
    return lambda *operands: map_elements(function, *operands, dtype=floating(promoted(operands)))


def _log1p(x: Expression) -> Expression:
    """The quotient makes up for the digits that `1 + x` has lost."""
    whole = 1 + x
    logarithm = apply(Op.LOG, whole)
    return x.where(whole.equals(1), logarithm.where(whole.equals(x), logarithm * (x / (whole - 1))))


def _expm1(x: Expression) -> Expression:
    return (apply(Op.TANH, x * 0.5) * (apply(Op.EXP, x) + 1)).where(x < 1, apply(Op.EXP, x) - 1)


_OF_FLOATS: dict[str, Callable[..., Expression]] = {
    **{str(op): partial(apply, op) for op in (Op.SQRT, Op.EXP, Op.LOG, Op.TANH, Op.ATAN2)},
    "arctan2": partial(apply, Op.ATAN2),
    **dict.fromkeys(["atan", "arctan"], lambda x: apply(Op.ATAN2, x, 1)),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "reciprocal": lambda x: 1 / x,
    "sigmoid": lambda x: 1 / (1 + apply(Op.EXP, -x)),
    "log1p": _log1p,
    "expm1": _expm1,
    "log2": lambda x: apply(Op.LOG, x) / math.log(2),
    "log10": lambda x: apply(Op.LOG, x) / math.log(10),
    "rdiv": lambda x, y: y / x,
}
_EXACT: dict[str, Callable[..., Expression]] = {
    **dict.fromkeys(["neg", "negative"], partial(apply, Op.NEG)),
    **dict.fromkeys(["abs", "absolute"], partial(apply, Op.ABS)),
    **dict.fromkeys(["sign", "sgn"], partial(apply, Op.SIGN)),
    "relu": lambda x: x.maximum(0),
}
_PLAIN: dict[str, Any] = {
    **dict.fromkeys(["mul", "multiply", "rmul"], Expression.__mul__),
    "maximum": Expression.maximum,
    "minimum": Expression.minimum,
    "square": lambda x: x * x,
}
_TESTS: dict[str, Callable[..., Expression]] = {
    **dict.fromkeys(["lt", "less"], Expression.__lt__),
    **dict.fromkeys(["le", "less_equal"], Expression.__le__),
    **dict.fromkeys(["gt", "greater"], Expression.__gt__),
    **dict.fromkeys(["ge", "greater_equal"], Expression.__ge__),
    **dict.fromkeys(["ne", "not_equal"], Expression.differs),
    "eq": Expression.equals,
    "isnan": lambda x: x.differs(x),
    "isinf": lambda x: abs(x).equals(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_not": lambda x: x.equals(0),
    "logical_and": lambda x, y: x.differs(0) * y.differs(0),
    "logical_or": lambda x, y: x.differs(0).maximum(y.differs(0)),
    "logical_xor": lambda x, y: x.differs(0).differs(y.differs(0)),
}


def _on_bools(name: str, *operands: Operand) -> Symbol:
    if promoted(operands) is not torch.bool:
        raise TypeError("a graph has no integers")
    return map_elements(_TESTS[name], *operands)


for _name, _function in _OF_FLOATS.items():
    elementwise(_name)(_of_floats(_function))
for _name, _function in _EXACT.items():
    elementwise(_name)(partial(map_elements, _function, is_exact=True))
for _name, _function in _PLAIN.items():
    elementwise(_name)(partial(map_elements, _function))
for _name, _function in _TESTS.items():
    elementwise(_name)(partial(map_elements, _function, dtype=torch.bool))
for _name, _alias in {"and": "and", "or": "or", "xor": "xor", "not": "invert"}.items():
    elementwise(_alias, f"bitwise_{_name}")(partial(_on_bools, f"logical_{_name}"))


def _scaled_sum(op: Op, input: Operand, other: Operand, last: Any = None, *, alpha: Operand = None) -> Symbol:
    if last is not None:  # the old form, `add(alpha, other)`
        alpha, other = other, last
    dtype = _numeric([input, other])
    if alpha is None:
        return map_elements(partial(apply, op), input, other, dtype=dtype)
    return map_elements(lambda x, y, factor: apply(op, x, factor * y), input, other, alpha, dtype=dtype)


elementwise("add", "radd")(partial(_scaled_sum, Op.ADD))
elementwise("sub", "subtract")(partial(_scaled_sum, Op.SUB))


@elementwise("rsub")
def _rsub(input: Symbol, other: Operand) -> Symbol:
    return _scaled_sum(Op.SUB, other, input)


@elementwise("div", "divide", "true_divide", "truediv")
def divide(input: Operand, other: Operand, *, rounding_mode: None = None) -> Symbol:
    if rounding_mode:
        raise TypeError("a graph cannot round")
    return _of_floats(Expression.__truediv__)(input, other)


def _add_combined(op: Op, input: Symbol, tensor1: Operand, tensor2: Symbol, value: Operand = None) -> Symbol:
    if not isinstance(tensor1, Symbol):  # the old form, `addcmul(value, tensor1, tensor2)`
        value, tensor1, tensor2 = tensor1, tensor2, value
    dtype = promoted([input, tensor1, tensor2])
    if value is None:
        return map_elements(lambda x, y, z: x + apply(op, y, z), input, tensor1, tensor2, dtype=dtype)
    return map_elements(
        lambda x, y, z, factor: x + apply(op, factor * y, z), input, tensor1, tensor2, value, dtype=dtype
    )


elementwise("addcmul")(partial(_add_combined, Op.MUL))
elementwise("addcdiv")(partial(_add_combined, Op.DIV))


@elementwise("lerp")
def _lerp(input: Symbol, end: Symbol, weight: Operand) -> Symbol:
    return map_elements(partial(apply, Op.LERP), input, end, weight, dtype=promoted([input, end]))


_POWERS = POWERS | {4: lambda x: (x * x) * (x * x), 0.25: lambda x: x.sqrt().sqrt()}


@elementwise("pow")
def _pow(input: Operand, exponent: Operand) -> Symbol:
    dtype = _numeric([input, exponent])
    if not isinstance(exponent, Symbol) and exponent in _POWERS:
        return map_elements(_POWERS[exponent], input, dtype=dtype)
    return map_elements(partial(apply, Op.POW), input, exponent, dtype=dtype)


elementwise("rpow")(lambda input, other: _pow(other, input))


@elementwise("clamp", "clip")
def clamp(input: Symbol, min: Operand = None, max: Operand = None) -> Symbol:
    if min is None or max is None:
        return (
            map_elements(Expression.minimum, input, max)
            if min is None
            else map_elements(Expression.maximum, input, min)
        )
    return map_elements(lambda x, low, high: x.maximum(low).minimum(high), input, min, max)


elementwise("clamp_min")(lambda input, min: clamp(input, min))
elementwise("clamp_max")(lambda input, max: clamp(input, None, max))


@elementwise("where")
def _where(condition: Symbol, input: Operand, other: Operand) -> Symbol:
    return map_elements(partial(apply, Op.WHERE), condition, input, other, dtype=promoted([input, other]))


elementwise("Tensor.where")(lambda input, condition, other: _where(condition, input, other))


@elementwise("masked_fill")
def _masked_fill(input: Symbol, mask: Symbol, value: Operand) -> Symbol:
    return map_elements(lambda x, chosen, new: new.where(chosen, x), input, mask, value, dtype=input.dtype)


@operation("setitem")
def _set_item(input: Symbol, index: Any, value: Operand) -> None:
    is_mask = isinstance(index, Symbol) and index.dtype is torch.bool and index.shape == input.shape
    if is_mask and not (isinstance(value, Symbol) and value.count > 1):
        input.write(_masked_fill(input, index, value))
    elif index is ... or index == slice(None):
        input.write(_fill(input, value))
    else:
        raise TypeError("a graph has no indices")


@elementwise("nan_to_num")
def _nan_to_num(input: Symbol, nan: Operand = None, posinf: Operand = None, neginf: Operand = None) -> Symbol:
    def replaced(x: Expression, undefined: Expression, high: Expression, low: Expression) -> Expression:
        return x.where(x.differs(math.inf), high).where(x.differs(-math.inf), low).where(x.equals(x), undefined)

    largest = torch.finfo(input.dtype).max
    given = zip((nan, posinf, neginf), (0.0, largest, -largest), strict=True)
    return map_elements(replaced, input, *(usual if number is None else number for number, usual in given))


@elementwise("softplus")
def _softplus(input: Symbol, beta: Operand = 1.0, threshold: Operand = 20.0) -> Symbol:
    def softplus(x: Expression, scale: Expression, limit: Expression) -> Expression:
        return x.where(x * scale > limit, _log1p(apply(Op.EXP, x * scale)) / scale)

    return map_elements(softplus, input, beta, threshold)


@elementwise("fill")
def _fill(input: Symbol, value: Operand) -> Symbol:
    return map_elements(lambda _, new: new, input, value, dtype=input.dtype)


elementwise("zero")(lambda input: _fill(input, 0.0))
elementwise("copy")(lambda input, src, non_blocking=False: src)


@elementwise("clone")
def _clone(input: Symbol, *, memory_format: Any = None) -> Symbol:
    return input.copy(is_contiguous=memory_format is torch.contiguous_format)


@elementwise("to")
def convert(input: Symbol, *args: Any, copy: bool = False, non_blocking: bool = False, **kwargs: Any) -> Symbol:
    dtype, device = input.dtype, input.device
    for target in (*args, *kwargs.values()):
        if isinstance(target, Symbol):
            dtype, device = target.dtype, target.device
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, str | torch.device):
            device = device_of(target)
        elif target not in (None, torch.preserve_format, torch.contiguous_format):
            raise TypeError(f"{target!r} is neither a dtype nor a device")
    is_contiguous = kwargs.get("memory_format") is torch.contiguous_format
    if not copy and (dtype, device) == (input.dtype, input.device) and (input.is_contiguous or not is_contiguous):
        return input
    if device != input.device and input.count > 1 and input.expression.owner is not None:
        raise Unrecordable("it moves tensors between devices")
    result = input.copy(dtype, is_contiguous)
    result.device = device
    return result


elementwise("type_as", "type")(
    lambda input, other: convert(input, other if isinstance(other, Symbol | torch.dtype) else 0)
)
for _name in ("float", "double", "half", "bfloat16", "bool", "long", "int"):
    elementwise(_name)(partial(convert, dtype=getattr(torch, _name)))
