"""Runs a table: kernels for the rows that they can take, PyTorch operations for each of the others."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Literal

import torch
from torch import Tensor

from fusestep._backends import llvm, triton
from fusestep._backends.aten import foreach, interpreter
from fusestep._backends.aten.lowering import can_lower
from fusestep._backends.aten.tensors import select
from fusestep._native import PLAIN_TYPES, Batch, Number, Obstacle, Path, Table, devices
from fusestep._runtime import sparse
from fusestep._runtime.kernels import has_gpu_kernels, is_plain, survey

# Where a row goes that no kernel takes.
Route = Literal["foreach", "loop", "interpreter", "sparse"]


def route_of(batch: Batch, row: Sequence[Tensor], obstacles: int) -> Route:
    if obstacles & Obstacle.OPAQUE and any(tensor.is_sparse for tensor in row):
        return "sparse"
    if (
        batch.path is Path.DIFFERENTIABLE
        or obstacles & Obstacle.OVERLAP
        or (obstacles and not all(map(is_on_host, row[batch.graph.elements :])))
        or not can_lower(batch.graph, tuple([isinstance(number, Tensor) for number in batch.numbers]))
    ):
        return "interpreter"
    if batch.path is Path.LOOP or not all(map(suits_foreach, row)):
        return "loop"
    return "foreach"


def suits_foreach(tensor: Tensor) -> bool:
    """Subclasses and `vmap` need not implement the multi-tensor operations, which also refuse a negative view."""
    return is_plain(tensor) and not tensor.is_neg()


def is_on_host(tensor: Tensor) -> bool:
    """Whether a value can be read without waiting for a device."""
    return tensor.is_cpu and is_plain(tensor) and not (devices.EMULATED and has_gpu_kernels(tensor))


def is_captured(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being recorded on the tensor's device."""
    return tensor.is_cuda and type(tensor) in PLAIN_TYPES and torch.cuda.is_current_stream_capturing()


def run(table: Table, shared: tuple[Number, ...] = ()) -> None:
    """Applies each batch's graph, whose numbers are `shared` followed by the batch's own."""
    if table.is_all_on_host:
        return llvm.run(table, shared)
    run_kernels(table, shared)
    for index, leftovers in groupby(table.leftovers, itemgetter(0)):
        graph, numbers, columns, path, _, row_numbers = batch = table.batches[index]
        assert row_numbers is None, "only kernels can give each row its own numbers"
        rest = list(leftovers)
        if path is Path.KERNEL:
            rest = [leftover for leftover in rest if not _adds_sparse_rows(batch, leftover, shared)]
        if rest:
            with torch.set_grad_enabled(path is Path.DIFFERENTIABLE):
                _run_leftovers(Batch(graph, shared + numbers, columns, path), rest, len(table.leftovers) == 1)


def run_kernels(table: Table, shared: tuple[Number, ...] = ()) -> None:
    """The same, but not to the leftovers."""
    if table.devices > devices.HOST:
        for number in devices.gpus_in(table.devices):
            triton.run(table, number, shared)
    if table.devices & devices.HOST:
        llvm.run(table, shared)


def prepare(table: Table, shared: tuple[Number, ...]) -> None:
    """Loads a table's GPU kernels ahead of their use, as a driver may refuse to while a CUDA graph is captured."""
    for number in devices.gpus_in(table.devices):
        triton.prepare(table, number, shared)


def _adds_sparse_rows(batch: Batch, leftover: tuple[int, int, int], shared: tuple[Number, ...]) -> bool:
    """Tried first, since finding a route takes as long as adding a few hundred rows."""
    _, position, obstacles = leftover
    is_candidate = obstacles & (Obstacle.OPAQUE | Obstacle.OVERLAP) == Obstacle.OPAQUE
    return is_candidate and sparse.add_rows(batch, position, shared)


def _run_leftovers(batch: Batch, leftovers: Iterable[tuple[int, int, int]], has_one_row: bool) -> None:
    def run_alone(row: list[Tensor]) -> None:
        run(survey([batch.with_row(row)]))

    graph, numbers, columns, path, *_ = batch
    independent: dict[Route, list[int]] = {}
    unhindered = []
    for _, index, obstacles in leftovers:
        if not obstacles:
            unhindered.append(index)
            continue
        row = batch.row(index)
        if obstacles & Obstacle.OVERLAP and not has_one_row:  # in order, and each by the best route that it has alone
            run_alone(row)
        elif (route := route_of(batch, row, obstacles)) == "sparse":
            sparse.run(batch, row, run_alone)
        else:
            independent.setdefault(route, []).append(index)
    if unhindered:
        route = route_of(batch, (), 0)
        independent[route] = sorted(independent.get(route, []) + unhindered)
    for route, rows in independent.items():
        if route == "interpreter":
            for index in rows:
                interpreter.run(graph, numbers, batch.row(index))
        else:
            foreach.run(graph, numbers, select(columns, rows), lists=route == "foreach", widen=path is Path.KERNEL)
