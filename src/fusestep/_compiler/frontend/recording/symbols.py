"""What a recording knows of a tensor: its expression, and which of its parameter's axes each dimension has.

An expression goes by the parameter's indices. So a view that only rearranges dimensions shares its base's, and a write
through either is seen by both.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from fusestep._compiler.frontend.recording.expressions import Expression, Extra, Unrecordable, apply
from fusestep._compiler.ir import Op

_SIXTEEN_BITS = torch.bfloat16, torch.float16


class Axis(NamedTuple):
    """One of a parameter's dimensions."""

    bit: int  # as in a `Domain`
    size: int


class Unknown:
    """A dimension of state that has fewer than its parameter. Its first use shows which axes it has."""

    axes: tuple[Axis, ...] | None = None


Dim = tuple[Axis, ...] | Unknown  # no axes: it has size 1, or the value does not vary along it


class Cell:
    """A tensor's memory, which its views share."""

    __slots__ = "expression", "has_views", "is_weight", "order"

    def __init__(self, expression: Expression, order: tuple[Axis, ...]) -> None:
        self.expression = expression
        self.order = order  # of its axes in memory, outermost first, without those of size 1
        self.has_views = self.is_weight = False


class Symbol:
    """Stands for a tensor."""

    __slots__ = "cell", "device", "dims", "dtype", "shape", "tensor"

    def __init__(
        self, cell: Cell, shape: tuple[int, ...], dims: tuple[Dim, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.cell, self.shape, self.dims, self.dtype, self.device = cell, shape, dims, dtype, device
        self.tensor: Any = None  # the object that the recorded code holds

    @property
    def expression(self) -> Expression:
        return self.cell.expression

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def known_dims(self) -> tuple[tuple[Axis, ...], ...]:
        """Its dimensions' axes. Raises if some have yet to show."""
        dims = tuple(map(resolved, self.dims))
        if any(isinstance(dim, Unknown) for dim in dims):
            raise Unrecordable("it reshapes or reduces state whose dimensions could be any of its parameter's")
        return dims  # type: ignore[return-value]

    @property
    def is_contiguous(self) -> bool:
        return not self.cell.order or varying_axes(self.dims) == self.cell.order

    @property
    def strides(self) -> tuple[int, ...]:
        """Its strides, if it is dense. A dimension of size 1 gets that of a contiguous tensor."""
        order = self.cell.order
        return tuple(
            math.prod(axis.size for axis in order[order.index(axes[-1]) + 1 :])
            if axes
            else math.prod(self.shape[at + 1 :])
            for at, dim in enumerate(self.known_dims)
            for axes in [varying_axes([dim])]
        )

    def view(self, shape: Iterable[int], dims: Iterable[Dim]) -> Symbol:
        """Returns another tensor over the same memory."""
        self.cell.has_views = True
        return Symbol(self.cell, tuple(shape), tuple(dims), self.dtype, self.device)

    def copy(self, dtype: torch.dtype | None = None, is_contiguous: bool = False) -> Symbol:
        """Returns a tensor with the same values in new memory."""
        dtype = dtype or self.dtype
        if not dtype.is_floating_point and dtype is not self.dtype and torch.bool not in (dtype, self.dtype):
            raise Unrecordable(f"it converts to {dtype}")
        value = self.expression.differs(0) if dtype is torch.bool else self.expression
        cell = Cell(
            value if dtype is self.dtype else rounded(value, dtype),
            varying_axes(self.dims) if is_contiguous else self.cell.order,
        )
        return Symbol(cell, self.shape, self.dims, dtype, self.device)

    def write(self, value: Symbol) -> Symbol:
        """Stores a value, as `copy_` does. Returns itself."""
        shape, dims = broadcast([self, value])
        if shape != self.shape:
            raise Unrecordable(f"it stores a tensor of shape {value.shape} in one of shape {self.shape}")
        if varying_axes(dims) != varying_axes(self.dims):  # as for a tensor from `torch.zeros`
            if self.cell.has_views:
                raise Unrecordable("it writes to a tensor that is expanded, or was made by its shape and has views")
            self.dims, self.cell.order = dims, varying_axes(dims)
        expression = value.expression if value.dtype is self.dtype else value.copy(self.dtype).expression
        if self.cell.is_weight and expression.op is Extra.ROUND:
            expression = Expression(Extra.ROUND_WEIGHT, expression.args, expression.label, expression.owner)
        self.cell.expression = expression
        return self

    def reshaped(self, shape: Sequence[int]) -> Symbol:
        """Returns a view if the memory allows one, and else a copy. Dimensions can be merged, but no axis split."""
        if -1 in shape:
            shape = [self.count // -math.prod(shape) if size == -1 else size for size in shape]
        if tuple(shape) == self.shape:
            return self.view(shape, self.dims)
        axes = [axis for dim in self.known_dims for axis in dim]
        if not any(axis.size > 1 for axis in axes):
            return self.view(shape, [()] * len(shape))
        if [axis.size for axis in axes] == list(shape):
            return self.view(shape, [(axis,) for axis in axes])
        dims, left = [], [axis for axis in axes if axis.size > 1]
        for size in shape:
            taken: tuple[Axis, ...] = ()
            while left and math.prod(axis.size for axis in taken) < size:
                taken += (left.pop(0),)
            if math.prod(axis.size for axis in taken) != size:
                raise Unrecordable(f"it splits a dimension, from shape {self.shape} to {tuple(shape)}")
            dims.append(taken)
        order = self.cell.order
        starts = [order.index(dim[0]) if dim and dim[0] in order else 0 for dim in dims]
        is_view = all(len(dim) < 2 or order[at : at + len(dim)] == dim for at, dim in zip(starts, dims, strict=True))
        return (self if is_view else self.copy(is_contiguous=True)).view(shape, dims)

    def permuted(self, order: Sequence[int]) -> Symbol:
        return self.view([self.shape[dim] for dim in order], [self.dims[dim] for dim in order])


class Stack:
    """Stands for a tensor whose first dimension goes over parameters, as from `torch.stack`.

    Members that are smaller than others are padded with zeros. One that is made of `zeros` has yet to get its members.
    """

    __slots__ = "members", "tensor", "zeros"

    def __init__(self, members: list[Symbol], zeros: Symbol | None = None) -> None:
        self.members, self.zeros = members, zeros
        self.tensor: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.zeros:
            return self.zeros.shape
        return len(self.members), *map(max, zip(*[member.shape for member in self.members], strict=True))

    @property
    def is_padded(self) -> bool:
        shape = self.shape[1:]
        return any(member.shape != shape for member in self.members)

    @property
    def dtype(self) -> torch.dtype:
        return self.members[0].dtype

    @property
    def device(self) -> torch.device:
        return self.members[0].device


def resolved(dim: Dim) -> Dim:
    return dim.axes if isinstance(dim, Unknown) and dim.axes is not None else dim


def varying_axes(dims: Iterable[Dim]) -> tuple[Axis, ...]:
    """Returns the known axes whose size is not 1, in order."""
    return tuple([axis for dim in map(resolved, dims) if isinstance(dim, tuple) for axis in dim if axis.size > 1])


def rounded(expression: Expression, dtype: torch.dtype) -> Expression:
    """Returns a value as a tensor of this dtype holds it. A sum over all tensors keeps its digits."""
    if dtype not in _SIXTEEN_BITS or expression.op is Op.TOTAL:
        return expression
    return apply(Extra.ROUND, expression, label=dtype)


def fresh(
    expression: Expression, shape: Sequence[int], dims: Sequence[Dim], dtype: torch.dtype, device: torch.device
) -> Symbol:
    """Returns a new contiguous tensor that holds a value, rounded to its dtype."""
    return Symbol(Cell(rounded(expression, dtype), varying_axes(dims)), tuple(shape), tuple(dims), dtype, device)


def broadcast(symbols: Sequence[Symbol]) -> tuple[tuple[int, ...], tuple[Dim, ...]]:
    """Returns the shape and the dimensions of an element-wise result."""
    shape, dims = symbols[0].shape, symbols[0].dims
    for symbol in symbols[1:]:
        if not symbol.shape or (symbol.dims == dims and symbol.shape == shape):
            continue
        ndim = max(len(shape), len(symbol.shape))
        sides = [
            [(1, ())] * (ndim - len(sizes)) + list(zip(sizes, axes, strict=True))
            for sizes, axes in ((shape, dims), (symbol.shape, symbol.dims))
        ]
        shape, dims = zip(*map(_joined, *sides), strict=True)
        if len(set(axes := varying_axes(dims))) < len(axes):
            raise Unrecordable("it pairs elements that have different indices in their parameter")
    return shape, dims


def _joined(left: tuple[int, Dim], right: tuple[int, Dim]) -> tuple[int, Dim]:
    (size, dim), (other_size, other) = sorted([left, right], key=lambda side: -side[0])
    dim, other = resolved(dim), resolved(other)
    if other_size != size and other_size != 1:
        raise Unrecordable(f"it pairs dimensions of sizes {size} and {other_size}")
    if other_size != size or dim == other or other == ():
        return size, dim
    if dim == ():
        return size, other
    if isinstance(dim, Unknown) and isinstance(other, tuple):
        dim.axes = other
    elif isinstance(other, Unknown) and isinstance(dim, tuple):
        other.axes = dim
    elif isinstance(dim, Unknown) or varying_axes([dim]) != varying_axes([other]):
        raise Unrecordable("it pairs elements that have different indices in their parameter")
    return size, resolved(dim)


def axes_of(shape: Sequence[int]) -> list[Axis]:
    """Returns the axes of a parameter with this shape."""
    return [Axis(1 << len(shape) - 1 - dim, size) for dim, size in enumerate(shape)]


def loaded(name: str, owner: int, tensor: torch.Tensor, param: torch.Tensor, dtype: torch.dtype) -> Symbol:
    """Returns the symbol of a parameter, of its gradient, or of some of its state."""
    shape, axes = tuple(tensor.shape), axes_of(param.shape)
    dims: list[Dim]
    if shape == param.shape:
        dims = [(axis,) for axis in axes]
    elif tensor.numel() == 1:
        dims = [()] * len(shape)
    elif len(shape) < len(axes):
        dims = [Unknown() if size > 1 else () for size in shape]
    elif len(shape) == len(axes) and all(size in (1, axis.size) for size, axis in zip(shape, axes, strict=True)):
        dims = [(axis,) if size == axis.size else () for size, axis in zip(shape, axes, strict=True)]
    else:
        raise Unrecordable(f"its {name} has shape {shape}, beside a parameter of shape {tuple(param.shape)}")
    by_stride = sorted(zip(tensor.stride(), dims, strict=True), key=lambda pair: -pair[0])
    cell = Cell(Expression(Op.LOAD, (), name, owner), varying_axes(dim for _, dim in by_stride))
    return Symbol(cell, shape, tuple(dims), dtype, tensor.device)
