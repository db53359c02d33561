"""Brings each sharded matrix whole to one rank, which calls the function and sends the shards of the result back."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._compiler.ir import Graph
from fusestep._runtime.distributed.collectives import Peers, sharded_dims
from fusestep._runtime.distributed.shards import Layout, is_distributed, layouts_of, wrap_as_dtensor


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
        self.wholes: list[list[Tensor]] = []  # from `gather` to `scatter`: for each stack, one for each buffer

    def places_in(self, buffer: Tensor) -> list[Tensor]:
        """Returns the place of each tensor's shard, stack after stack."""
        return [shard for parts in _parts(buffer, self.shapes) for part in parts for shard in part]

    def gather(self, buffers: Tensor, inputs: int) -> None:
        """Makes `wholes` of the first buffers, with one all-to-all for each. The others only get room for results."""
        if _has_owners(self.layout):
            peers, inboxes, shards, sent, received = self._mail_for(buffers)
            for local, inbox in zip(buffers[:inputs], inboxes, strict=False):
                peers.all_to_all(inbox, local[: sum(sent)], received, sent)
            self.wholes += ([torch.cat(pieces, axis) for pieces in parts] for axis, *parts in shards)
            return
        # With any other sharding, such as FSDP's beside tensor parallelism, each rank gathers and computes all.
        for stack, *parts in zip(self.stacks, *(_parts(buffer, self.shapes) for buffer in buffers), strict=True):
            wholes = [self._gathered(part, stack.shape) for (part,) in parts[:inputs]]
            self.wholes.append(wholes + [torch.empty_like(wholes[0]) for _ in parts[inputs:]])

    def scatter(self, buffers: Tensor, outputs: int) -> None:
        """Puts this rank's shards of the first `wholes` into the buffers, and frees those."""
        if _has_owners(self.layout):
            peers, outboxes, shards, sent, received = self._mail_for(buffers[:outputs])
            for wholes, (axis, *parts) in zip(self.wholes, shards, strict=True):
                for whole, pieces in zip(wholes, parts, strict=False):
                    torch.split_with_sizes_copy(whole, [piece.size(axis) for piece in pieces], axis, out=pieces)
            for local, outbox in zip(buffers, outboxes, strict=False):
                peers.all_to_all(local[: sum(sent)], outbox, sent, received)
        else:
            for buffer, *stacks in zip(buffers[:outputs], *self.wholes, strict=False):
                for shard, result in zip(self.places_in(buffer), chain(*stacks), strict=True):
                    sharded = torch.distributed.tensor.distribute_tensor(result, *self.layout, src_data_rank=None)
                    shard.copy_(sharded.to_local())
        self.wholes.clear()

    def _mail_for(self, buffers: Tensor) -> tuple[Peers, Tensor, Iterator[Any], list[int], list[int]]:
        """Returns the process group, and for each buffer room for all ranks' shards of this rank's matrices.

        Then come each stack's sharded axis with its views of that room, and the lengths sent to and from each rank.
        """
        (mesh_dim,) = sharded_dims(self.layout)
        peers, dim = Peers.along(self.layout[0], mesh_dim), self.layout[1][mesh_dim].dim
        ranks, owned = peers.group.size(), list(zip(self.stacks, self.shares[peers.group.rank()], strict=True))
        shapes = [
            [(count, *_chunk_shape(stack.shape, dim, rank, ranks)) for stack, count in owned] for rank in range(ranks)
        ]
        sent, received = ([sum(map(math.prod, row)) for row in table] for table in (self.shapes, shapes))
        room, axes = buffers.new_empty(len(buffers), sum(received)), [1 + dim % len(x.shape) for x in self.stacks]
        return peers, room, zip(axes, *(_parts(row, shapes) for row in room), strict=True), sent, received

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
