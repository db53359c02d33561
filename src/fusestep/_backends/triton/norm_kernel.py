"""A norm in two kernels: a part for each block, then the total. Sums have float64's accuracy and a fixed order.

Where a sum of powers could leave float64's range, elements are first divided by the largest. A part is then its
block's norm, and the second half of `parts` holds those largest magnitudes.
"""

import math
from collections.abc import Callable, Collection
from functools import partial

import torch

from fusestep._backends.dtypes import working_dtype
from fusestep._backends.triton.emitter import TILE, TYPES, Emitter, Place
from fusestep._compiler.ir import Op
from fusestep._native import CODES, Word

Visit = Callable[[str], None]
Elements = Callable[[Visit], None]  # emits loops that visit each tile of magnitudes


# A float32 sum of squares below this may have lost digits to underflow.
_SMALLEST_NARROW_SUM = 2.0**-64


def parts(order: float, dtypes: Collection[torch.dtype], has_fast_float64: bool) -> str:
    """Returns the source of the kernel that has a program for each block."""
    e = Emitter("fusestep_norm_parts", "table", "entries", "stride", "blocks", "parts")
    e.find_block()
    e.write(f"address = tl.load(entry + {Word.POINTERS})", f"dtype_code = tl.load(entry + {Word.DTYPE})")

    def elements(visit: Visit, working: torch.dtype = torch.float64) -> None:
        def body(places: list[Place]) -> None:
            visit(e.let(f"tl.abs({e.load(places[0], working)})"))

        for dtype in sorted(dtypes, key=CODES.__getitem__):
            with e.within(f"if dtype_code == {CODES[dtype]}"):
                e.sweep([("address", dtype)], body, TILE)  # the same sums, whatever the alignment

    if needs_scaling(order, dtypes):
        largest = _largest(e, elements)
        e.write(f"tl.store(parts + blocks + block, {largest})")
        part = _scaled_norm(e, elements, order, largest)
    elif order == math.inf:
        working = working_dtype(dtypes)
        part = _largest(e, partial(elements, working=working), working)
    elif has_fast_float64:
        part = _sum(e, elements, partial(_power, e, order))
    else:
        narrow = partial(elements, working=torch.float32)
        part, is_in_range = _narrow_sum(e, narrow, order, squares_are_exact=torch.float32 not in dtypes)
        with e.within(f"if {is_in_range} == 0"):
            e.write(f"{part} = {_sum(e, elements, partial(_power, e, order))}")
    e.write(f"tl.store(parts + block, {part})")
    return str(e)


def total(order: float, dtypes: Collection[torch.dtype]) -> str:
    """Returns the source of the kernel that has one program."""
    e = Emitter("fusestep_norm_total", "parts", "blocks", "norm", "probe", "rounded")

    def elements(visit: Visit, first: str = "parts") -> None:
        e.write("at = tl.full([], 0, tl.int64)")
        with e.within("while at < blocks"):
            places = e.let(f"at + tl.arange(0, {TILE})")
            visit(e.let(f"tl.load({first} + {places}, {places} < blocks, 0)"))
            e.write(f"at += {TILE}")

    if needs_scaling(order, dtypes):
        probe = _largest(e, partial(elements, first="parts + blocks"))
        norm = _scaled_norm(e, elements, order, _largest(e, elements))
    else:
        norm = probe = _largest(e, elements) if order == math.inf else _power(e, 1 / order, _sum(e, elements, str))
    e.write(f"tl.store(norm, {norm})", f"tl.store(probe, {probe})")
    e.write(f"tl.store(rounded, {norm}.to({TYPES[working_dtype(dtypes)]}))")
    return str(e)


def needs_scaling(order: float, dtypes: Collection[torch.dtype]) -> bool:
    """Returns whether a sum of powers could leave float64's range."""
    return order != math.inf and (order not in (1, 2) or torch.float64 in dtypes)


def _largest(e: Emitter, elements: Elements, dtype: torch.dtype = torch.float64) -> str:
    """Emits the largest magnitude, as a float64. It compares their bits, among which a NaN's are the largest."""
    width = 8 * dtype.itemsize
    bits = e.let(f"tl.full([{TILE}], 0, tl.int{width})")
    mask = 2 ** (width - 1) - 1  # a NaN may come with either sign
    elements(lambda x: e.write(f"{bits} = tl.maximum({bits}, {x}.to(tl.int{width}, bitcast=True) & {mask})"))
    return e.let(f"tl.max({bits}, 0).to({TYPES[dtype]}, bitcast=True).to(tl.float64)")


def _narrow_sum(e: Emitter, elements: Elements, order: float, squares_are_exact: bool) -> tuple[str, str]:
    """Returns a block's sum of powers as a float64, and whether it stayed within float32's range.

    Each lane keeps a float32 sum, and in a second float32 what rounding took from it: 48 bits between them.
    """
    sums, errors, bits = (e.let(f"tl.full([{TILE}], 0, tl.{name})") for name in ("float32", "float32", "int32"))

    def add(x: str) -> None:
        term = _power(e, order, x)
        more, less = e.let(f"tl.maximum({sums}, {term})"), e.let(f"tl.minimum({sums}, {term})")
        e.write(f"{bits} |= {x}.to(tl.int32, bitcast=True)", f"{sums} += {term}")
        error = e.let(f"{less} - ({sums} - {more})")
        if order == 2 and not squares_are_exact:  # products of 12-bit halves are
            high = e.let(f"({x}.to(tl.int32, bitcast=True) & -4096).to(tl.float32, bitcast=True)")
            low = e.let(f"{x} - {high}")
            error = e.let(f"{error} + ({high} * {high} - {term} + ({high} + {high}) * {low} + {low} * {low})")
        e.write(f"{errors} += {error}")

    elements(add)
    total = e.let(f"tl.sum({sums}.to(tl.float64) + {errors}.to(tl.float64), 0)")
    is_large = f"({total} >= {e.constant(_SMALLEST_NARROW_SUM)}) & ({total} < {e.constant(math.inf)})"
    return total, e.let(f"{is_large} | (tl.max({bits}, 0) == 0)")  # or all elements are zero


def _sum(e: Emitter, elements: Elements, term: Callable[[str], str]) -> str:
    sums = e.let(f"tl.full([{TILE}], 0, tl.float64)")
    elements(lambda x: e.write(f"{sums} += {term(x)}"))
    return e.let(f"tl.sum({sums}, 0)")


def _scaled_norm(e: Emitter, elements: Elements, order: float, largest: str) -> str:
    scale = e.let(f"tl.where(({largest} > 0) & ({largest} < {e.constant(math.inf)}), {largest}, 1.0)")
    powers = _sum(e, elements, lambda x: _power(e, order, e.let(f"{x} / {scale}")))
    return e.let(f"{_power(e, 1 / order, powers)} * {scale}")


def _power(e: Emitter, exponent: float, base: str) -> str:
    if exponent in (1, 2, 0.5):
        return e.let({1: base, 2: f"{base} * {base}", 0.5: f"tl.sqrt({base})"}[exponent])
    return e.apply(Op.POW, torch.float64, base, e.let(f"tl.broadcast({e.constant(exponent)}, {base})[0]"))
