"""Launches programs on a GPU: a few kernels for each stage, whatever the number of tensors. Nothing waits for them."""

from array import array
from collections import defaultdict
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep._backends.counters import counts
from fusestep._backends.dtypes import working_dtype
from fusestep._backends.shapes import Shape, lay_out
from fusestep._backends.triton import jit, map_kernel, scalar_locator, stage_kernels
from fusestep._backends.triton.stage_kernels import Tiling, divisor_words, written_domains
from fusestep._backends.triton.table import BLOCK, upload
from fusestep._compiler.ir import CACHE_SIZE, REDUCTIONS, Domain, Graph, Op
from fusestep._compiler.passes.scaling import with_passes
from fusestep._compiler.schedule import Schedule, Sweep, Temporary, schedule, schedule_terms
from fusestep._native import CODES, Limit, Number, Plan, Word, devices, real_dtypes
from fusestep._torch_internals.modes import untransformed

_WORKSPACE, _CONSTANTS, _TOTALS, _TERMS = range(4)  # the buffers that a temporary can be in


class _Table(NamedTuple):
    """The words of a stage's table that depend on shapes alone."""

    words: Tensor  # pointers to temporaries, counted from their buffers; sizes; strides; divisors; first blocks
    buffers: list[int]  # of each temporary
    blocks: list[int]  # of each kernel


class _Layout(NamedTuple):
    """One program for entries of some shapes."""

    ndim: int
    shapes: list[Shape]
    tables: list[_Table]
    starts: list[dict[int, int]]  # each entry's temporaries in the workspace
    length: int
    constants: bytes


class Stages:
    """The programs of a plan's entries on one GPU. Making it uploads their tables and loads their kernels."""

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
        self.plan, self.gpu, self.device, self.of_terms = plan, gpu, devices.device_at(gpu), of_terms
        self.positions: list[int] = []
        self.programs: list[Schedule] = []
        self.places: list[tuple[Tensor, _Layout, int]] = []
        self.launches: dict[int, list[jit.Launch]] = defaultdict(list)  # by stage
        self.kept: list[object] = [locate := scalar_locator(self.device)]
        alike = _entries_by_kernel(plan, gpu, wholes)
        with jit.selected(self.device):
            self.totals = self._empty(Limit.MAX_TOTALS)
            self.terms = self._empty(sum(map(len, alike.values())), Limit.MAX_TOTALS)
            if of_terms:
                self.terms.zero_()
            tables, scalars = plan.pack(gpu, BLOCK, shared, locate, True)
            self.scalars = upload(scalars, self.device)
            for graph, codes, (words, _, blocks) in tables:
                program = (schedule_terms if of_terms else schedule)(with_passes(graph, passes))
                self._add(graph, program, codes, words, blocks, alike[graph, codes])
            jit.prepare([launch for own in self.launches.values() for launch in own], self.device)

    @untransformed
    def run(self, stage: int | None, totals: Tensor | None) -> None:
        """Launches the stage with this number, or with None all stages."""
        with jit.selected(self.device):
            if not stage:
                if totals is not None:
                    self.totals.copy_(totals, non_blocking=True)
                if not self.of_terms:
                    self.plan.mark_written(self.gpu, True)
                counts["gpu kernel norm" if self.of_terms else "gpu kernel"] += len(self.positions)
            for own in sorted(self.launches) if stage is None else [stage]:
                jit.run(self.launches[own], self.device)

    def values_of(self, index: int, temporary: Temporary) -> Tensor:
        """Returns the memory of one entry's temporary."""
        workspace, layout, entry = self.places[index]
        start = layout.starts[entry][temporary.node]
        return workspace[start : start + layout.shapes[entry].count_of(temporary.domain)]

    def _empty(self, *sizes: int) -> Tensor:
        return torch.empty(sizes, dtype=torch.float64, device=self.device)

    def _add(
        self, graph: Graph, program: Schedule, codes: bytes, words: bytes, blocks: int, entries: dict[int, Shape]
    ) -> None:
        layout = _layout(program, graph.has_rows, tuple(entries.values()))
        workspace, constants = self._empty(layout.length + 1), upload(layout.constants, self.device)
        terms = self.terms.data_ptr() + 8 * Limit.MAX_TOTALS * len(self.positions)
        addresses = workspace.data_ptr(), constants.data_ptr(), self.totals.data_ptr(), terms
        self.kept.append(constants)
        self.positions += entries
        self.programs += [program] * len(entries)
        self.places += [(workspace, layout, entry) for entry in range(len(entries))]

        own = torch.frombuffer(bytearray(words), dtype=torch.int64).view(len(entries), -1)
        own[:, Word.DTYPE] |= -1 << len(codes)  # temporaries are float64
        for number, (stage, table) in enumerate(zip(program.sweeps, layout.tables, strict=True)):
            padding = [0] * (table.words.size(1) - len(table.buffers))
            bases = torch.tensor([addresses[buffer] for buffer in table.buffers] + padding, device="cpu")
            joined = bytearray(own.nbytes + table.words.nbytes)
            rows = torch.frombuffer(joined, dtype=torch.int64).view(len(entries), -1)
            torch.cat([own, table.words + bases], 1, out=rows)
            arguments = upload(bytes(joined), self.device), len(entries), rows.size(1)

            scalar_stage, *kernels = _kernels(stage, codes, layout.ndim)
            uniforms = self._empty(len(entries) * max(len(stage.graph.uniforms), 1))
            programs = -(-len(entries) // map_kernel.ENTRIES_A_PROGRAM)
            self.launches[number].append(jit.Launch(scalar_stage, programs, (*arguments, self.scalars, uniforms)))
            for kernel, count in zip(kernels, [blocks] if _is_update(stage) else table.blocks, strict=False):
                self.launches[number].append(jit.Launch(kernel, count, (*arguments, count, uniforms)))


def programs_of(plan: Plan, gpu: int) -> dict[tuple[Graph, bytes], int]:
    """Returns the graph and dtype codes of a GPU's programs, each with its kernels' number of dimensions."""
    ndims: dict[tuple[Graph, bytes], int] = {}
    for key, shape in map(partial(_described, whole=None), dict.fromkeys(plan.staged(gpu)[1])):
        ndims[key] = max(ndims.get(key, 1), len(shape.sizes) if key[0].has_rows else 1)
    return ndims


def _entries_by_kernel(
    plan: Plan, gpu: int, wholes: list[torch.Size] | None
) -> dict[tuple[Graph, bytes], dict[int, Shape]]:
    """Returns the entries' positions and shapes, grouped as `Plan.pack` groups them."""
    alike: dict[tuple[Graph, bytes], dict[int, Shape]] = defaultdict(dict)
    for position, description in zip(*plan.staged(gpu), strict=True):
        key, shape = _described(description, None if wholes is None else wholes[position])
        alike[key][position] = shape
    return alike


@lru_cache(8 * CACHE_SIZE)
def _described(description: tuple[Graph, bytes, bytes], whole: torch.Size | None) -> tuple[tuple[Graph, bytes], Shape]:
    graph, codes, words = description
    scalars, shape = graph.operands_in(Domain.TENSOR), Shape.decode(words, whole)
    codes = bytes(CODES[torch.float32] if position in scalars else code for position, code in enumerate(codes))
    return (graph, codes), shape


def _is_update(stage: Sweep) -> bool:
    return list(written_domains(stage)) == [Domain.ELEMENT]


@lru_cache(CACHE_SIZE)
def _kernels(stage: Sweep, codes: bytes, ndim: int) -> list[jit.Kernel]:
    """Returns the scalar stage's kernel, and then the others."""
    own = real_dtypes(codes)
    elements = [own[position] for position in stage.graph.operands_in(Domain.ELEMENT) if position < len(own)]
    dtypes = (
        *own,
        *[working_dtype(elements) if stage.domain is Domain.ELEMENT else torch.float64] * len(stage.temporaries),
    )
    sources = [stage_kernels.update(stage, dtypes, ndim)] if _is_update(stage) else []
    for domain in () if _is_update(stage) else written_domains(stage):
        sources.append(stage_kernels.reduction(stage, dtypes, ndim, domain))
        sources += [] if domain is stage.domain else [stage_kernels.join(stage, ndim, domain)]
    return [jit.load(map_kernel.scalar_stage(stage.graph), one_warp=True), *map(jit.load, sources)]


@lru_cache(CACHE_SIZE // 8)
def _layout(program: Schedule, has_axes: bool, given: tuple[Shape, ...]) -> _Layout:
    # Without rows or columns the order of the elements is free, and one kernel serves any number of dimensions.
    ndim = max(len(shape.sizes) for shape in given) if has_axes else 1
    shapes = [_padded(own, ndim) if has_axes else Shape((own.count_of(Domain.ELEMENT),), (1,), ()) for own in given]
    starts, length, constants = [], 0, array("d")
    for shape in shapes:
        own, size = lay_out(program, shape, partial(_parts_of, shape))
        starts.append({node: length + start for node, start in own.items()})
        length += size

    def locate(entry: int, temporary: Temporary, is_written: bool) -> tuple[int, int]:
        if temporary.op is Op.SIZE:
            constants.append(given[entry].value_of(temporary))
            return _CONSTANTS, len(constants) - 1
        if temporary.op is Op.TOTAL:
            return (_TERMS if is_written else _TOTALS), int(temporary.label) + is_written * entry * Limit.MAX_TOTALS
        return _WORKSPACE, starts[entry][temporary.node]

    axes = [[*shape.sizes, *shape.strides] for shape in shapes]
    axes = [[*own, *chain.from_iterable(map(divisor_words, own))] for own in axes]
    tables = []
    for stage in program.sweeps:
        rows, blocks = [], [0] * 2 * len(written_domains(stage))
        for entry, shape in enumerate(shapes):
            places = [locate(entry, temporary, is_written) for _, temporary, is_written in stage.accesses()]
            rows.append([*(8 * offset for _, offset in places), *axes[entry], *blocks, 0])
            blocks = [before + own for before, own in zip(blocks, _blocks_of(shape, stage), strict=True)]
        has_kernel = [used for domain in written_domains(stage) for used in (True, domain is not stage.domain)]
        launched = [count for count, used in zip(blocks, has_kernel, strict=True) if used]
        tables.append(_Table(torch.tensor(rows, device="cpu"), [buffer for buffer, _ in places], launched))
    return _Layout(ndim, shapes, tables, starts, length, constants.tobytes())


def _padded(shape: Shape, ndim: int) -> Shape:
    ones = (1,) * (ndim - len(shape.sizes))
    return shape._replace(sizes=shape.sizes + ones, strides=shape.strides + ones)


def _parts_in(shape: Shape, stage: Sweep, domain: Domain) -> int:
    return max(-(-shape.count_of(stage.domain.without(domain)) // Tiling.of(stage, domain).span), 1)


def _parts_of(shape: Shape, stage: Sweep, temporary: Temporary) -> int:
    return _parts_in(shape, stage, temporary.domain) if temporary.op in REDUCTIONS else 0


def _blocks_of(shape: Shape, stage: Sweep) -> list[int]:
    """Returns an entry's programs in the two kernels of each domain that a stage writes. There is at least one."""
    blocks = []
    for domain in written_domains(stage):
        tiles = max(-(-shape.count_of(domain) // Tiling.of(stage, domain).results), 1)
        blocks += [tiles * _parts_in(shape, stage, domain), tiles]
    return blocks
