"""Matrix products in a recording. A parameter is the matrix whose rows are its first dimension.

A product such as `x @ x.T` has the same axes twice, so those of its second dimension are marked. An expression has no
orientation, so a product notes which of its operands are transposed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusestep._compiler.frontend.recording.expressions import Extra, Unrecordable, apply
from fusestep._compiler.frontend.recording.operations.table import Operand, expression_of
from fusestep._compiler.frontend.recording.symbols import Axis, Symbol, fresh, varying_axes

_MARK = 1 << 32

Side = tuple[Axis, ...]


class Product(NamedTuple):
    """The label of a product, whose arguments are `left, right`, and then maybe `added, beta, alpha`."""

    transposed: tuple[bool, ...]  # whether the result is, and each matrix among the arguments
    dtype: torch.dtype
    is_square: bool  # whether it has the same axes twice
    sides: frozenset[int]  # the bits of each dimension's axes


def _sides_of(matrix: Symbol) -> tuple[Side, Side]:
    if len(matrix.shape) != 2:
        raise TypeError("only matrices can be multiplied")
    rows, columns = (varying_axes([dim]) for dim in matrix.known_dims)
    if not (rows and columns):
        raise Unrecordable("it multiplies by a matrix that does not have its parameter's rows and columns")
    return rows, columns


def _unmarked(side: Side) -> Side:
    return tuple(axis._replace(bit=axis.bit & _MARK - 1) for axis in side)


def _is_transposed(rows: Side, columns: Side) -> bool:
    """Returns whether marked axes come first, or the parameter's columns before its rows."""
    first, second = (max(axis.bit for axis in side) for side in (rows, columns))
    return first > second if max(first, second) >= _MARK else first < second


def _product(left: Symbol, right: Symbol, added: Symbol | None = None, beta: Operand = 1, alpha: Operand = 1) -> Symbol:
    operands = [_sides_of(left), _sides_of(right)]
    (rows, inner), (other_inner, columns) = ([*map(_unmarked, sides)] for sides in operands)
    if inner != other_inner:
        raise Unrecordable("it multiplies matrices whose dimensions are different axes of their parameter")
    is_square = rows == columns
    columns = tuple(axis._replace(bit=axis.bit | _MARK) for axis in columns) if is_square else columns
    args: list[Operand] = [left, right]
    if added is not None and beta != 0:  # with 0, PyTorch does not read it
        operands.append(_sides_of(added))
        if [*map(_unmarked, operands[-1])] != [rows, _unmarked(columns)]:
            raise Unrecordable("it pairs elements that have different indices in their parameter")
        args += [added, beta, alpha]
    bits = frozenset(sum(axis.bit for axis in side) for side in (rows, inner, _unmarked(columns)))
    label = Product(
        tuple(_is_transposed(*sides) for sides in [(rows, columns), *operands]), left.dtype, is_square, bits
    )
    value = apply(Extra.PRODUCT, *map(expression_of, args), label=label)
    if len(args) == 2 and alpha != 1:
        value = value * expression_of(alpha)
    return fresh(value, (left.shape[0], right.shape[1]), (rows, columns), left.dtype, left.device)


def _add_product(input: Symbol, left: Symbol, right: Symbol, *, beta: Operand = 1, alpha: Operand = 1) -> Symbol:
    return _product(left, right, input, beta, alpha)


def _multiplied(left: Symbol, right: Symbol) -> Symbol:
    return _product(left, right)


PRODUCTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["matmul", "mm", "bmm"], _multiplied),
    **dict.fromkeys(["addmm", "baddbmm"], _add_product),
}
