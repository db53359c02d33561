"""What each of PyTorch's functions does to symbols. `_foreach_`, in-place and `out=` forms follow from these."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add, or_
from typing import Any, TypeVar

import torch

from fusestep._compiler.frontend.recording.expressions import Expression, Unrecordable, apply, constant
from fusestep._compiler.frontend.recording.symbols import Cell, Stack, Symbol, broadcast, fresh, varying_axes
from fusestep._compiler.ir import Op

_Function = TypeVar("_Function", bound=Callable[..., Any])
Operand = Any  # a symbol, or a Python number
Dims = int | Sequence[int] | None

OPERATIONS: dict[str, Callable[..., Any]] = {}
"""By PyTorch's names. They take its arguments, and a `TypeError` means that some are not supported."""

ELEMENTWISE: set[str] = set()
"""The names of those that apply to each member of a `Stack`."""


class TapeNumber:
    """A number that the recorded code has passed. The tape holds it fixed, unless it is read as an operand."""

    position: int
    free: set[int]  # the positions of those that were


class TapeInt(int, TapeNumber): ...


class TapeFloat(float, TapeNumber): ...


def expression_of(operand: Operand) -> Expression:
    """Returns a symbol's value, or a number as a run-time scalar."""
    if isinstance(operand, Symbol):
        return operand.cell.expression
    if isinstance(operand, TapeNumber):
        operand.free.add(operand.position)
        return Expression(Op.SCALAR, label=operand.position)
    if not isinstance(operand, int | float):
        raise TypeError(f"{operand!r} is not a real number")
    return constant(operand)


def _operation(*names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _elementwise(*names: str) -> Callable[[_Function], _Function]:
    ELEMENTWISE.update(names)
    return _operation(*names)


def _promoted(operands: Sequence[Operand]) -> torch.dtype:
    """Returns `torch.result_type`: scalar tensors and numbers count only if they are of a higher category."""
    symbols = [x for x in operands if isinstance(x, Symbol)]
    dtype = reduce(
        torch.promote_types, [x.dtype for x in symbols if x.shape] or [x.dtype for x in symbols] or [torch.bool]
    )
    if dtype.is_floating_point:
        return dtype
    dtype = reduce(torch.promote_types, [x.dtype for x in symbols], dtype)
    if not dtype.is_floating_point and any(isinstance(x, float) for x in operands):
        return torch.get_default_dtype()
    has_int = any(isinstance(x, int) and not isinstance(x, bool) for x in operands)
    return torch.int64 if dtype is torch.bool and has_int else dtype


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _map(
    function: Callable[..., Expression], *operands: Operand, dtype: torch.dtype | None = None, is_exact: bool = False
) -> Symbol:
    """Returns a function's result for each element. One that `is_exact` needs no rounding."""
    symbols = [x for x in operands if isinstance(x, Symbol)]
    shape, dims = broadcast(symbols)
    value = function(*map(expression_of, operands))
    if value.op is Op.TOTAL and math.prod(shape) != 1:
        raise Unrecordable("it adds up the elements of different parameters")
    device = next((x.device for x in symbols if x.device.type != "cpu"), symbols[0].device)
    dtype = dtype or _promoted(operands)
    result = fresh(value, shape, dims, dtype, device)
    if is_exact:
        result.cell.expression = value
    # Like PyTorch's, the result lies in memory as the first operand does that has all of its axes.
    result.cell.order = next((x.cell.order for x in symbols if x.shape == shape and x.cell.order), result.cell.order)
    return result


def _numeric(operands: Sequence[Operand]) -> torch.dtype:
    if (dtype := _promoted(operands)) is torch.bool:
        raise TypeError("bools add up differently")
    return dtype


def _of_floats(function: Callable[..., Expression]) -> Callable[..., Symbol]:
    return lambda *operands: _map(function, *operands, dtype=_floating(_promoted(operands)))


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
    **dict.fromkeys(["maximum", "clamp_min"], Expression.maximum),
    **dict.fromkeys(["minimum", "clamp_max"], Expression.minimum),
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
    if _promoted(operands) is not torch.bool:
        raise TypeError("a graph has no integers")
    return _map(_TESTS[name], *operands)


for _name, _function in _OF_FLOATS.items():
    _elementwise(_name)(_of_floats(_function))
for _name, _function in _EXACT.items():
    _elementwise(_name)(partial(_map, _function, is_exact=True))
for _name, _function in _PLAIN.items():
    _elementwise(_name)(partial(_map, _function))
for _name, _function in _TESTS.items():
    _elementwise(_name)(partial(_map, _function, dtype=torch.bool))
for _name, _alias in {"and": "and", "or": "or", "xor": "xor", "not": "invert"}.items():
    _elementwise(_alias, f"bitwise_{_name}")(partial(_on_bools, f"logical_{_name}"))


def _scaled_sum(op: Op, input: Operand, other: Operand, last: Any = None, *, alpha: Operand = None) -> Symbol:
    if last is not None:  # the old form, `add(alpha, other)`
        alpha, other = other, last
    dtype = _numeric([input, other])
    if alpha is None:
        return _map(partial(apply, op), input, other, dtype=dtype)
    return _map(lambda x, y, factor: apply(op, x, factor * y), input, other, alpha, dtype=dtype)


_elementwise("add", "radd")(partial(_scaled_sum, Op.ADD))
_elementwise("sub", "subtract")(partial(_scaled_sum, Op.SUB))


@_elementwise("rsub")
def _rsub(input: Symbol, other: Operand) -> Symbol:
    return _scaled_sum(Op.SUB, other, input)


@_elementwise("div", "divide", "true_divide", "truediv")
def _div(input: Operand, other: Operand, *, rounding_mode: None = None) -> Symbol:
    if rounding_mode:
        raise TypeError("a graph cannot round")
    return _of_floats(Expression.__truediv__)(input, other)


def _add_combined(op: Op, input: Symbol, tensor1: Operand, tensor2: Symbol, value: Operand = None) -> Symbol:
    if not isinstance(tensor1, Symbol):  # the old form, `addcmul(value, tensor1, tensor2)`
        value, tensor1, tensor2 = tensor1, tensor2, value
    dtype = _promoted([input, tensor1, tensor2])
    if value is None:
        return _map(lambda x, y, z: x + apply(op, y, z), input, tensor1, tensor2, dtype=dtype)
    return _map(lambda x, y, z, factor: x + apply(op, factor * y, z), input, tensor1, tensor2, value, dtype=dtype)


_elementwise("addcmul")(partial(_add_combined, Op.MUL))
_elementwise("addcdiv")(partial(_add_combined, Op.DIV))


@_elementwise("lerp")
def _lerp(input: Symbol, end: Symbol, weight: Operand) -> Symbol:
    return _map(partial(apply, Op.LERP), input, end, weight, dtype=_promoted([input, end]))


_POWERS: dict[float, Callable[[Expression], Expression]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: Expression.sqrt,
    0.25: lambda x: x.sqrt().sqrt(),
    -0.5: lambda x: 1 / x.sqrt(),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@_elementwise("pow")
def _pow(input: Operand, exponent: Operand) -> Symbol:
    dtype = _numeric([input, exponent])
    if not isinstance(exponent, Symbol) and exponent in _POWERS:
        return _map(_POWERS[exponent], input, dtype=dtype)
    return _map(partial(apply, Op.POW), input, exponent, dtype=dtype)


_elementwise("rpow")(lambda input, other: _pow(other, input))


@_elementwise("clamp", "clip")
def _clamp(input: Symbol, min: Operand = None, max: Operand = None) -> Symbol:
    if min is None or max is None:
        return _map(Expression.minimum, input, max) if min is None else _map(Expression.maximum, input, min)
    return _map(lambda x, low, high: x.maximum(low).minimum(high), input, min, max)


_elementwise("clamp_min")(lambda input, min: _clamp(input, min))
_elementwise("clamp_max")(lambda input, max: _clamp(input, None, max))


@_elementwise("where")
def _where(condition: Symbol, input: Operand, other: Operand) -> Symbol:
    return _map(partial(apply, Op.WHERE), condition, input, other, dtype=_promoted([input, other]))


_elementwise("Tensor.where")(lambda input, condition, other: _where(condition, input, other))


@_elementwise("masked_fill")
def _masked_fill(input: Symbol, mask: Symbol, value: Operand) -> Symbol:
    return _map(lambda x, chosen, new: new.where(chosen, x), input, mask, value, dtype=input.dtype)


@_operation("setitem")
def _set_item(input: Symbol, index: Any, value: Operand) -> None:
    is_mask = isinstance(index, Symbol) and index.dtype is torch.bool and index.shape == input.shape
    if is_mask and not (isinstance(value, Symbol) and value.count > 1):
        input.write(_masked_fill(input, index, value))
    elif index is ... or index == slice(None):
        input.write(_fill(input, value))
    else:
        raise TypeError("a graph has no indices")


@_elementwise("nan_to_num")
def _nan_to_num(input: Symbol, nan: Operand = None, posinf: Operand = None, neginf: Operand = None) -> Symbol:
    def replaced(x: Expression, undefined: Expression, high: Expression, low: Expression) -> Expression:
        return x.where(x.differs(math.inf), high).where(x.differs(-math.inf), low).where(x.equals(x), undefined)

    largest = torch.finfo(input.dtype).max
    given = zip((nan, posinf, neginf), (0.0, largest, -largest), strict=True)
    return _map(replaced, input, *(usual if number is None else number for number, usual in given))


@_elementwise("softplus")
def _softplus(input: Symbol, beta: Operand = 1.0, threshold: Operand = 20.0) -> Symbol:
    def softplus(x: Expression, scale: Expression, limit: Expression) -> Expression:
        return x.where(x * scale > limit, _log1p(apply(Op.EXP, x * scale)) / scale)

    return _map(softplus, input, beta, threshold)


@_elementwise("fill")
def _fill(input: Symbol, value: Operand) -> Symbol:
    return _map(lambda _, new: new, input, value, dtype=input.dtype)


_elementwise("zero")(lambda input: _fill(input, 0.0))
_elementwise("copy")(lambda input, src, non_blocking=False: src)


@_elementwise("clone")
def _clone(input: Symbol, *, memory_format: Any = None) -> Symbol:
    return input.copy(is_contiguous=memory_format is torch.contiguous_format)


@_elementwise("to")
def _to(input: Symbol, *args: Any, copy: bool = False, non_blocking: bool = False, **kwargs: Any) -> Symbol:
    dtype, device = input.dtype, input.device
    for target in (*args, *kwargs.values()):
        if isinstance(target, Symbol):
            dtype, device = target.dtype, target.device
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, str | torch.device):
            device = _device(target)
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


_elementwise("type_as", "type")(
    lambda input, other: _to(input, other if isinstance(other, Symbol | torch.dtype) else 0)
)
for _name in ("float", "double", "half", "bfloat16", "bool", "long", "int"):
    _elementwise(_name)(partial(_to, dtype=getattr(torch, _name)))


def _device(device: Any) -> torch.device:
    found = torch.get_default_device() if device is None else torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if found.type == "cuda" and found.index is None else found


# Views.

_elementwise("detach", "data")(lambda input: input.view(input.shape, input.dims))
_operation("real", "conj", "pos", "resolve_conj")(lambda input: input)
_operation("contiguous")(lambda input: input if input.is_contiguous else input.copy(is_contiguous=True))
_operation("view_as", "reshape_as")(lambda input, other: input.reshaped(other.shape))
_operation("t", "T")(lambda input: input.permuted(range(len(input.shape))[::-1]))
_operation("permute")(lambda input, *dims: input.permuted(_sizes(dims)))
_operation("ravel")(lambda input: input.reshaped([-1]))


def _sizes(sizes: Sequence[Any]) -> list[int]:
    """Returns a shape that was given as one argument, or as several."""
    return [range(size, size + 1)[0] for size in (sizes[0] if sizes and isinstance(sizes[0], list | tuple) else sizes)]


@_operation("view", "reshape")
def _reshape(input: Symbol, *sizes: Any, shape: Sequence[int] = ()) -> Symbol:
    return input.reshaped(_sizes(sizes or shape))


@_operation("as_strided")
def _as_strided(input: Symbol, size: Sequence[int], stride: Sequence[int]) -> Symbol:
    """Takes only strides that fill the memory, in any order of dimensions."""
    order = sorted(range(len(size)), key=lambda dim: -stride[dim])
    in_memory = input.view([axis.size for axis in input.cell.order], [(axis,) for axis in input.cell.order])
    result = in_memory.reshaped([size[dim] for dim in order]).permuted([order.index(dim) for dim in range(len(size))])
    if any(length > 1 and found != wanted for length, found, wanted in zip(size, result.strides, stride, strict=True)):
        raise TypeError("these strides leave gaps")
    return result


@_operation("flatten")
def _flatten(input: Symbol, start_dim: int = 0, end_dim: int = -1) -> Symbol:
    shape = input.shape or (1,)
    return input.reshaped([*shape[:start_dim], -1, *shape[end_dim % len(shape) + 1 :]])


@_operation("transpose")
def _transpose(input: Symbol, dim0: int, dim1: int) -> Symbol:
    order = list(range(len(input.shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return input.permuted(order)


_operation("mT")(partial(_transpose, dim0=-2, dim1=-1))


@_operation("unsqueeze")
def _unsqueeze(input: Symbol, dim: int) -> Symbol:
    at = dim % (len(input.shape) + 1)
    return input.view([*input.shape[:at], 1, *input.shape[at:]], [*input.dims[:at], (), *input.dims[at:]])


@_operation("squeeze")
def _squeeze(input: Symbol, dim: Dims = None) -> Symbol:
    chosen = _chosen(input, dim)
    return input.permuted([at for at, size in enumerate(input.shape) if size != 1 or at not in chosen])


@_operation("expand_as")
def _expand_as(input: Symbol, other: Symbol) -> Symbol:
    return input.view(*broadcast([input, other]))


@_operation("getitem")
def _get_item(input: Symbol, index: Any) -> Symbol:
    indices = index if isinstance(index, tuple) else (index,)
    if any(x is not None and x is not ... and x != slice(None) for x in indices):
        raise TypeError("a graph has no indices")
    for at, item in enumerate(indices):
        if item is None:
            input = _unsqueeze(input, at - len(indices) if ... in indices[:at] else at)
    return input.view(input.shape, input.dims)


@_operation("stack")
def _stack(tensors: Sequence[Symbol], dim: int = 0) -> Stack:
    if dim:
        raise TypeError("a stack's members lie along its first dimension")
    dtype = reduce(torch.promote_types, [symbol.dtype for symbol in tensors])
    return Stack([symbol.copy(dtype, is_contiguous=True) for symbol in tensors])


@_operation("unbind")
def _unbind(input: Stack, dim: int = 0) -> tuple[Symbol, ...]:
    if dim or input.is_padded:
        raise TypeError("these are not a stack's members")
    return tuple(member.view(member.shape, member.dims) for member in input.members)


# New tensors. What `empty` gives must not be read, so it may as well be zero.


def _full(size: Any, fill_value: Operand, *, dtype: Any = None, device: Any = None, **flags: Any) -> Symbol:
    if flags.get("requires_grad") or flags.get("layout") not in (None, torch.strided):
        raise TypeError("a graph has plain tensors only")
    shape = _sizes([size])
    return fresh(expression_of(fill_value), shape, [()] * len(shape), dtype or _promoted([fill_value]), _device(device))


def _full_like(input: Symbol, fill_value: Operand, *, dtype: Any = None, device: Any = None, **flags: Any) -> Symbol:
    result = _full(input.shape, fill_value, dtype=dtype or input.dtype, device=device or input.device, **flags)
    is_contiguous = flags.get("memory_format") is torch.contiguous_format
    result.dims, result.cell.order = input.dims, varying_axes(input.dims) if is_contiguous else input.cell.order
    return result


def _new(make: Callable[..., Symbol], input: Symbol, *args: Any, dtype: Any = None, device: Any = None) -> Symbol:
    return make(*args, dtype=dtype or input.dtype, device=device or input.device)


def _filled_with(number: float, *sizes: Any, size: Sequence[int] = (), **options: Any) -> Symbol:
    return _full(_sizes(sizes or size), number, **options)


def _tensor(data: Any, **options: Any) -> Symbol | Stack:
    if not isinstance(data, list | tuple):
        return _full([], data, **options)
    options["dtype"] = options.get("dtype") or _promoted(data)
    return Stack([_full([], number, **options) for number in data])


FACTORIES: dict[str, Callable[..., Any]] = {"full": _full, "tensor": _tensor, "as_tensor": _tensor}
"""Those that take no tensor."""

for _name, _number in {"zeros": 0.0, "empty": 0.0, "ones": 1.0}.items():
    FACTORIES[_name] = partial(_filled_with, _number)
    _operation(f"{_name}_like")(partial(_full_like, fill_value=_number))
for _name, _factory in FACTORIES.items():
    _operation(_name)(_factory)
    _operation(f"new_{_name}")(partial(_new, _factory))
_operation("full_like")(_full_like)


# Reductions.


def _chosen(input: Symbol, dim: Dims) -> set[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(len(input.shape))
    return {at % len(input.shape) for at in dims if input.shape}


def _reduced(
    function: Callable[[Callable[[Op, Expression], Expression], Expression, Expression], Expression],
    input: Symbol | Stack,
    dim: Dims,
    keepdim: bool,
    dtype: torch.dtype,
) -> Symbol:
    """Returns `function(reduce, values, count)`, for some dimensions."""
    if isinstance(input, Stack):
        raise TypeError("of a stack, there is only the sum and the norm")
    chosen, dims = _chosen(input, dim), input.known_dims
    if any(input.shape[at] > 1 and not dims[at] for at in chosen):
        raise Unrecordable("it reduces a tensor that was made by its shape")
    kept, gone = (
        reduce(or_, [axis.bit for at, axes in enumerate(dims) if (at in chosen) == goes for axis in axes], 0)
        for goes in (False, True)
    )
    count = Expression(Op.SIZE, (), gone, input.expression.owner)
    value = function(lambda op, values: apply(op, values, label=(kept, gone)), input.expression, count)
    stay = [at for at in range(len(dims)) if keepdim or at not in chosen]
    shape, axes = (
        [1 if at in chosen else input.shape[at] for at in stay],
        [dims[at] * (at not in chosen) for at in stay],
    )
    return fresh(value, shape, axes, dtype, input.device)


def _over_stack(stack: Stack, term: Callable[[Expression], Expression], dim: Dims, keepdim: bool) -> Symbol:
    """Returns the sum of a term of each member, not yet rounded."""
    if keepdim or (dim is not None and len(stack.shape) > 1) or math.prod(stack.shape[1:]) != 1:
        raise TypeError("a stack is reduced as a whole")
    total = reduce(add, [term(member.expression) for member in stack.members])
    return Symbol(Cell(total, ()), (), (), _floating(stack.dtype), stack.device)


@_operation("sum")
def _sum(input: Symbol | Stack, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Symbol:
    if isinstance(input, Stack):
        return _to(_over_stack(input, lambda x: x, dim, keepdim), dtype)
    dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
    return _reduced(lambda reduce, x, _: reduce(Op.SUM, x), input, dim, keepdim, dtype)


@_operation("mean")
def _mean(input: Symbol, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Symbol:
    return _reduced(lambda reduce, x, count: reduce(Op.SUM, x) / count, input, dim, keepdim, dtype or input.dtype)


@_operation("amax")
def _amax(input: Symbol, dim: Dims = None, keepdim: bool = False) -> Symbol:
    return _reduced(lambda reduce, x, _: reduce(Op.AMAX, x), input, dim, keepdim, input.dtype)


@_operation("amin")
def _amin(input: Symbol, dim: Dims = None, keepdim: bool = False) -> Symbol:
    return _reduced(lambda reduce, x, _: -reduce(Op.AMAX, -x), input, dim, keepdim, input.dtype)


def _extremum(whole: Callable[[Symbol], Symbol], name: str, input: Symbol, other: Symbol | None = None) -> Any:
    if not isinstance(other, Symbol | None):
        raise TypeError("a graph has no indices")
    return whole(input) if other is None else OPERATIONS[name](input, other)


_operation("max")(partial(_extremum, _amax, "maximum"))
_operation("min")(partial(_extremum, _amin, "minimum"))
_operation("any")(lambda input, dim=None, keepdim=False: _amax(input.copy(torch.bool), dim, keepdim))
_operation("all")(lambda input, dim=None, keepdim=False: _amin(input.copy(torch.bool), dim, keepdim))


@_operation("linalg_vector_norm")
def _vector_norm(input: Any, ord: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Symbol:
    order = 2 if ord in (None, "fro") else ord
    if isinstance(input, Stack) and order == 2:
        return _map(Expression.sqrt, _over_stack(input, lambda x: x * x, dim, keepdim), dtype=dtype)
    if not isinstance(order, int | float) or order <= 0:
        raise TypeError("the order must be positive")

    def norm(reduce: Callable[[Op, Expression], Expression], x: Expression, _: Expression) -> Expression:
        if order == 2:
            return reduce(Op.SUM_SQUARES, x).sqrt()
        if order in (1, math.inf):
            return reduce(Op.SUM if order == 1 else Op.AMAX, abs(x))
        return apply(Op.POW, reduce(Op.SUM, apply(Op.POW, abs(x), order)), 1 / order)

    return _reduced(norm, input, dim, keepdim, dtype or input.dtype)


@_operation("norm")
def _norm(input: Any, p: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None, ord: Any = None) -> Any:
    return _vector_norm(input, p if ord is None else ord, dim, keepdim, dtype)


@_operation("linalg_norm")
def _linalg_norm(input: Any, ord: Any = None, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if ord not in (None, "fro") and not isinstance(dim, int) and len(dim or input.shape) != 1:
        raise TypeError("these are norms of matrices")
    return _vector_norm(input, ord, dim, keepdim, dtype)


@_operation("dot", "vdot", "inner")
def _dot(input: Symbol, other: Symbol) -> Symbol:
    if len(input.shape) != 1 or len(other.shape) != 1:
        raise TypeError("these are not vectors")
    return _sum(_map(Expression.__mul__, input, other, is_exact=True))


@_operation("normalize")
def _normalize(input: Symbol, p: float = 2, dim: int = 1, eps: Operand = 1e-12) -> Symbol:
    return _div(input, _clamp(_vector_norm(input, p, dim, True), eps))


@_operation("cosine_similarity")
def _cosine_similarity(x1: Symbol, x2: Symbol, dim: int = 1, eps: Operand = 1e-8) -> Symbol:
    return _sum(_map(Expression.__mul__, _normalize(x1, 2, dim, eps), _normalize(x2, 2, dim, eps)), dim)


def _spread(
    finish: Callable[[Expression], Expression],
    input: Symbol,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Symbol:
    if isinstance(dim, bool):
        dim, unbiased = None, dim

    def variance(reduce: Callable[[Op, Expression], Expression], x: Expression, count: Expression) -> Expression:
        lost = float(unbiased if correction is None else correction)
        return finish(reduce(Op.SUM_SQUARES, x - reduce(Op.SUM, x) / count) / (count - lost).maximum(0))

    return _reduced(variance, input, dim, keepdim, input.dtype)


_operation("var")(partial(_spread, lambda variance: variance))
_operation("std")(partial(_spread, Expression.sqrt))
