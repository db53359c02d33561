"""Runs the entries whose graphs call functions on matrices, a bucket at a time.

For each call, one plan writes a bucket's matrices into a workspace, where those of one shape form a stack, and the
function replaces each stack. A last plan reads the results and updates the entries. All are plans like any other.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._backends.dtypes import working_dtype
from fusestep._compiler.ir import CACHE_SIZE, Graph
from fusestep._compiler.ir.graph import MatrixCall
from fusestep._compiler.ir.stacks import call_in_place, split_error
from fusestep._compiler.passes.matrix_calls import Buffers, split_at_calls
from fusestep._compiler.passes.scaling import Pass
from fusestep._native import Entry, Path, Plan, Reason, Signature
from fusestep._runtime.distributed import matrices as over_ranks
from fusestep._runtime.distributed.shards import Layout
from fusestep._runtime.groups import Groups, name_of
from fusestep._runtime.planning import plan_lists, revise, signature_of
from fusestep._runtime.program import Batch, Nested, Stage, Work

# The most elements in a bucket, unless one tensor has more. A CPU's stay in cache. Launches and collectives need more.
HOST_BUCKET, LARGE_BUCKET = 1 << 20, 1 << 25


class _BucketKey(NamedTuple):
    """What the entries of a bucket share."""

    device: torch.device
    dtype: torch.dtype  # of the parameters
    layout: Layout  # None unless ranks have to exchange them
    buffers: tuple[Buffers, ...]  # of each call


class _StackKey(NamedTuple):
    """What the tensors of a stack share."""

    calls: tuple[MatrixCall, ...]
    shape: torch.Size  # of what the function sees of each
    strides: tuple[int, ...]


_Bucket = list[tuple[_StackKey, list[Entry]]]
_Views = list[list[Tensor]]  # for each buffer, each entry's place in it


def build(batch: Batch) -> Iterator[Work]:
    """Yields for each bucket the calls, each after the plans that write its inputs, and then the plans that update."""
    storing, filling = (batch.arguments.without(Pass.STORE_UNSCALED | passes) for passes in (0, Pass.SKIP))
    for key, buckets in _buckets(batch.entries, batch.arguments.groups).items():
        size = max(sum(len(entries) * entries[0].local.numel() for _, entries in bucket) for bucket in buckets)
        workspace = torch.empty(key.buffers[-1].end, size, dtype=working_dtype([key.dtype]), device=key.device)
        for bucket in buckets:
            exchange = over_ranks.Exchange(list(map(_shards_of, bucket)), key.layout) if key.layout else None
            stacks = [] if exchange else list(_stacked(bucket, workspace))
            views = list(map(exchange.places_in, workspace) if exchange else map(_places_in, zip(*stacks, strict=True)))
            plans = list(_plans([entry for _, entries in bucket for entry in entries], views))
            for number, place in enumerate(key.buffers):
                yield from (Nested(pieces[number], filling, writes=False) for pieces in plans)
                call = partial(_replace, [stack_key.calls[number] for stack_key, _ in bucket], place.inputs)
                if exchange:
                    buffers = workspace[place.first : place.end]
                    yield Stage(partial(exchange.gather, buffers, place.inputs), writes=False)
                    yield Stage(partial(call, exchange.wholes), writes=False)
                    yield Stage(partial(exchange.scatter, buffers, place.outputs), writes=False)
                else:
                    yield Stage(partial(call, [stack[place.first : place.end] for stack in stacks]), writes=False)
            yield from (Nested(pieces[-1], storing) for pieces in plans)


def _buckets(entries: list[Entry], groups: Groups) -> dict[_BucketKey, list[_Bucket]]:
    """Sorts entries into buckets. For sharded ones, all ranks come to the same result."""
    stacks: dict[tuple[Any, ...], list[Entry]] = defaultdict(list)
    bound: dict[tuple[Graph, int], int] = {}  # the number of each entry's calls among the distinct ones
    numbers: dict[tuple[tuple[MatrixCall, ...], tuple[Buffers, ...]], int] = {}
    layouts = over_ranks.shardings_of([entry.param for entry in entries])
    seen: set[int] = set()
    for entry, layout in zip(entries, layouts, strict=True):
        graph, local = entry.graph, entry.local
        if (number := bound.get((graph, id(entry.scalars)))) is None:
            work = graph.bound_calls(entry.scalars), split_at_calls(graph).buffers
            number = bound[graph, id(entry.scalars)] = numbers.setdefault(work, len(numbers))
        if layout is None or not over_ranks.cuts_matrices(layout, graph, local.dim()):
            layout, shape, strides, shares_memory = None, local.shape, local.stride(), entry.reasons & Reason.OVERLAP
        else:  # only what all ranks see alike may count
            shape, strides, shares_memory = entry.param.shape, (), id(entry.param) in seen
            seen.add(id(entry.param))
        alone = shares_memory and entry.position + 1
        stacks[local.device, local.dtype, layout, number, shape, strides, alone].append(entry)

    buckets: dict[_BucketKey, list[_Bucket]] = defaultdict(list)
    works = list(numbers)
    for (device, dtype, layout, number, shape, strides, shares_memory), stack in stacks.items():
        (calls, buffers), first = works[number], stack[0]
        for error in filter(None, (split_error(call.view, shape) for call in calls)):
            name = name_of(first.param, groups, first.group) if groups else "a parameter"
            raise RuntimeError(f"cannot step {name}: {error}")
        bucket_key = _BucketKey(device, dtype, layout, buffers)
        _add(buckets[bucket_key], bucket_key, _StackKey(calls, shape, strides), stack, shares_memory)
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
        stack = entries[start : start + length]
        held = sum(len(others) * theirs.shape.numel() for theirs, others in buckets[-1]) if buckets else math.inf
        if shares_memory or held + len(stack) * size > ranks * limit:
            buckets.append([])
        buckets[-1].append((stack_key, stack))


def _stacked(bucket: _Bucket, workspace: Tensor) -> Iterator[Sequence[Tensor]]:
    """Gives each stack's place in each of the workspace's buffers."""
    start = 0
    for stack_key, entries in bucket:
        shape, size = stack_key.shape, stack_key.shape.numel()
        strides = workspace.stride(0), size, *_dense(shape, stack_key.strides)
        yield workspace.as_strided((len(workspace), len(entries), *shape), strides, start).unbind()
        start += len(entries) * size


def _places_in(stacks: Sequence[Tensor]) -> list[Tensor]:
    return [place for stack in stacks for place in stack.unbind()]


def _shards_of(stack: tuple[_StackKey, list[Entry]]) -> over_ranks.Stack:
    stack_key, entries = stack
    return over_ranks.Stack(stack_key.shape, entries[0].local.shape, len(entries))


@lru_cache(CACHE_SIZE)
def _dense(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """Returns strides in the same order, without gaps. Kernels pair elements by their place in memory."""
    dense, covered = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim)):
        dense[dim], covered = covered, covered * shape[dim]
    return tuple(dense)


def _plans(entries: list[Entry], views: _Views) -> Iterator[list[Plan]]:
    """Gives the plans around the calls, for each number of operands and each path among some entries."""
    alike: dict[tuple[int, Path], list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        alike[len(entry.tensors), entry.path].append(index)
    for (_, path), indices in alike.items():
        chosen = [entries[index] for index in indices]
        lists = list(map(list, zip(*[entry.tensors for entry in chosen], strict=True)))
        lists += [[places[index] for index in indices] for places in views]
        # Reductions learn of other ranks from the parameter with which an entry was collected.
        is_local = any(entry.param is not entry.local for entry in chosen)
        collected = [[entry.param for entry in chosen], *lists[1:]] if is_local else lists
        scalars = [entry.scalars for entry in chosen]
        pieces = zip(*[_signatures(entry.graph) for entry in chosen], strict=True)
        plans = [plan_lists(list(signatures), collected, scalars, path) for signatures in pieces]
        for plan in plans if is_local else ():
            revise(plan, [(at, list(tensors), None) for at, tensors in enumerate(zip(*lists, strict=True))])
        yield plans


@lru_cache(CACHE_SIZE)
def _signatures(graph: Graph) -> list[Signature]:
    return list(map(signature_of, split_at_calls(graph).graphs))


@torch.no_grad()
def _replace(calls: list[MatrixCall], inputs: int, stacks: Sequence[Sequence[Tensor]]) -> None:
    """Makes each stack's call. Its results replace the stack's buffers, the first of which are its inputs."""
    kind = stacks[0][0].device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return _replace(calls, inputs, stacks)
    for call, buffers in zip(calls, stacks, strict=True):
        call_in_place(call, buffers, inputs, HOST_BUCKET if kind == "cpu" else LARGE_BUCKET)
