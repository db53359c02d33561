"""Brings each sharded matrix whole to one rank, which calls the function and sends the shards of the result back."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._compiler.ir import Graph
from fusestep._compiler.passes.matrix_calls import Buffers
from fusestep._runtime.distributed.collectives import Peers, sharded_dims
from fusestep._runtime.distributed.shards import Layout, is_distributed, layouts_of, wrap_as_dtensor

Replace = Callable[[Sequence[Tensor]], None]  # overwrites stacks of whole tensors with a function's results


class Stack(NamedTuple):
    """Sharded tensors of one shape."""

    shape: torch.Size
    local_shape: torch.Size
    length: int


def cuts_matrices(layout: Any, graph: Graph, ndim: int) -> bool:
    """Returns whether a rank holds only parts of the matrices that a graph's calls take, and not whole ones."""
    first = min((0 if call.view.flatten else ndim - 2 for call, _ in graph.matrix_calls), default=ndim)
    return any(layout[1][mesh_dim].dim % ndim >= first for mesh_dim in sharded_dims(layout))


def shardings_of(params: list[Tensor]) -> list[Layout]:
    """Returns the layout of each parameter of which this rank holds only a part, and None for the others."""
    layouts = layouts_of(params) if is_distributed() else [None] * len(params)
    return [layout if layout and sharded_dims(layout) else None for layout in layouts]


def _has_owners(layout: Any) -> bool:
    """Returns whether tensors are cut along one dimension into consecutive chunks, as `fully_shard` does."""
    dims = sharded_dims(layout)
    return len(dims) == 1 and type(layout[1][dims[0]]) is torch.distributed.tensor.Shard


def owner_count(layout: Any) -> int:
    """Returns among how many ranks such matrices are dealt out."""
    return layout[0].size(sharded_dims(layout)[0]) if _has_owners(layout) else 1


def assign_owners(stacks: list[Stack], ranks: int) -> list[list[int]]:
    """Returns how many of each stack's matrices each rank owns. The costliest go first, each to the least busy rank."""
    costs = [stack.shape.numel() * min(stack.shape[0], stack.shape[1:].numel()) for stack in stacks]
    shares, loads = [[0] * len(stacks) for _ in range(ranks)], [0] * ranks
    for at in sorted(range(len(stacks)), key=costs.__getitem__, reverse=True):
        for _ in range(stacks[at].length):
            rank = loads.index(min(loads))
            shares[rank][at] += 1
            loads[rank] += costs[at]
    return shares


class Exchange:
    """The shards of some stacks. In a buffer they lie in the order of their owners, so that it is sent as it is."""

    def __init__(self, stacks: list[Stack], layout: Any) -> None:
        self.stacks, self.layout = stacks, layout
        self.shares = assign_owners(stacks, owner_count(layout))
        self.shapes = [
            [(count, *stack.local_shape) for stack, count in zip(stacks, share, strict=True)] for share in self.shares
        ]

    def places_in(self, buffer: Tensor) -> list[Tensor]:
        """Returns the place of each tensor's shard, stack after stack."""
        return [shard for parts in _parts(buffer, self.shapes) for part in parts for shard in part]

    def run(self, functions: Sequence[Replace], buffers: Tensor, place: Buffers) -> None:
        """Calls each stack's function on whole tensors. `buffers` has a row for each of its inputs or results."""
        if _has_owners(self.layout):
            self._on_owners(functions, buffers, place)
        else:
            self._on_all_ranks(functions, buffers, place)

    def _on_owners(self, functions: Sequence[Replace], buffers: Tensor, place: Buffers) -> None:
        """Sends the shards to their owners and back: one all-to-all for each input and result, for all matrices."""
        (mesh_dim,) = sharded_dims(self.layout)
        peers, dim = Peers.along(self.layout[0], mesh_dim), self.layout[1][mesh_dim].dim
        ranks, owned = peers.group.size(), list(zip(self.stacks, self.shares[peers.group.rank()], strict=True))
        shapes = [
            [(count, *_chunk_shape(stack.shape, dim, rank, ranks)) for stack, count in owned] for rank in range(ranks)
        ]
        sent, received = ([sum(map(math.prod, row)) for row in table] for table in (self.shapes, shapes))
        pairs = list(zip(buffers[:, : sum(sent)], buffers.new_empty(len(buffers), sum(received)), strict=True))
        for local, inbox in pairs[: place.inputs]:
            peers.all_to_all(inbox, local, received, sent)
        parts = [_parts(inbox, shapes) for _, inbox in pairs]
        for stack, replace, *shards in zip(self.stacks, functions, *parts, strict=True):
            axis = 1 + dim % len(stack.shape)
            replace(wholes := [torch.cat(pieces, axis) for pieces in shards])
            for whole, pieces in zip(wholes[: place.outputs], shards, strict=False):
                torch.split_with_sizes_copy(whole, [piece.size(axis) for piece in pieces], axis, out=pieces)
        for local, inbox in pairs[: place.outputs]:
            peers.all_to_all(local, inbox, sent, received)

    def _on_all_ranks(self, functions: Sequence[Replace], buffers: Tensor, place: Buffers) -> None:
        """For any other sharding, such as FSDP's beside tensor parallelism: each rank gathers and computes all."""
        parts = [_parts(buffer, self.shapes) for buffer in buffers]
        for stack, replace, *lists in zip(self.stacks, functions, *parts, strict=True):
            shards = [part for (part,) in lists]
            wholes = [self._gathered(part, stack.shape) for part in shards[: place.inputs]]
            replace(wholes := wholes + [torch.empty_like(wholes[0]) for _ in shards[place.inputs :]])
            for part, results in zip(shards[: place.outputs], wholes, strict=False):
                for shard, result in zip(part, results, strict=True):
                    sharded = torch.distributed.tensor.distribute_tensor(result, *self.layout, src_data_rank=None)
                    shard.copy_(sharded.to_local())

    def _gathered(self, shards: Tensor, shape: torch.Size) -> Tensor:
        on_mesh = shards.to(self.layout[0].device_type)
        tensors: list[Any] = [wrap_as_dtensor(shard, self.layout, shape) for shard in on_mesh]
        return torch.stack([tensor.full_tensor() for tensor in tensors]).to(shards.device)


def _parts(buffer: Tensor, shapes: Sequence[Sequence[Sequence[int]]]) -> list[list[Tensor]]:
    """Cuts a buffer that has, rank after rank, a tensor for each stack. Returns each stack's, in the ranks' order."""
    flat = [shape for row in shapes for shape in row]
    sizes = list(map(math.prod, flat))
    views = [part.view(shape) for part, shape in zip(buffer[: sum(sizes)].split(sizes), flat, strict=True)]
    return [views[at :: len(shapes[0])] for at in range(len(shapes[0]))]


def _chunk_shape(shape: torch.Size, dim: int, rank: int, ranks: int) -> list[int]:
    """Returns the shape of a rank's shard. The last ranks' are shorter, or empty."""
    sizes, step = list(shape), math.ceil(shape[dim] / ranks)
    sizes[dim] = min(max(shape[dim] - rank * step, 0), step)
    return sizes
