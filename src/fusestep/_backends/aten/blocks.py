"""Values for each block of elements, as vectors. Blocks follow the order of a dense tensor's memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import bucket_limit, element_indices, outline
from fusestep._compiler.ir import Domain, Graph


def block_count(elements: int, block_size: int) -> int:
    """Returns the number of blocks, of which the last may be short."""
    return -(-elements // block_size)


def for_each_element(values: Tensor, like: Tensor, block_size: int) -> Tensor:
    """Returns each element's value from its block's, for a tensor in the layout of `like`."""
    return values[:, None].expand(-1, block_size).contiguous().as_strided(like.shape, outline(like).stride())


def block_maxima(integers: Tensor, like: Tensor, block_size: int) -> Tensor:
    """Returns the largest of each block, for a tensor in the layout of `like`."""
    padded = integers.new_empty(block_count(like.numel(), block_size), block_size)
    padded[-1:] = torch.iinfo(padded.dtype).min
    padded.as_strided(like.shape, outline(like).stride()).copy_(integers)
    return padded.amax(1)


def pieces(graph: Graph, tensors: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], Tensor | None]]:
    """Cuts an entry between blocks, which bounds the size of temporaries. Yields tensors and their elements' indices.

    Each piece but the last has a copy of the scalar state, so that all start from the same.
    """
    first, per_element = tensors[0], [tensors[position] for position in graph.operands_in(Domain.ELEMENT)]
    size, limit, strides = first.numel(), bucket_limit(first), outline(first).stride()
    if size <= limit or any(tensor.stride() != strides for tensor in per_element):
        yield list(tensors), None
        return
    for begin in range(0, size, limit):
        end = min(begin + limit, size)
        piece = []
        for operand, tensor in zip(graph.operands, tensors, strict=True):
            if operand.domain is Domain.ELEMENT:
                piece.append(tensor.as_strided((size,), (1,))[begin:end])
            elif operand.domain is Domain.BLOCK:
                piece.append(tensor[begin // graph.block_size : block_count(end, graph.block_size)])
            else:
                piece.append(tensor if end == size else tensor.clone())
        yield piece, element_indices(outline(first).as_strided((size,), (1,))[begin:end], first.device)
