"""Sums, extremes and norms, over some dimensions of a tensor or over a whole stack."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add, or_
from typing import Any

import torch

from fusestep._compiler.frontend.recording.expressions import Expression, Unrecordable, apply
from fusestep._compiler.frontend.recording.operations.arithmetic import clamp, convert, divide, map_elements
from fusestep._compiler.frontend.recording.operations.table import (
    OPERATIONS,
    Dims,
    Operand,
    chosen_dims,
    floating,
    operation,
)
from fusestep._compiler.frontend.recording.symbols import Cell, Stack, Symbol, fresh
from fusestep._compiler.ir import Op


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
    chosen, dims = chosen_dims(input, dim), input.known_dims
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
    return Symbol(Cell(total, ()), (), (), floating(stack.dtype), stack.device)


@operation("sum")
def _sum(input: Symbol | Stack, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Symbol:
    if isinstance(input, Stack):
        return convert(_over_stack(input, lambda x: x, dim, keepdim), dtype)
    dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
    return _reduced(lambda reduce, x, _: reduce(Op.SUM, x), input, dim, keepdim, dtype)


@operation("mean")
def _mean(input: Symbol, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Symbol:
    return _reduced(lambda reduce, x, count: reduce(Op.SUM, x) / count, input, dim, keepdim, dtype or input.dtype)


@operation("amax")
def _amax(input: Symbol, dim: Dims = None, keepdim: bool = False) -> Symbol:
    return _reduced(lambda reduce, x, _: reduce(Op.AMAX, x), input, dim, keepdim, input.dtype)


@operation("amin")
def _amin(input: Symbol, dim: Dims = None, keepdim: bool = False) -> Symbol:
    return _reduced(lambda reduce, x, _: -reduce(Op.AMAX, -x), input, dim, keepdim, input.dtype)


def _extremum(whole: Callable[[Symbol], Symbol], name: str, input: Symbol, other: Symbol | None = None) -> Any:
    if not isinstance(other, Symbol | None):
        raise TypeError("a graph has no indices")
    return whole(input) if other is None else OPERATIONS[name](input, other)


operation("max")(partial(_extremum, _amax, "maximum"))
operation("min")(partial(_extremum, _amin, "minimum"))
operation("any")(lambda input, dim=None, keepdim=False: _amax(input.copy(torch.bool), dim, keepdim))
operation("all")(lambda input, dim=None, keepdim=False: _amin(input.copy(torch.bool), dim, keepdim))


@operation("linalg_vector_norm")
def _vector_norm(input: Any, ord: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Symbol:
    order = 2 if ord in (None, "fro") else ord
    if isinstance(input, Stack) and order == 2:
        return map_elements(Expression.sqrt, _over_stack(input, lambda x: x * x, dim, keepdim), dtype=dtype)
    if not isinstance(order, int | float) or order <= 0:
        raise TypeError("the order must be positive")

    def norm(reduce: Callable[[Op, Expression], Expression], x: Expression, _: Expression) -> Expression:
        if order == 2:
            return reduce(Op.SUM_SQUARES, x).sqrt()
        if order in (1, math.inf):
            return reduce(Op.SUM if order == 1 else Op.AMAX, abs(x))
        return apply(Op.POW, reduce(Op.SUM, apply(Op.POW, abs(x), order)), 1 / order)

    return _reduced(norm, input, dim, keepdim, dtype or input.dtype)


@operation("norm")
def _norm(input: Any, p: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None, ord: Any = None) -> Any:
    return _vector_norm(input, p if ord is None else ord, dim, keepdim, dtype)


@operation("linalg_norm")
def _linalg_norm(input: Any, ord: Any = None, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if ord not in (None, "fro") and not isinstance(dim, int) and len(dim or input.shape) != 1:
        raise TypeError("these are norms of matrices")
    return _vector_norm(input, ord, dim, keepdim, dtype)


@operation("dot", "vdot", "inner")
def _dot(input: Symbol, other: Symbol) -> Symbol:
    if len(input.shape) != 1 or len(other.shape) != 1:
        raise TypeError("these are not vectors")
    return _sum(map_elements(Expression.__mul__, input, other, is_exact=True))


@operation("normalize")
def _normalize(input: Symbol, p: float = 2, dim: int = 1, eps: Operand = 1e-12) -> Symbol:
    return divide(input, clamp(_vector_norm(input, p, dim, True), eps))


@operation("cosine_similarity")
def _cosine_similarity(x1: Symbol, x2: Symbol, dim: int = 1, eps: Operand = 1e-8) -> Symbol:
    return _sum(map_elements(Expression.__mul__, _normalize(x1, 2, dim, eps), _normalize(x2, 2, dim, eps)), dim)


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


operation("var")(partial(_spread, lambda variance: variance))
operation("std")(partial(_spread, Expression.sqrt))
