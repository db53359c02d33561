"""The nested loops of a sweep's kernel, and its temporaries: values for each row or column, and accumulators.

The innermost loop goes over a *run* of consecutive elements. A reduction stays in registers across the inner loops
along which its result does not vary. All sums are in float64, in an order that depends on the shape alone.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from fusestep._backends.llvm.blocks import uses_blocks
from fusestep._backends.llvm.emitter import F32, F64, I32, I64, Emitter, lanes_of, like, vector
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.ir import REDUCTIONS, Domain, Graph, Op, Operand, Role
from fusestep._compiler.schedule import Sweep, Temporary


class Indexing(NamedTuple):
    """How the loops go through one temporary."""

    position: int  # among the operands
    op: Op | None  # LOAD if the sweep reads it, the reduction that makes it, or None if it is simply stored
    varies: tuple[bool, ...]  # along each loop, innermost first
    is_contiguous: bool  # along a run
    is_float32: bool  # or else float64


class Loops(NamedTuple):
    """All that a kernel knows of a shape when it is compiled.

    At run time, the pointer after its last operand gives each loop's length, and then each temporary's stride along
    each loop. A single loop needs none of those.
    """

    depth: int
    width: int  # the length of a run if that is short enough to be unrolled, and else 0
    is_wide: bool  # whether the arithmetic is in float64 whatever the tensors are, as it is for rows and columns
    temporaries: tuple[Indexing, ...]


def accesses_in_loops(sweep: Sweep) -> list[tuple[int, Temporary, bool]]:
    """Returns those of a sweep's accesses that are made for each element."""
    return [access for access in sweep.accesses() if sweep.graph.operands[access[0]].domain is Domain.ELEMENT]


def loops_of(sweep: Sweep, dims: list[int], width: int, in_float32: Container[int] = ()) -> tuple[Loops, bytes]:
    """Returns the loops along some dimensions, and the lengths and strides that their kernel is to be given.

    A dimension, a length and a stride are each a bit mask of the axes whose sizes are to be multiplied.
    `in_float32` has the nodes of the temporaries that are not float64.
    """
    temporaries, extents = [], list(dims)
    for position, temporary, is_written in accesses_in_loops(sweep):
        domain = int(temporary.domain) & sum(dims)
        strides = [domain & (dim & -dim) - 1 for dim in dims]  # a temporary is contiguous
        op = Op.LOAD if not is_written else temporary.op if temporary.op in REDUCTIONS else None
        varies = tuple(bool(domain & dim) for dim in dims)
        temporaries.append(Indexing(position, op, varies, not strides[0], temporary.node in in_float32))
        extents += strides
    return Loops(len(dims), width, sweep.domain is not Domain.ELEMENT, tuple(temporaries)), bytes(extents)


def sum_of_powers(order: float | None) -> tuple[Graph, Loops]:
    """Returns the sweep that sums `|x| ** order`, or finds the largest `|x|`. An order of None is its one uniform."""
    tracer, elements, result = Tracer(), Operand(Role.TENSOR), Operand(Role.TENSOR, "result")
    x, op = tracer.load(elements), {2: Op.SUM_SQUARES, math.inf: Op.AMAX}.get(order or 1, Op.SUM)
    term = x if order == 2 else abs(x) if order else abs(x) ** tracer.scalar("order")
    loops = Loops(1, 0, not order, (Indexing(1, op, (False,), True, False),))
    return tracer.graph([elements, result], ["order"], {result: term}), loops


class Nest:
    """Emits a kernel's loops."""

    def __init__(self, e: Emitter, graph: Graph, loops: Loops, pointers: list[Any], widths: Sequence[int]) -> None:
        """`widths` are the lanes of the vectors that cover a run."""
        self.e, self.loops, self.is_flat = e, loops, uses_blocks(graph)  # then all elements are one run
        # A loop that takes roots is short of registers, and has the time to add a vector's halves one after the other.
        takes_roots = any(node.op is Op.SQRT for _, node in graph.nodes_in(Domain.ELEMENT))
        self.sum_lanes = widths[0] // 2 if takes_roots else widths[0]
        self.pieces = list(_pieces(loops.width, widths[0])) if loops.width else [(0, lanes) for lanes in widths]
        self.run_start: Any = None  # the index of the present run's first element
        self.piece_start = 0  # within an unrolled run
        count = loops.depth * (1 + len(loops.temporaries))
        numbers = [e.item(pointers[-1], I64, at) if loops.depth > 1 else I64(1) for at in range(count)]
        self.lengths, *strides = (numbers[at : at + loops.depth] for at in range(0, count, loops.depth))
        self.lengths[0] = I64(loops.width) if loops.width else self.lengths[0]
        self.element_strides = list(accumulate(self.lengths[:-1], e.mul, initial=I64(1)))
        self.streams = {
            indexing.position: _Temporary(self, indexing, pointers[indexing.position], steps)
            for indexing, steps in zip(loops.temporaries, strides, strict=True)
        }

    def emit(self, begin: Any, end: Any, run: Callable[[Any, Any], Any], one: Callable[[int, Any], Any]) -> None:
        """Emits the loops from one element to another, which are whole steps of the outermost loop apart.

        `run(begin, end)` emits the work on a run, and `one(lanes, at)` that on one vector.
        """
        e, streams = self.e, self.streams.values()

        def loop(dim: int, first: Any, low: Any, high: Any, addresses: list[Any]) -> None:
            def step(index: Any) -> None:
                moved = [stream.moved(address, dim, index) for stream, address in zip(streams, addresses, strict=True)]
                at = e.add(first, e.mul(index, self.element_strides[dim]))
                loop(dim - 1, at, I64(0), self.lengths[dim - 1], moved)

            with self._inside(dim, addresses):
                self.run_start = first
                if dim:
                    e.loop(low, high, 1, step)
                elif not self.loops.width:
                    run(e.add(first, low), e.add(first, high))
                else:
                    for start, lanes in self.pieces:
                        self.piece_start = start
                        one(lanes, e.add(first, I64(start)))

        outermost = 0 if self.is_flat else self.loops.depth - 1
        low, high = (e.udiv(at, self.element_strides[outermost]) for at in (begin, end))
        loop(outermost, I64(0), low, high, [stream.base for stream in streams])

    @contextmanager
    def _inside(self, dim: int, addresses: list[Any]) -> Iterator[None]:
        pairs = list(zip(self.streams.values(), addresses, strict=True))
        for stream, address in pairs:
            stream.enter(dim, address)
        yield
        for stream, address in pairs:
            stream.leave(dim, address)


def _pieces(width: int, lanes: int) -> Iterator[tuple[int, int]]:
    """Yields the start and the lanes of each vector of an unrolled run."""
    start = 0
    while start < width:
        lanes = min(lanes, 1 << (width - start).bit_length() - 1)
        yield start, lanes
        start += lanes


class _Temporary:
    """Has the `load` and `store` of a `Stream`, with the index of an element. A reduction's `store` accumulates."""

    def __init__(self, nest: Nest, indexing: Indexing, base: Any, strides: list[Any]) -> None:
        self.nest, self.e, self.base, self.strides = nest, nest.e, base, strides
        _, self.op, self.varies, self.is_contiguous, is_float32 = indexing
        self.stored = F32 if is_float32 else F64
        self.join = partial(self.e.apply, Op.MAXIMUM if self.op is Op.AMAX else Op.ADD)
        self.is_scattered = nest.is_flat and any(self.varies)
        # The number of inner loops across which it keeps its place. An unrolled run is no loop.
        moves = [self.varies[0] and not nest.loops.width, *self.varies[1:]]
        still = 0 if self.is_scattered else 1 if nest.is_flat else len(list(takewhile(lambda x: not x, moves)))
        self.held = still if self.op in REDUCTIONS else 0
        keys = dict.fromkeys(self._key(*piece) for piece in nest.pieces if self.held)
        self.accumulators = {key: self.e.variable(vector(F64, key[1])) for key in keys}

    def _key(self, start: int, lanes: int) -> tuple[int, int]:
        return (start, lanes) if self.varies[0] else (0, min(lanes, self.nest.sum_lanes))

    def moved(self, address: Any, dim: int, steps: Any) -> Any:
        """Returns an address some steps further along a loop."""
        if not self.varies[dim]:
            return address
        is_unit = self.is_contiguous and not dim
        return self.e.at(address, self.stored, steps if is_unit else self.e.mul(steps, self.strides[dim]))

    def enter(self, dim: int, address: Any) -> None:
        """Emits what comes before the loop along a dimension."""
        self.address = address
        if not dim and self.op is Op.LOAD and not self.varies[0]:
            self.single = self.e.load(address, typ=self.stored)
        for (_, lanes), accumulator in self.accumulators.items() if dim + 1 == self.held else ():
            # Adding to -0 changes nothing, so LLVM leaves that out.
            self.e.store(self.e.splat(F64(-math.inf if self.op is Op.AMAX else -0.0), lanes), accumulator)

    def leave(self, dim: int, address: Any) -> None:
        """Emits what follows that loop."""
        if dim + 1 != self.held:
            return
        e, total = self.e, None
        for (start, lanes), accumulator in self.accumulators.items():
            part = e.load(accumulator, typ=vector(F64, lanes))
            if self.varies[0]:
                self._write(self.moved(address, 0, I64(start)), part)
            else:  # each is narrower than the one before
                total = part if total is None else self.join(e.fold(total, self.join, lanes), part)
        if total is not None:
            self._write(address, total)

    def load(self, at: Any, lanes: int, element: Any) -> Any:
        e = self.e

        def one_lane(lane: Any, values: Any) -> Any:
            return [e.insert_element(values, self._read(self._address_of(e.add(at, lane)), 1), lane)]

        if not self.is_scattered and not self.varies[0]:
            return e.splat(e.convert(self.single, element), lanes)
        if not self.is_scattered or lanes == 1:
            return e.convert(self._read(self._address_of(at), lanes), element)
        values = e.either(
            self._is_in_one_run(at, lanes),
            lambda: self._read(self._address_of(at), lanes),
            lambda: e.loop(I64(0), I64(lanes), 1, one_lane, vector(self.stored, lanes)(None))[1],
        )
        return e.convert(values, element)

    def store(self, at: Any, value: Any, is_bfloat16: bool) -> None:
        e, lanes, wide = self.e, lanes_of(value), self.e.convert(value, self.stored)
        terms = e.fmul(wide, wide) if self.op is Op.SUM_SQUARES else wide

        def one_lane(lane: Any) -> None:
            self._write(self._address_of(e.add(at, lane)), e.extract_element(terms, lane))

        if self.held:
            _, width = key = self._key(self.nest.piece_start, lanes)
            total = e.load(self.accumulators[key], typ=vector(F64, width))
            # The square of a float32 is exact in float64, so fusing cannot change a bit.
            is_exact = self.op is Op.SUM_SQUARES and value.type == like(value, F32)
            for first in range(0, lanes, width):
                x, term = (
                    e.pick(both, range(first, first + width)) if width < lanes else both for both in (wide, terms)
                )
                total = e.intrinsic("fmuladd", x, x, total) if is_exact else self.join(total, term)
            e.store(total, self.accumulators[key])
        elif not self.is_scattered or lanes == 1:
            self._write(self._address_of(at), terms)
        else:
            with e.if_else(self._is_in_one_run(at, lanes)) as (together, apart):
                with together:
                    self._write(self._address_of(at), terms)
                with apart:
                    e.loop(I64(0), I64(lanes), 1, one_lane)

    def _is_in_one_run(self, at: Any, lanes: int) -> Any:
        e, length = self.e, self.nest.lengths[0]
        return e.icmp_signed("<=", e.add(e.urem(at, length), I64(lanes)), length)

    def _address_of(self, at: Any) -> Any:
        """Emits the address of an element's value. Without nested loops, that takes divisions."""
        e, address = self.e, self.base
        if not self.is_scattered:
            return self.moved(self.address, 0, e.sub(at, self.nest.run_start))
        for dim, length in enumerate(self.nest.lengths[:-1]):
            address, at = self.moved(address, dim, e.urem(at, length)), e.udiv(at, length)
        return self.moved(address, len(self.varies) - 1, at)

    def _read(self, address: Any, lanes: int) -> Any:
        e = self.e
        if lanes == 1 or not self.varies[0]:
            return e.splat(e.load(address, typ=self.stored), lanes)
        if self.is_contiguous:
            return e.load(address, typ=vector(self.stored, lanes), align=4)
        values = vector(self.stored, lanes)(None)
        for lane in range(lanes):
            values = e.insert_element(values, e.load(self.moved(address, 0, I64(lane)), typ=self.stored), I32(lane))
        return values

    def _write(self, address: Any, values: Any) -> None:
        """Stores some values of one run, or joins a reduction's with those in memory."""
        e = self.e
        values = values if self.varies[0] else e.fold(values, self.join)
        lanes = lanes_of(values)
        if self.op in REDUCTIONS:
            values = self.join(self._read(address, lanes), values)
        if lanes == 1 or self.is_contiguous:
            e.store(values, address, align=4)
            return
        for lane in range(lanes):
            e.store(e.extract_element(values, I32(lane)), self.moved(address, 0, I64(lane)))
