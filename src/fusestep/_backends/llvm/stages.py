"""Lays out a program for one shape, as _native/csrc/stages.c runs it. Its kernels know nothing of the shape."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._backends import llvm
from fusestep._backends.counters import counts
from fusestep._backends.dtypes import working_dtype
from fusestep._backends.llvm import jit, tile_kernel
from fusestep._backends.shapes import Shape, lay_out
from fusestep._compiler.ir import CACHE_SIZE, REDUCTIONS, Domain, Graph, Op
from fusestep._compiler.passes.scaling import with_passes
from fusestep._compiler.schedule import Program, Stage, Temporary, schedule, schedule_terms
from fusestep._native import _C, CODES, Limit, Number, Plan, real_dtypes
from fusestep._native._C import Access

_UNIT = 256  # chunks begin at multiples of this, as any stretch of a kernel does
_MOST_CHUNKS = 256
_ELEMENTS_A_PART = 64  # for each value that a chunk keeps to itself, it has at least so many elements


class _Layout(NamedTuple):
    encoded: bytearray
    program: Program
    shape: Shape
    starts: dict[int, int]
    length: int
    libraries: list[Any]  # the code at the addresses in `encoded`, which a cache may drop or replace at any time


class Stages:
    """The programs of a plan's entries on the host. Making it compiles them."""

    def __init__(
        self, plan: Plan, passes: int, shared: tuple[Number, ...], of_terms: bool, wholes: list[torch.Size] | None
    ) -> None:
        self.plan, self.shared = plan, shared
        self.positions, descriptions = plan.staged(0)
        if wholes is None:
            self.layouts = list(map(partial(_layout, passes, of_terms, None), descriptions))
        else:
            pairs = zip(self.positions, descriptions, strict=True)
            self.layouts = [_layout(passes, of_terms, wholes[position], own) for position, own in pairs]
        self.terms = torch.zeros(len(self.layouts), Limit.MAX_TOTALS, dtype=float, device="cpu") if of_terms else None  # type: ignore[call-overload]
        self.addresses: list[int] | None = None
        if wholes is not None:  # the stages run one at a time, so each entry needs a workspace that lasts
            *self.starts, length = accumulate((layout.length for layout in self.layouts), initial=0)
            self.workspace = torch.empty(length + 1, dtype=torch.float64, device="cpu")
            self.addresses = [self.workspace.data_ptr() + 8 * start for start in self.starts]

    @property
    def programs(self) -> list[Program]:
        return [layout.program for layout in self.layouts]

    def run(self, stage: int | None, totals: Tensor | None) -> None:
        numbers = () if totals is None else tuple(totals.tolist())
        terms = 0 if self.terms is None else self.terms.data_ptr()
        self.plan.run_stages(self.layouts, self.shared, numbers, terms, self.addresses, -1 if stage is None else stage)
        if not stage:
            counts["cpu kernel norm" if terms else "cpu kernel"] += len(self.layouts)

    def values_of(self, index: int, temporary: Temporary) -> Tensor:
        layout = self.layouts[index]
        start = self.starts[index] + layout.starts[temporary.node]
        return self.workspace[start : start + layout.shape.count_of(temporary.domain)]


@lru_cache(8 * CACHE_SIZE)
def _layout(passes: int, of_terms: bool, whole: torch.Size | None, description: tuple[Graph, bytes, bytes]) -> _Layout:
    graph, codes, words = description
    program, shape = (schedule_terms if of_terms else schedule)(with_passes(graph, passes)), Shape.decode(words, whole)
    starts, length = lay_out(program, shape, partial(_parts_of, shape))
    working = working_dtype(real_dtypes(bytes(codes[at] for at in graph.operands_in(Domain.ELEMENT))))
    stages, kernels, tiles = [], [], []

    def tile_address(op: Op | None, dtype: torch.dtype, stride: int | None) -> int:
        tiles.append(library := _tile_kernel(op, dtype, stride))
        return int(library["move"])

    for stage in program.stages:
        dtype = working if stage.domain is Domain.ELEMENT else torch.float64
        kernels.append(
            llvm.map_kernel_for(stage.graph, 0, codes + bytes([CODES[dtype]] * len(stage.temporaries)), False)
        )
        count = shape.count_of(stage.domain) if stage.graph.element_outputs else 0
        scalar_outputs = sum(1 << position for position, _ in stage.graph.scalar_outputs)
        accesses = tuple(
            _access(shape, stage, own, is_written, starts, dtype, tile_address)
            for _, own, is_written in stage.accesses()
        )
        sizes = count, _chunk_of(shape, stage), length, scalar_outputs
        stages.append((*kernels[-1][:2], *sizes, dtype.itemsize, accesses))
    length += max(result_count for _, _, result_count, *_ in kernels)
    return _Layout(_C.encode_program(length, tuple(stages)), program, shape, starts, length, kernels + tiles)


def _access(
    shape: Shape,
    stage: Stage,
    temporary: Temporary,
    is_written: bool,
    starts: dict[int, int],
    dtype: torch.dtype,
    tile_address: Callable[[Op | None, torch.dtype, int | None], int],
) -> tuple[Any, ...]:
    if temporary.op is Op.SIZE:
        return Access.CONSTANT, 0, 0, 0, shape.value_of(temporary), 0, 0, ()
    if temporary.op is Op.TOTAL:
        return Access.TERM if is_written else Access.TOTAL, int(temporary.label), 0, 0, 0.0, 0, 0, ()
    start, dims, op = starts[temporary.node], _dims(shape, stage, temporary), temporary.op
    if not is_written and temporary.domain is Domain.TENSOR:
        return Access.SCALAR, start, 0, 0, 0.0, 0, 0, ()
    stride = dims[0][1] if dims[0][1] < 2 else None
    if not is_written:
        return Access.REPEAT, start, 0, 0, 0.0, tile_address(Op.LOAD, dtype, stride), 0, dims
    if op not in REDUCTIONS:
        return Access.WRITE, start, 0, 0, 0.0, tile_address(None, dtype, 1), 0, dims
    join, identity = (op, -math.inf) if op is Op.AMAX else (Op.SUM, 0.0)
    kernels = tile_address(op, dtype, stride), tile_address(join, torch.float64, 1)
    size, parts = shape.count_of(temporary.domain), _parts_of(shape, stage, temporary)
    return Access.WRITE, start, size, parts, identity, *kernels, dims


@cache
def _tile_kernel(op: Op | None, dtype: torch.dtype, stride: int | None) -> Any:
    return jit.load(tile_kernel.build(op, dtype, stride), "move")


def _axes_in_memory(shape: Shape, stage: Stage) -> list[int]:
    """Returns the axes along which a stage's elements vary, innermost first."""
    axes = [axis for axis in shape.axes_of(stage.domain) if shape.sizes[axis] > 1]
    return sorted(axes, key=shape.strides_of(stage.domain).__getitem__)


def _dims(shape: Shape, stage: Stage, temporary: Temporary) -> tuple[tuple[int, int], ...]:
    """Returns each dimension's size and its stride in a temporary, innermost first. Neighbours merge where they can."""
    strides, dims = shape.strides_of(temporary.domain), list[tuple[int, int]]()
    for axis in _axes_in_memory(shape, stage):
        if dims and strides[axis] == math.prod(dims[-1]):
            dims[-1] = dims[-1][0] * shape.sizes[axis], dims[-1][1]
        else:
            dims.append((shape.sizes[axis], strides[axis]))
    return tuple(dims) or ((1, 0),)


def _is_split_by_chunks(shape: Shape, stage: Stage, temporary: Temporary) -> bool:
    """Returns whether a reduction keeps the outermost dimension, so that each chunk has other values to write."""
    return bool(temporary.domain >> _axes_in_memory(shape, stage)[-1] & 1)


def _chunk_of(shape: Shape, stage: Stage) -> int:
    """Returns how many of a stage's elements make a chunk. It depends on the shape alone."""
    count = shape.count_of(stage.domain)
    if count <= Limit.ONE_THREAD:
        return int(Limit.ONE_THREAD)
    unit, least = _UNIT, max(Limit.ONE_THREAD // 8, count // _MOST_CHUNKS)
    for _, temporary, is_written in stage.accesses():
        if is_written and temporary.op in REDUCTIONS and _is_split_by_chunks(shape, stage, temporary):
            unit = math.lcm(_UNIT, count // shape.sizes[_axes_in_memory(shape, stage)[-1]])
        elif is_written and temporary.op in REDUCTIONS:
            least = max(least, _ELEMENTS_A_PART * shape.count_of(temporary.domain))
    chunks = 1 << max(count // least, 1).bit_length() - 1  # a power of two divides evenly among most thread counts
    return math.ceil(count / chunks / unit) * unit


def _parts_of(shape: Shape, stage: Stage, temporary: Temporary) -> int:
    """Returns how many partial results a reduction has, and 0 for any other temporary."""
    if temporary.op not in REDUCTIONS:
        return 0
    chunks = math.ceil(shape.count_of(stage.domain) / _chunk_of(shape, stage))
    return 1 if chunks <= 1 or _is_split_by_chunks(shape, stage, temporary) else chunks
