"""Operations that rearrange dimensions, or stack tensors."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch

from fusestep._compiler.frontend.recording.operations.table import (
    Dims,
    chosen_dims,
    elementwise,
    operation,
    sizes_of,
)
from fusestep._compiler.frontend.recording.symbols import Stack, Symbol, broadcast

elementwise("detach", "data")(lambda input: input.view(input.shape, input.dims))
operation("real", "conj", "pos", "resolve_conj")(lambda input: input)
operation("contiguous")(lambda input: input if input.is_contiguous else input.copy(is_contiguous=True))
operation("view_as", "reshape_as")(lambda input, other: input.reshaped(other.shape))
operation("t", "T")(lambda input: input.permuted(range(len(input.shape))[::-1]))
operation("permute")(lambda input, *dims: input.permuted(sizes_of(dims)))
operation("ravel")(lambda input: input.reshaped([-1]))


@operation("view", "reshape")
def _reshape(input: Symbol, *sizes: Any, shape: Sequence[int] = ()) -> Symbol:
    return input.reshaped(sizes_of(sizes or shape))


@operation("as_strided")
def _as_strided(input: Symbol, size: Sequence[int], stride: Sequence[int]) -> Symbol:
    """Takes only strides that fill the memory, in any order of dimensions."""
    order = sorted(range(len(size)), key=lambda dim: -stride[dim])
    in_memory = input.view([axis.size for axis in input.cell.order], [(axis,) for axis in input.cell.order])
    result = in_memory.reshaped([size[dim] for dim in order]).permuted([order.index(dim) for dim in range(len(size))])
    if any(length > 1 and found != wanted for length, found, wanted in zip(size, result.strides, stride, strict=True)):
        raise TypeError("these strides leave gaps")
    return result


@operation("flatten")
def _flatten(input: Symbol, start_dim: int = 0, end_dim: int = -1) -> Symbol:
    shape = input.shape or (1,)
    return input.reshaped([*shape[:start_dim], -1, *shape[end_dim % len(shape) + 1 :]])


@operation("transpose")
def _transpose(input: Symbol, dim0: int, dim1: int) -> Symbol:
    order = list(range(len(input.shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return input.permuted(order)


operation("mT")(partial(_transpose, dim0=-2, dim1=-1))


@operation("unsqueeze")
def _unsqueeze(input: Symbol, dim: int) -> Symbol:
    at = dim % (len(input.shape) + 1)
    return input.view([*input.shape[:at], 1, *input.shape[at:]], [*input.dims[:at], (), *input.dims[at:]])


@operation("squeeze")
def _squeeze(input: Symbol, dim: Dims = None) -> Symbol:
    chosen = chosen_dims(input, dim)
    return input.permuted([at for at, size in enumerate(input.shape) if size != 1 or at not in chosen])


@operation("expand_as")
def _expand_as(input: Symbol, other: Symbol) -> Symbol:
    return input.view(*broadcast([input, other]))


@operation("getitem")
def _get_item(input: Symbol, index: Any) -> Symbol:
    indices = index if isinstance(index, tuple) else (index,)
    if any(x is not None and x is not ... and x != slice(None) for x in indices):
        raise TypeError("a graph has no indices")
    for at, item in enumerate(indices):
        if item is None:
            input = _unsqueeze(input, at - len(indices) if ... in indices[:at] else at)
    return input.view(input.shape, input.dims)


@operation("stack")
def _stack(tensors: Sequence[Symbol], dim: int = 0) -> Stack:
    if dim:
        raise TypeError("a stack's members lie along its first dimension")
    dtype = reduce(torch.promote_types, [symbol.dtype for symbol in tensors])
    return Stack([symbol.copy(dtype, is_contiguous=True) for symbol in tensors])


@operation("unbind")
def _unbind(input: Stack, dim: int = 0) -> tuple[Symbol, ...]:
    if dim or input.is_padded:
        raise TypeError("these are not a stack's members")
    return tuple(member.view(member.shape, member.dims) for member in input.members)
