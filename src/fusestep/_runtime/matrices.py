"""Runs the entries whose graphs call a function on matrices, a bucket at a time.

For each bucket, one plan writes the matrices into a workspace, where those of one shape form a stack. The function
replaces each stack, and a second plan reads the results and updates the entries. Both are plans like any other.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._backends.dtypes import working_dtype
from fusestep._compiler.ir import CACHE_SIZE, Graph
from fusestep._compiler.ir.graph import MatrixCall
from fusestep._compiler.passes.matrix_calls import split_at_call
from fusestep._compiler.passes.scaling import Pass
from fusestep._native import Entry, Path, Plan, Reason, Signature
from fusestep._runtime.distributed import matrices as over_ranks
from fusestep._runtime.distributed.shards import Layout
from fusestep._runtime.planning import plan_lists, revise, signature_of
from fusestep._runtime.program import Batch, Nested, Stage, Work

# The most elements in a bucket, unless one matrix has more. A CPU's stay in cache. Launches and collectives need more.
HOST_BUCKET, LARGE_BUCKET = 1 << 20, 1 << 25


class _BucketKey(NamedTuple):
    """What the entries of a bucket share."""

    device: torch.device
    dtype: torch.dtype  # of the parameters
    layout: Layout  # None unless they are sharded


class _StackKey(NamedTuple):
    """What the matrices of a stack share."""

    call: MatrixCall
    shape: torch.Size  # of the whole parameter
    strides: tuple[int, ...]


_Bucket = list[tuple[_StackKey, list[Entry]]]


def build(batch: Batch) -> Iterator[Work]:
    """Yields for each bucket the plans that fill the workspace, the calls, and the plans that update the entries."""
    storing, filling = (batch.arguments.without(Pass.STORE_UNSCALED | passes) for passes in (0, Pass.SKIP))
    for (device, dtype, layout), buckets in _buckets(batch.entries).items():
        counts = [sum(len(own) * own[0].tensors[0].numel() for _, own in bucket) for bucket in buckets]
        workspace = torch.empty(max(counts), dtype=working_dtype([dtype]), device=device)
        for bucket in buckets:
            views, calls = _sharded(bucket, workspace, layout) if layout else _stacked(bucket, workspace)
            plans = list(_plans([entry for _, own in bucket for entry in own], views))
            yield from (Nested(before, filling, writes=False) for before, _ in plans)
            yield from (Stage(call, writes=False) for call in calls)
            yield from (Nested(after, storing) for _, after in plans)


def _buckets(entries: list[Entry]) -> dict[_BucketKey, list[_Bucket]]:
    """Sorts entries into buckets. For sharded ones, all ranks come to the same result."""
    stacks: dict[tuple[Any, ...], list[Entry]] = defaultdict(list)
    arguments: dict[tuple[Graph, int], MatrixCall] = {}
    layouts = over_ranks.shardings_of([entry.param for entry in entries])
    seen: set[int] = set()
    for entry, layout in zip(entries, layouts, strict=True):
        graph, local = entry.graph, entry.local
        if (call := arguments.get((graph, id(entry.scalars)))) is None:
            call = arguments[graph, id(entry.scalars)] = graph.bound_call(entry.scalars)
        if layout is None:
            shape, strides, shares_memory = local.shape, local.stride(), entry.reasons & Reason.OVERLAP
        else:  # only what all ranks see alike may count
            shape, strides, shares_memory = entry.param.shape, (), id(entry.param) in seen
            seen.add(id(entry.param))
        own_stack = shares_memory and entry.position + 1
        stacks[local.device, local.dtype, layout, call, shape, strides, own_stack].append(entry)

    buckets: dict[_BucketKey, list[_Bucket]] = defaultdict(list)
    for (device, dtype, layout, call, shape, strides, shares_memory), own in stacks.items():
        bucket_key = _BucketKey(device, dtype, layout)
        _add(buckets[bucket_key], bucket_key, _StackKey(call, shape, strides), own, shares_memory)
    return buckets


def _add(
    buckets: list[_Bucket], bucket_key: _BucketKey, stack_key: _StackKey, entries: list[Entry], shares_memory: bool
) -> None:
    """Appends entries in stacks of about equal length. One that shares memory starts a bucket, to follow all others."""
    ranks = over_ranks.owner_count(bucket_key.layout)
    limit = HOST_BUCKET if bucket_key.device.type == "cpu" and not bucket_key.layout else LARGE_BUCKET
    most = ranks * max(limit // max(size := stack_key.shape.numel(), 1), 1)
    length = ranks * math.ceil(len(entries) / math.ceil(len(entries) / most) / ranks)
    for start in range(0, len(entries), length):
        own = entries[start : start + length]
        held = sum(len(others) * theirs.shape.numel() for theirs, others in buckets[-1]) if buckets else math.inf
        if shares_memory or held + len(own) * size > ranks * limit:
            buckets.append([])
        buckets[-1].append((stack_key, own))


def _stacked(bucket: _Bucket, workspace: Tensor) -> tuple[list[Tensor], list[Callable[[], None]]]:
    """Returns each entry's place in the workspace, and the calls that replace what is there."""
    views: list[Tensor] = []
    calls: list[Callable[[], None]] = []
    start = 0
    for stack_key, entries in bucket:
        shape, size = stack_key.shape, stack_key.shape.numel()
        stack = workspace.as_strided((len(entries), *shape), (size, *_dense(shape, stack_key.strides)), start)
        views += stack.unbind()
        calls.append(partial(_replace, stack_key, stack))
        start += len(entries) * size
    return views, calls


def _sharded(bucket: _Bucket, workspace: Tensor, layout: Any) -> tuple[list[Tensor], list[Callable[[], None]]]:
    """Returns the same for shards, whose calls bring the whole matrices together."""
    stacks = [
        over_ranks.Stack(partial(_replace, stack_key), stack_key.shape, entries[0].local.shape, len(entries))
        for stack_key, entries in bucket
    ]
    return over_ranks.prepare(stacks, workspace, layout)


@lru_cache(CACHE_SIZE)
def _dense(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """Returns strides in the same order, without gaps. Kernels pair elements by their place in memory."""
    dense, covered = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim)):
        dense[dim], covered = covered, covered * shape[dim]
    return tuple(dense)


def _plans(entries: list[Entry], views: list[Tensor]) -> Iterator[list[Plan]]:
    """Gives the plans before and after the call, for each number of operands and each path among some entries."""
    alike: dict[tuple[int, Path], list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        alike[len(entry.tensors), entry.path].append(index)
    for (_, path), indices in alike.items():
        own = [entries[index] for index in indices]
        lists = [*map(list, zip(*[entry.tensors for entry in own], strict=True)), [views[index] for index in indices]]
        # Reductions learn of other ranks from the parameter with which an entry was collected.
        is_local = any(entry.param is not entry.local for entry in own)
        collected = [[entry.param for entry in own], *lists[1:]] if is_local else lists
        scalars = [entry.scalars for entry in own]
        halves = zip(*[_signatures(entry.graph) for entry in own], strict=True)
        plans = [plan_lists(list(signatures), collected, scalars, path) for signatures in halves]
        for plan in plans if is_local else ():
            revise(plan, [(at, list(tensors), None) for at, tensors in enumerate(zip(*lists, strict=True))])
        yield plans


@lru_cache(CACHE_SIZE)
def _signatures(graph: Graph) -> list[Signature]:
    return list(map(signature_of, split_at_call(graph)))


@torch.no_grad()
def _replace(stack_key: _StackKey, stack: Tensor) -> None:
    """Puts the function's result in place of a stack of parameter-shaped tensors."""
    if not stack.numel():
        return
    matrices, kind = stack.flatten(2), stack.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return _replace(stack_key, stack)
    shape, result = matrices.shape, stack_key.call.function(matrices, *stack_key.call.arguments)
    if not (isinstance(result, Tensor) and result.shape == shape):
        found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"the function of map_matrices must return its stack's shape {tuple(shape)}, but gave {found}")
    if result is not stack:
        is_view = result.untyped_storage() is stack.untyped_storage()
        stack.copy_((result.clone() if is_view else result).reshape(stack.shape))
