"""Sums and maxima inside a kernel. Each result comes from one program, in a fixed order, so there are no atomics."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from fusestep._backends.triton.emitter import TILE, TYPES, Emitter, Place
from fusestep._backends.triton.table import BLOCK
from fusestep._compiler.ir import Domain, Op
from fusestep._native import Word


class Accumulator:
    """A running result for each lane of a tile. Sums are in float64, and maxima in the terms' dtype."""

    def __init__(self, e: Emitter, op: Op, shape: Sequence[int], working: torch.dtype) -> None:
        self.e, self.op, self.axis = e, op, len(shape) - 1
        self.dtype = working if op is Op.AMAX else torch.float64
        self.identity = e.let(f"{e.constant(-math.inf if op is Op.AMAX else 0.0, shape)}.to({TYPES[working]})")
        self.lanes = e.let(f"{self.identity}.to({TYPES[self.dtype]})")

    def add(self, terms: str, mask: str) -> None:
        terms = f"tl.where({mask}, {terms}, {self.identity})" if mask else terms
        terms = self.e.let(f"{terms}.to({TYPES[self.dtype]})")
        if self.op is Op.AMAX:
            self.e.write(f"{self.lanes} = {self.e.apply(Op.MAXIMUM, self.dtype, self.lanes, terms)}")
        else:
            self.e.write(
                f"{self.lanes} += {terms} * {terms}" if self.op is Op.SUM_SQUARES else f"{self.lanes} += {terms}"
            )

    def result(self) -> str:
        """Emits the float64 reduction along the tile's last axis."""
        lanes, axis = self.lanes, self.axis
        if self.op is not Op.AMAX:
            return self.e.let(f"tl.sum({lanes}, {axis})")
        nans = self.e.let(f"tl.sum(tl.where({lanes} != {lanes}, {lanes}, 0.0), {axis})")  # which `tl.max` would drop
        return self.e.let(f"tl.where({nans} != {nans}, {nans}, tl.max({lanes}, {axis})).to(tl.float64)")


class Tiling(NamedTuple):
    """The shape of a tile, and how many of a result's terms one program reduces. The rest make further parts."""

    results: int
    terms: int
    span: int

    @staticmethod
    def of(swept: Domain, written: Domain) -> "Tiling":
        if written is swept:
            return Tiling(TILE // 4, 1, 1)
        # A square reads whole cache lines, whichever way it reduces.
        return Tiling(1, TILE, BLOCK) if written is Domain.TENSOR else Tiling(32, 32, BLOCK // 32)

    def parts(self, length: str) -> str:
        """Returns the expression for the number of partial results of `length` terms."""
        return f"tl.maximum(({length} + {self.span - 1}) // {self.span}, 1)"

    def reduce(
        self,
        e: Emitter,
        count: str,
        length: str,
        outputs: Mapping[int, tuple[Op, str]],
        working: torch.dtype,
        body: Callable[[str, str, str], Mapping[int, str]],
    ) -> None:
        """Emits loops over `count` results of `length` terms each. An entry's programs take the tiles in turn.

        `outputs` has each reduction's operation and address, and `body(results, terms, mask)` emits their terms.
        """
        tiles = e.let(f"(({count} + {self.results - 1}) // {self.results}).to(tl.int32)")
        turn = e.let(f"(begin // {BLOCK}).to(tl.int32)")
        programs = e.let(f"tl.maximum((tl.load(entry + {Word.COUNT}) + {BLOCK - 1}) // {BLOCK}, 1).to(tl.int32)")
        with e.within(f"while {turn} < {e.let(f'{tiles} * {self.parts(length)}')}"):
            part = e.let(f"({turn} // {tiles}).to(tl.int64)")
            results = e.let(f"({turn} % {tiles}).to(tl.int64) * {self.results} + tl.arange(0, {self.results})")
            totals = {key: Accumulator(e, op, self[:2], working) for key, (op, _) in outputs.items()}
            e.write(f"at = {part} * {self.span}", f"end = tl.minimum({length}, at + {self.span})")
            with e.within("while at < end"):
                terms = e.let(f"at + tl.arange(0, {self.terms})[None, :]")
                mask = e.let(f"({results}[:, None] < {count}) & ({terms} < end)")
                values = body(e.let(f"{results}[:, None]"), terms, mask)
                for key, total in totals.items():
                    total.add(values[key], mask)
                e.write(f"at += {self.terms}")
            for key, (_, address) in outputs.items():
                place = Place.at(address, torch.float64, f"{part} * {count} + {results}", f"{results} < {count}")
                e.store(place, totals[key].result())
            e.write(f"{turn} += {programs}")
