"""A norm in two kernels: the norm of each block, and then the norm of those. Each runs all sweeps of `norm_graph`.

Where the graph scales its elements, the second half of `parts` holds each block's largest magnitude.
"""

import math
from collections.abc import Callable, Collection
from functools import partial

import torch

from fusestep._backends.dtypes import working_dtype
from fusestep._backends.triton.emitter import TILE, TYPES, Emitter, Place
from fusestep._backends.triton.reductions import Accumulator
from fusestep._backends.triton.sweep_kernels import compute, compute_scalars
from fusestep._compiler.ir import Op
from fusestep._compiler.passes.scaling import needs_scaling, norm_graph
from fusestep._compiler.schedule import Sweep, schedule_terms
from fusestep._native import CODES, Word

Tiles = Callable[[Callable[[list[Place]], None]], None]  # emits loops that visit each tile

_SMALLEST_NARROW_SUM = 2.0**-64  # a float32 sum of squares below this may have lost digits to underflow


def parts(order: float, dtypes: Collection[torch.dtype], has_fast_float64: bool) -> str:
    """Returns the source of the kernel that has a program for each block."""
    e = Emitter("fusestep_norm_parts", "table", "entries", "stride", "blocks", "parts")
    e.find_block()
    e.write(f"address = tl.load(entry + {Word.POINTERS})", f"dtype_code = tl.load(entry + {Word.DTYPE})")

    def tiles(visit: Callable[[list[Place]], None]) -> None:
        for dtype in sorted(dtypes, key=CODES.__getitem__):
            with e.within(f"if dtype_code == {CODES[dtype]}"):
                e.sweep([("address", dtype)], visit, TILE)  # the same sums, whatever the alignment

    is_scaled = needs_scaling(order, dtypes)
    working = torch.float64 if is_scaled else working_dtype(dtypes)
    for half, result in enumerate(_norm(e, order, is_scaled, tiles, working, not (has_fast_float64 or is_scaled))):
        e.write(f"tl.store(parts + {half} * blocks + block, {result})")
    return str(e)


def total(order: float, dtypes: Collection[torch.dtype]) -> str:
    """Returns the source of the kernel that has one program."""
    e = Emitter("fusestep_norm_total", "parts", "blocks", "norm", "probe", "rounded")

    def tiles(first: str, visit: Callable[[list[Place]], None]) -> None:
        e.write("at = tl.full([], 0, tl.int64)")
        with e.within("while at < blocks"):
            lanes = e.let(f"at + tl.arange(0, {TILE})")
            visit([Place(f"{first} + {lanes}", torch.float64, e.let(f"{lanes} < blocks"))])
            e.write(f"at += {TILE}")

    norm, *largest = _norm(e, order, needs_scaling(order, dtypes), partial(tiles, "parts"), torch.float64)
    (probe,) = _norm(e, math.inf, False, partial(tiles, "parts + blocks"), torch.float64) if largest else [norm]
    e.write(f"tl.store(norm, {norm})", f"tl.store(probe, {probe})")
    e.write(f"tl.store(rounded, {norm}.to({TYPES[working_dtype(dtypes)]}))")
    return str(e)


def _norm(
    e: Emitter, order: float, is_scaled: bool, tiles: Tiles, working: torch.dtype, avoids_float64: bool = False
) -> list[str]:
    """Emits the sweeps of a norm, one after another in one program. Returns the graph's terms."""
    made: dict[str, str] = {}

    def reduce(sweep: Sweep, scalars: dict[int, str], kind: type[Accumulator]) -> str:
        ((_, index),), total = sweep.graph.element_outputs, kind(e, sweep.temporaries[-1].op, [TILE], working)
        tiles(lambda tile: total.add(compute(e, sweep.graph, working, scalars, {0: tile[0]})[index], tile[0].mask))
        return total.result()

    for sweep in schedule_terms(norm_graph(order, is_scaled)).sweeps:
        scalars = compute_scalars(e, sweep.graph, [], lambda node: made[node.label])
        if sweep.graph.element_outputs:
            is_narrow = avoids_float64 and order != math.inf
            result = made[sweep.graph.operands[-1].name] = reduce(
                sweep, scalars, _NarrowSum if is_narrow else Accumulator
            )
            if is_narrow:
                with e.within("if is_in_range == 0"):
                    e.write(f"{result} = {reduce(sweep, scalars, Accumulator)}")
    return [scalars[index] for _, index in sweep.graph.scalar_outputs]


class _NarrowSum(Accumulator):
    """Sums magnitudes or squares for a chip whose float64 is slow. The result holds if `is_in_range`.

    Each lane keeps a float32 sum, and in a second float32 what rounding took from it: 48 bits between them.
    """

    def __init__(self, e: Emitter, op: Op, shape: list[int], working: torch.dtype) -> None:
        self.e, self.op = e, op
        e.write(f"sums = tl.full({shape}, 0, tl.float32)", "errors = sums", "bits = sums.to(tl.int32)")

    def add(self, terms: str, mask: str) -> None:
        e, x = self.e, terms  # masked elements are zero
        term = e.let(f"{x} * {x}") if self.op is Op.SUM_SQUARES else x
        more, less = e.let(f"tl.maximum(sums, {term})"), e.let(f"tl.minimum(sums, {term})")
        e.write(f"bits |= {x}.to(tl.int32, bitcast=True) << 1", f"sums += {term}")
        error = e.let(f"{less} - (sums - {more})")
        if self.op is Op.SUM_SQUARES:  # products of 12-bit halves are exact
            high = e.let(f"({x}.to(tl.int32, bitcast=True) & -4096).to(tl.float32, bitcast=True)")
            low = e.let(f"{x} - {high}")
            error = e.let(f"{error} + ({high} * {high} - {term} + ({high} + {high}) * {low} + {low} * {low})")
        e.write(f"errors += {error}")

    def result(self) -> str:
        e = self.e
        total = e.let("tl.sum(sums.to(tl.float64) + errors.to(tl.float64), 0)")
        is_large = f"({total} >= {e.constant(_SMALLEST_NARROW_SUM)}) & ({total} < {e.constant(math.inf)})"
        e.write(f"is_in_range = {is_large} | (tl.max((bits != 0).to(tl.int32), 0) == 0)")  # or all elements are zero
        return total
