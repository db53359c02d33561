"""Launches schedules on a GPU: a few kernels for each sweep, whatever the number of tensors. Nothing waits for them."""

import struct
from array import array
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep._backends.counters import counts
from fusestep._backends.shapes import Shape
from fusestep._backends.triton import jit, launches_of, scalar_locator
from fusestep._backends.triton.axes import records_of
from fusestep._backends.triton.reductions import Tiling
from fusestep._backends.triton.table import BLOCK, upload
from fusestep._compiler.ir import CACHE_SIZE, Domain, Graph, Op
from fusestep._compiler.passes.scaling import with_passes
from fusestep._compiler.schedule import Schedule, Temporary, schedule, schedule_terms
from fusestep._native import CODES, Limit, Number, Plan, devices
from fusestep._torch_internals.modes import untransformed


class _Layout(NamedTuple):
    """What depends on a schedule and its entries' shapes alone."""

    shapes: list[Shape]
    tables: list[bytes]  # for each sweep, as axes.py reads them
    starts: list[dict[int, int]]  # of each entry's temporaries in the workspace, by their nodes
    length: int  # of the workspace


class Sweeps:
    """The schedules of a plan's entries on one GPU. Making it uploads their tables and loads their kernels."""

    @untransformed
    def __init__(
        self,
        plan: Plan,
        gpu: int,
        passes: int,
        shared: tuple[Number, ...],
        of_terms: bool,
        wholes: list[torch.Size] | None,
    ) -> None:
        self.plan, self.gpu, self.device, self.of_terms = plan, gpu, (device := devices.device_at(gpu)), of_terms
        self.positions: list[int] = []
        self.schedules: list[Schedule] = []
        self.places: list[tuple[Tensor, Shape, dict[int, int]]] = []
        self.launches: dict[int, list[jit.Launch]] = defaultdict(list)  # by sweep
        self.locate, alike = scalar_locator(device), shapes_by_kernel(plan, gpu, wholes)
        with jit.selected(device):
            rows, make = (sum(map(len, alike.values())), torch.zeros) if of_terms else (1, torch.empty)
            self.terms = make(rows, Limit.MAX_TOTALS, dtype=torch.float64, device=device)  # or else the totals
            tables, scalars = plan.pack(gpu, BLOCK, shared, self.locate, True)
            for graph, codes, table in tables:
                scheduled = (schedule_terms if of_terms else schedule)(with_passes(graph, passes))
                ndim = ndim_of(graph, entries := alike[graph, codes])
                layout = _layout(scheduled, ndim, graph.has_rows, tuple(entries.values()))
                workspace = self.terms.new_empty(layout.length + 1)
                totals = self.terms[len(self.positions) * of_terms :]
                for number, (sweep, words) in enumerate(zip(scheduled.sweeps, layout.tables, strict=True)):
                    more = upload(words, device), workspace, totals
                    self.launches[number] += launches_of(sweep, codes, table, scalars, device, ndim, more)
                self.positions += entries
                self.schedules += [scheduled] * len(entries)
                self.places += zip([workspace] * len(entries), layout.shapes, layout.starts, strict=True)

    @untransformed
    def run(self, number: int | None, totals: Tensor | None) -> None:
        """Launches the sweep with this number, or with None all sweeps."""
        with jit.selected(self.device):
            if not number:
                if totals is not None:
                    self.terms.copy_(totals, non_blocking=True)
                if not self.of_terms:
                    self.plan.mark_written(self.gpu, True)
                counts["gpu kernel norm" if self.of_terms else "gpu kernel"] += len(self.positions)
            for each in sorted(self.launches) if number is None else [number]:
                jit.run(self.launches[each], self.device)

    def values_of(self, index: int, temporary: Temporary) -> Tensor:
        """Returns the memory of one entry's temporary."""
        workspace, shape, starts = self.places[index]
        return workspace.narrow(0, starts[temporary.node], shape.count_of(temporary.domain))


def shapes_by_kernel(
    plan: Plan, gpu: int, wholes: list[torch.Size] | None = None
) -> dict[tuple[Graph, bytes], dict[int, Shape]]:
    """Returns the entries' positions and shapes, by graph and dtype codes, as `Plan.pack` groups them."""
    alike: dict[tuple[Graph, bytes], dict[int, Shape]] = defaultdict(dict)
    for position, description in zip(*plan.scheduled(gpu), strict=True):
        key, shape = _described(description, None if wholes is None else wholes[position])
        alike[key][position] = shape
    return alike


def ndim_of(graph: Graph, shapes: dict[int, Shape]) -> int:
    """Returns the number of axes that kernels see. Without rows or columns, one serves for any tensor."""
    return max(len(shape.sizes) for shape in shapes.values()) if graph.has_rows else 1


@lru_cache(8 * CACHE_SIZE)
def _described(description: tuple[Graph, bytes, bytes], whole: torch.Size | None) -> tuple[tuple[Graph, bytes], Shape]:
    """Reads what `Plan.scheduled` gives for an entry."""
    graph, codes, words = description
    scalars, values = graph.operands_in(Domain.TENSOR), tuple(array("q", words))[::-1]
    strides, sizes = values[: len(values) // 2], values[len(values) // 2 :]
    codes = bytes(CODES[torch.float32] if position in scalars else code for position, code in enumerate(codes))
    return (graph, codes), Shape(sizes, strides, sizes if whole is None else whole[::-1])


@lru_cache(CACHE_SIZE // 8)
def _layout(scheduled: Schedule, ndim: int, has_rows: bool, given: tuple[Shape, ...]) -> _Layout:
    shapes, tables, starts, length = [], [array("q") for _ in scheduled.sweeps], [], 0
    for whole in given:
        sizes, strides = whole[:2] if has_rows else ((whole.count_of(Domain.ELEMENT),), (1,))
        ones = (1,) * (ndim - len(sizes))
        shapes.append(shape := Shape(sizes + ones, strides + ones, ()))
        starts.append(places := dict[int, int]())
        for sweep, table in zip(scheduled.sweeps, tables, strict=True):
            for _, temporary, is_written in sweep.accesses():
                if is_written:  # it has room for each part of a reduction, and the result replaces the first
                    terms = shape.count_of(sweep.domain.without(temporary.domain))
                    parts = max(-(-terms // Tiling.of(sweep.domain, temporary.domain).span), 1)
                    places[temporary.node], length = length, length + parts * shape.count_of(temporary.domain)
                if temporary.op is Op.SIZE:
                    table.frombytes(struct.pack("d", whole.value_of(temporary)))
                else:
                    table.append(places.get(temporary.node, 0))  # a total lies elsewhere
            table.extend(records_of(sweep, shape))
    return _Layout(shapes, list(map(bytes, tables)), starts, length)
