"""Compiles schedules for _native/csrc/sweeps.c, which fits them to each entry's sizes as it runs them.

A compiled schedule depends on the order of an entry's dimensions in memory, but not on their sizes, unless the
innermost is very short. It names each size as a bit mask of the dimensions whose sizes are to be multiplied.
"""

import struct
from array import array
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._backends import llvm
from fusestep._backends.counters import counts
from fusestep._backends.dtypes import working_dtype
from fusestep._backends.llvm.blocks import uses_blocks
from fusestep._backends.llvm.loops import accesses_in_loops, loops_of
from fusestep._compiler.ir import CACHE_SIZE, REDUCTIONS, Domain, Graph, Op
from fusestep._compiler.passes.scaling import with_passes
from fusestep._compiler.schedule import Schedule, Sweep, Temporary, schedule, schedule_terms, without_unit_axes
from fusestep._native import Limit, Number, Plan, real_dtypes
from fusestep._native._C import Access, HostStage

_ALL_AXES = (1 << Limit.MAX_DIMS) - 1

# The structures of csrc/sweeps.c. "0Q" pads as C does.
_SCHEDULE = struct.Struct("3i0Q")
_SWEEP = struct.Struct(f"PPQ7i{12 * Limit.MAX_TEMPORARIES}s{Limit.MAX_DIMS * (1 + Limit.MAX_TEMPORARIES)}s0Q")


class _Compiled(NamedTuple):
    encoded: bytearray
    schedule: Schedule
    slots: dict[int, int]  # the number of each temporary in a workspace, by its node
    kernels: list[Any]  # the code at the addresses in `encoded`, which a cache may drop or replace at any time


class Sweeps:
    """The schedules of a plan's entries on the host. Making it compiles them."""

    def __init__(
        self, plan: Plan, host: int, passes: int, shared: tuple[Number, ...], of_terms: bool, wholes: Any
    ) -> None:
        self.plan, self.shared = plan, shared
        self.positions, self.compiled = plan.scheduled(host, partial(compile_for, passes, of_terms, wholes is not None))
        self.terms = torch.zeros(len(self.compiled), Limit.MAX_TOTALS, dtype=float, device="cpu") if of_terms else None  # type: ignore[call-overload]
        self.shards: list[tuple[bytearray, bytes]] | None = None
        if wholes is not None:  # the sweeps run one at a time, so each entry needs a workspace that lasts
            self.shards = [(bytearray(), array("q", [len(wholes[at]), *wholes[at]]).tobytes()) for at in self.positions]

    @property
    def schedules(self) -> list[Schedule]:
        return [compiled.schedule for compiled in self.compiled]

    def run(self, number: int | None, totals: Tensor | None) -> None:
        numbers = () if totals is None else tuple(totals.tolist())
        kind, terms = (HostStage.SWEEPS, 0) if self.terms is None else (HostStage.TERMS, self.terms.data_ptr())
        stage = kind, self.compiled, numbers, terms, self.shards, -1 if number is None else number
        self.plan.run((stage,), self.shared)
        if not number:
            counts["cpu kernel norm" if terms else "cpu kernel"] += len(self.compiled)

    def values_of(self, index: int, temporary: Temporary) -> Tensor:
        assert self.shards
        workspace, slot = self.shards[index][0], self.compiled[index].slots[temporary.node]
        start, count = memoryview(workspace).cast("q")[2 * slot : 2 * slot + 2]
        return torch.frombuffer(workspace, dtype=torch.float64)[start : start + count]


@lru_cache(8 * CACHE_SIZE)
def compile_for(
    passes: int, of_terms: bool, is_sharded: bool, graph: Graph, codes: bytes, order: bytes, width: int
) -> _Compiled:
    """Returns the schedule for the entries that `Plan.scheduled` describes alike."""
    graph = with_passes(graph, passes)
    # State for rows is contiguous, so it can only pass for elements that are. Ranks must all have the same sweeps.
    if list(order) == sorted(order) and not is_sharded:
        graph = without_unit_axes(graph, _ALL_AXES - sum(1 << axis for axis in order))
    scheduled = (schedule_terms if of_terms else schedule)(graph)
    slots: dict[int, int] = {}
    working = working_dtype(real_dtypes(codes)[position] for position in graph.operands_in(Domain.ELEMENT))
    in_float32 = _read_only_by_elements(scheduled) if working is torch.float32 else ()
    sweeps, kernels, is_backward = [], [], True
    for sweep in scheduled.sweeps:
        is_backward ^= sweep.domain is Domain.ELEMENT  # each pass begins with what the last one left in the cache
        dims = _merged_axes(sweep, order)
        is_unrolled = len(dims) > 1 and dims[0] == 1 << order[0] and not uses_blocks(sweep.graph)
        loops, extents = loops_of(sweep, dims, width if is_unrolled else 0, in_float32)
        kernels.append(llvm.map_kernel_for(sweep.graph, 0, codes, False, loops))
        accesses = [struct.pack("3i", *_access(temporary, writes, slots)) for _, temporary, writes in sweep.accesses()]
        scalar_outputs = sum(1 << position for position, _ in sweep.graph.scalar_outputs)
        unit = Limit.CODE_BLOCK if len(dims) == 1 or uses_blocks(sweep.graph) else 1
        chunking = bool(sweep.graph.element_outputs), sum(dims), dims[-1], unit, is_backward
        lists = len(accesses), len(extents), b"".join(accesses), extents
        sweeps.append(_SWEEP.pack(*kernels[-1][:2], scalar_outputs, *chunking, *lists))
    head = _SCHEDULE.pack(len(slots), max(kernel[2] for kernel in kernels), len(sweeps))
    return _Compiled(bytearray().join([head, *sweeps]), scheduled, slots, kernels)


def _read_only_by_elements(scheduled: Schedule) -> set[int]:
    """Returns the nodes of the temporaries that can be rounded once, as they are stored, and not at each element."""
    accesses = [(sweep, *access[1:]) for sweep in scheduled.sweeps for access in accesses_in_loops(sweep)]
    wide = {x.node for sweep, x, is_written in accesses if not is_written and sweep.domain is not Domain.ELEMENT}
    return {x.node for _, x, _ in accesses if x.op not in REDUCTIONS} - wide


def _access(temporary: Temporary, is_written: bool, slots: dict[int, int]) -> tuple[int, int, int]:
    """Returns how a sweep gets at a temporary, which one it is, and the dimensions along which it varies."""
    if temporary.op is Op.SIZE:
        return Access.CONSTANT, 0, int(temporary.label, 16)
    if temporary.op is Op.TOTAL:
        return Access.TERM if is_written else Access.TOTAL, int(temporary.label), 0
    if not is_written:
        kind = Access.SCALAR if temporary.domain is Domain.TENSOR else Access.READ
    else:
        kind = Access.MAXIMUM if temporary.op is Op.AMAX else Access.SUM if temporary.op in REDUCTIONS else Access.WRITE
    return kind, slots.setdefault(temporary.node, len(slots)), temporary.domain


def _merged_axes(sweep: Sweep, order: bytes) -> list[int]:
    """Returns the dimensions of each loop, innermost first. Neighbours share a loop if every temporary allows it."""
    bits = [1 << axis for axis in order if sweep.domain >> axis & 1]
    domains = [int(temporary.domain) & sum(bits) for _, temporary, _ in accesses_in_loops(sweep)]

    def follows(inner: int, outer: int, domain: int) -> bool:
        is_next = inner < outer and domain & (2 * outer - inner) == inner | outer
        return is_next or not domain & (inner | outer)

    dims, last = list[int](), 0
    for bit in bits if sweep.domain is Domain.ELEMENT else sorted(bits):
        if dims and all(follows(last, bit, domain) for domain in domains):
            dims[-1] |= bit
        else:
            dims.append(bit)
        last = bit
    return dims or [0]
