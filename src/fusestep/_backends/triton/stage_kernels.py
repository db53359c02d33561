"""Lowers a stage to kernels. Each result is computed by one program in a fixed order, so there are no atomics."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from fusestep._backends.dtypes import working_dtype
from fusestep._backends.triton import map_kernel
from fusestep._backends.triton.emitter import TILE, TYPES, Emitter, Place
from fusestep._backends.triton.table import BLOCK
from fusestep._compiler.ir import REDUCTIONS, Domain, Op
from fusestep._compiler.schedule import Sweep
from fusestep._native import Limit, Word

_SQUARE = 32  # a tile's side, so that reading is coalesced whichever way it reduces


class Columns(NamedTuple):
    """Where a stage's table has the words that follow its pointers."""

    sizes: int  # one for each dimension, last first
    strides: int
    divisors: int  # two words from `divisor_words` for each size, and then for each stride
    first_blocks: int  # for each domain that it writes: that of its kernel, and that of the join

    @staticmethod
    def of(stage: Sweep, ndim: int) -> "Columns":
        sizes = Word.POINTERS + len(stage.graph.operands)
        return Columns(sizes, sizes + ndim, sizes + 2 * ndim, sizes + 6 * ndim)


def divisor_words(divisor: int) -> tuple[int, int]:
    """Returns a signed multiplier and a shift that divide any number below 2**63. A divisor of 0 counts as 1.

    A GPU has no instruction for 64-bit division, and the subroutine for it is slow and can spill registers.
    """
    divisor = max(divisor, 1)
    shift = (divisor - 1).bit_length()
    multiplier = (1 << 64 + shift) // divisor + 1  # its 65th bit is always set, and is left out
    return (multiplier + 2**63) % 2**64 - 2**63, shift


class Tiling(NamedTuple):
    """How the programs of a kernel share out its results, and the elements that each result reduces."""

    results: int
    elements: int

    @staticmethod
    def of(stage: Sweep, domain: Domain) -> "Tiling":
        if domain is stage.domain:
            return Tiling(TILE // 4, 1)
        return Tiling(1, TILE) if domain is Domain.TENSOR else Tiling(_SQUARE, _SQUARE)

    @property
    def span(self) -> int:
        """How many of a result's elements one program reduces. The others go into further partial results."""
        return BLOCK // self.results


def written_domains(stage: Sweep) -> dict[Domain, list[int]]:
    """Returns the positions of a stage's outputs, by the domain in which they end up."""
    domains = {position: temporary.domain for position, temporary, _ in stage.accesses()}
    found: dict[Domain, list[int]] = {}
    for position, _ in stage.graph.element_outputs:
        found.setdefault(domains.get(position, stage.domain), []).append(position)
    return found


def update(stage: Sweep, dtypes: Sequence[torch.dtype], ndim: int) -> str:
    """Returns the source of the kernel that writes an entry's elements. It is a map that gathers its temporaries."""

    def gather(e: Emitter, position: int, domain: Domain, tile: Place) -> Place:
        axes = _Axes(e, stage, ndim)
        offset = e.let(f"at + {tile.lanes}")
        indices = {axis: axes.index_at(offset, axis) for axis in axes.of(domain)}
        return _place(e, position, torch.float64, axes.offset(domain, indices), tile.mask)

    repeated = {at: own.domain for at, own, _ in stage.accesses() if own.domain is not Domain.TENSOR}
    return map_kernel.element_stage(
        stage.graph, dtypes, {at: partial(gather, position=at, domain=domain) for at, domain in repeated.items()}
    )


def reduction(stage: Sweep, dtypes: Sequence[torch.dtype], ndim: int, domain: Domain) -> str:
    """Returns the source of the kernel that gives a stage's outputs in one domain, or partial results of them."""
    graph, tiling, positions = stage.graph, Tiling.of(stage, domain), written_domains(stage)[domain]
    e = Emitter("fusestep_reduce", "rows", "entries", "stride", "blocks", "uniforms")
    axes = _find_results(e, stage, ndim, domain, 0, tiling.results)
    working = working_dtype(dtypes[position] for position in graph.operands_in(Domain.ELEMENT))
    uniforms = map_kernel.load_uniforms(e, graph, working)
    temporaries = {position: temporary for position, temporary, _ in stage.accesses()}
    ops = {at: temporaries[at].op for at in positions if at in temporaries and temporaries[at].op in REDUCTIONS}
    tile = [tiling.results, tiling.elements]
    totals = {position: _identity(e, op, tile) for position, op in ops.items()}
    kept = axes.split("result[:, None]", axes.of(domain))

    e.write(f"at = part * {tiling.span}", f"end = tl.minimum(length, at + {tiling.span})")
    with e.within("while at < end"):
        element = e.let(f"at + tl.arange(0, {tiling.elements})[None, :]")
        mask = e.let(f"(result[:, None] < count) & ({element} < end)")
        indices = kept | axes.split(element, axes.of(stage.domain.without(domain)))
        offset = e.let(f"{axes.offset(stage.domain, indices)} + tl.full({tile}, 0, tl.int64)")

        def place_of(position: int) -> Place:
            if graph.operands[position].domain is Domain.BLOCK:
                return _place(e, position, dtypes[position], f"{offset} // {Limit.CODE_BLOCK}", mask)
            if position not in temporaries:
                return _place(e, position, dtypes[position], offset, mask)
            own = f"{axes.offset(temporaries[position].domain, indices)} + 0 * {offset}"
            return _place(e, position, torch.float64, own, mask)

        values = map_kernel.compute(e, graph, working, uniforms, place_of, f"{offset}.to(tl.int32)")
        for position, index in graph.element_outputs:
            if position in ops:
                term = e.let(f"tl.where({mask}, {values[index]}.to(tl.float64), {_identity(e, ops[position], tile)})")
                _accumulate(e, ops[position], totals[position], term)
            elif position in positions:
                e.store(place_of(position), values[index])
        e.write(f"at += {tiling.elements}")
    for position, op in ops.items():
        e.store(
            _place(e, position, torch.float64, "part * count + result", "result < count"),
            _fold(e, op, totals[position]),
        )
    return str(e)


def join(stage: Sweep, ndim: int, domain: Domain) -> str:
    """Returns the source of the kernel that reduces that kernel's partial results into the first of them."""
    tiling = Tiling.of(stage, domain)
    e = Emitter("fusestep_join", "rows", "entries", "stride", "blocks", "uniforms")
    _find_results(e, stage, ndim, domain, 1, tiling.results)
    e.write(f"parts = tl.maximum((length + {tiling.span - 1}) // {tiling.span}, 1)")
    for position, temporary, is_written in stage.accesses():
        if is_written and temporary.domain is domain:
            op = Op.AMAX if temporary.op is Op.AMAX else Op.SUM
            total = _identity(e, op, list(tiling))
            e.write("at = tl.full([], 0, tl.int64)")
            with e.within("while at < parts"):
                part = e.let(f"at + tl.arange(0, {tiling.elements})[None, :]")
                mask = e.let(f"(result[:, None] < count) & ({part} < parts)")
                own = e.load(
                    _place(e, position, torch.float64, f"{part} * count + result[:, None]", mask), torch.float64
                )
                _accumulate(e, op, total, e.let(f"tl.where({mask}, {own}, {_identity(e, op, list(tiling))})"))
                e.write(f"at += {tiling.elements}")
            e.store(_place(e, position, torch.float64, "result", "result < count"), _fold(e, op, total))
    return str(e)


class _Axes:
    """Emits arithmetic on the sizes and strides of the program's entry."""

    def __init__(self, e: Emitter, stage: Sweep, ndim: int) -> None:
        columns, self.e = Columns.of(stage, ndim), e
        self.sizes = [e.let(f"tl.load(entry + {columns.sizes + axis})") for axis in range(ndim)]
        self.strides = [e.let(f"tl.load(entry + {columns.strides + axis})") for axis in range(ndim)]
        words = [e.let(f"tl.load(entry + {columns.divisors + word})") for word in range(4 * ndim)]
        divisors = list(zip(words[::2], words[1::2], strict=True))
        self._by_size, self._by_stride = divisors[:ndim], divisors[ndim:]

    def of(self, domain: int) -> list[int]:
        return [axis for axis in range(len(self.sizes)) if domain >> axis & 1]

    def count(self, axes: list[int]) -> str:
        return " * ".join(["tl.full([], 1, tl.int64)", *(self.sizes[axis] for axis in axes)])

    def split(self, number: str, axes: list[int]) -> dict[int, str]:
        """Returns the index along each axis, of the value with some number among theirs."""
        indices = {}
        for axis in axes[:-1]:
            number, indices[axis] = self._divmod(number, axis)
        return indices | dict.fromkeys(axes[-1:], number)

    def index_at(self, offset: str, axis: int) -> str:
        """Returns the index along an axis, of the element at some offset in memory."""
        return self._divmod(self._quotient(offset, *self._by_stride[axis]), axis)[1]

    def _divmod(self, number: str, axis: int) -> tuple[str, str]:
        quotient = self._quotient(number, *self._by_size[axis])
        return quotient, self.e.let(f"{number} - {quotient} * {self.sizes[axis]}")

    def _quotient(self, number: str, multiplier: str, shift: str) -> str:
        number, multiplier, shift = (f"{x}.to(tl.uint64, bitcast=True)" for x in (number, multiplier, shift))
        return self.e.let(f"((tl.umulhi({number}, {multiplier}) + {number}) >> {shift}).to(tl.int64, bitcast=True)")

    def offset(self, domain: Domain, indices: dict[int, str]) -> str:
        """Returns where a domain has the value at some indices."""
        axes = self.of(domain)
        strides = self.strides if domain is Domain.ELEMENT else [self.count(axes[:at]) for at in range(len(axes))]
        return " + ".join(["0", *(f"{indices[axis]} * {stride}" for axis, stride in zip(axes, strides, strict=True))])


def _find_results(e: Emitter, stage: Sweep, ndim: int, domain: Domain, kernel: int, width: int) -> _Axes:
    """Gives a program its `entry`, its `result`s among `count`, and its `part` of the `length` that each reduces."""
    column = Columns.of(stage, ndim).first_blocks + 2 * list(written_domains(stage)).index(domain) + kernel
    e.write(f"table = rows + {column - Word.FIRST_BLOCK}")
    e.find_block()
    e.write(f"own = (block - tl.load(entry + {Word.FIRST_BLOCK})).to(tl.int32)", "entry = rows + index * stride")
    axes = _Axes(e, stage, ndim)
    e.write(
        f"count = {axes.count(axes.of(domain))}",
        f"length = {axes.count(axes.of(stage.domain.without(domain)))}",
        f"tiles = tl.maximum((count + {width - 1}) // {width}, 1).to(tl.int32)",  # each has a program
        "part = (own // tiles).to(tl.int64)",
        f"result = (own % tiles).to(tl.int64) * {width} + tl.arange(0, {width})",
    )
    return axes


def _place(e: Emitter, position: int, dtype: torch.dtype, offsets: str, mask: str) -> Place:
    first = f"tl.load(entry + {Word.POINTERS + position}).to(tl.pointer_type({TYPES[dtype]}))"
    return Place(e.let(f"{first} + ({offsets})"), dtype, mask)


def _identity(e: Emitter, op: Op, shape: list[int]) -> str:
    return e.constant(-math.inf if op is Op.AMAX else 0.0, shape)


def _accumulate(e: Emitter, op: Op, total: str, term: str) -> None:
    term = e.apply(Op.MUL, torch.float64, term, term) if op is Op.SUM_SQUARES else term
    e.write(f"{total} = {e.apply(Op.MAXIMUM if op is Op.AMAX else Op.ADD, torch.float64, total, term)}")


def _fold(e: Emitter, op: Op, total: str) -> str:
    if op is not Op.AMAX:
        return e.let(f"tl.sum({total}, 1)")
    nans = e.let(f"tl.sum(tl.where({total} != {total}, {total}, 0.0), 1)")  # which `tl.max` would drop
    return e.let(f"tl.where({nans} != {nans}, {nans}, tl.max({total}, 1))")
