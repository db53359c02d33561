"""Brings each sharded matrix whole to one rank, which calls the function and sends the shards of the result back."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._runtime.distributed.collectives import Peers, sharded_dims
from fusestep._runtime.distributed.shards import Layout, is_distributed, layouts_of, wrap_as_dtensor


class Stack(NamedTuple):
    """Sharded tensors of one shape."""

    replace: Callable[[Tensor], None]  # overwrites any stack of whole ones with the function's result
    shape: torch.Size
    local_shape: torch.Size
    length: int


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


def prepare(stacks: list[Stack], workspace: Tensor, layout: Any) -> tuple[list[Tensor], list[Callable[[], None]]]:
    """Returns the place of each tensor's shard in the workspace, and the calls that replace what is there.

    The shards lie in the order of their owners, so the workspace is sent as it is.
    """
    shares = assign_owners(stacks, owner_count(layout))
    sizes = [
        [count * stack.local_shape.numel() for stack, count in zip(stacks, share, strict=True)] for share in shares
    ]
    local, totals = workspace[: sum(map(sum, sizes))], list(map(sum, sizes))
    pieces = [part.split(own) for part, own in zip(local.split(totals), sizes, strict=True)]
    views = [
        [
            view
            for share, own in zip(shares, pieces, strict=True)
            for view in own[at].view(share[at], *stack.local_shape)
        ]
        for at, stack in enumerate(stacks)
    ]
    flat = [view for own in views for view in own]
    if _has_owners(layout):
        return flat, [partial(_on_owners, stacks, shares, local, totals, layout)]
    return flat, [partial(_on_all_ranks, stack, own, layout) for stack, own in zip(stacks, views, strict=True)]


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


def _on_owners(stacks: list[Stack], shares: list[list[int]], local: Tensor, sent: list[int], layout: Any) -> None:
    """Sends the shards to their owners, calls the function and returns them: two all-to-alls for all matrices."""
    (mesh_dim,) = sharded_dims(layout)
    peers, dim = Peers.along(layout[0], mesh_dim), layout[1][mesh_dim].dim
    group = peers.group
    owned = list(zip(stacks, shares[group.rank()], strict=True))
    shapes = [
        [(count, *_chunk_shape(stack.shape, dim, rank, group.size())) for stack, count in owned]
        for rank in range(group.size())
    ]
    sizes = [list(map(math.prod, own)) for own in shapes]
    received = list(map(sum, sizes))
    inbox = local.new_empty(sum(received))
    peers.all_to_all(inbox, local, received, sent)
    pieces = [part.split(own) for part, own in zip(inbox.split(received), sizes, strict=True)]
    for at, stack in enumerate(stacks):
        shards = [own[at].view(shape[at]) for own, shape in zip(pieces, shapes, strict=True)]
        axis = 1 + dim % len(stack.shape)
        stack.replace(whole := torch.cat(shards, axis))
        torch.split_with_sizes_copy(whole, [shard.size(axis) for shard in shards], axis, out=shards)
    peers.all_to_all(local, inbox, sent, received)


def _chunk_shape(shape: torch.Size, dim: int, rank: int, ranks: int) -> list[int]:
    """Returns the shape of a rank's shard. The last ranks' are shorter, or empty."""
    sizes, step = list(shape), math.ceil(shape[dim] / ranks)
    sizes[dim] = min(max(shape[dim] - rank * step, 0), step)
    return sizes


def _on_all_ranks(stack: Stack, shards: list[Tensor], layout: Any) -> None:
    """For any other sharding, such as FSDP's beside tensor parallelism: DTensor gathers, and each rank computes all."""
    tensors: list[Any] = [wrap_as_dtensor(shard.to(layout[0].device_type), layout, stack.shape) for shard in shards]
    stack.replace(wholes := torch.stack([tensor.full_tensor() for tensor in tensors]).to(shards[0].device))
    for shard, whole in zip(shards, wholes, strict=True):
        shard.copy_(torch.distributed.tensor.distribute_tensor(whole, *layout, src_data_rank=None).to_local())
