"""A norm in two kernels: a part for each block, then the total. Sums are in float64 and in a fixed order.

Where a sum of powers could leave float64's range, elements are first divided by the largest. A part is then its
block's norm, and the second half of `parts` holds those largest magnitudes.
"""

import math
from collections.abc import Callable, Collection
from functools import partial

import torch

from fusestep._backends.triton.emitter import TILE, Emitter, Place
from fusestep._compiler.ir import Op
from fusestep._native import CODES, Word

Visit = Callable[[str], None]
Elements = Callable[[Visit], None]  # emits loops that visit each tile of magnitudes


def parts(order: float, dtypes: Collection[torch.dtype]) -> str:
    e = Emitter("fusestep_norm_parts", "table", "entries", "stride", "blocks", "parts")
    e.find_block()
    e.write(f"address = tl.load(entry + {Word.POINTERS})", f"dtype_code = tl.load(entry + {Word.DTYPE})")

    def elements(visit: Visit) -> None:
        def body(places: list[Place]) -> None:
            visit(e.let(f"tl.abs({e.load(places[0], torch.float64)})"))

        for dtype in sorted(dtypes, key=CODES.__getitem__):
            with e.within(f"if dtype_code == {CODES[dtype]}"):
                e.sweep([("address", dtype)], body, TILE)  # the same sums, whatever the alignment

    if _needs_scaling(order, dtypes):
        largest = _largest(e, elements)
        e.write(f"tl.store(parts + blocks + block, {largest})")
        part = _scaled_norm(e, elements, order, largest)
    else:
        part = _largest(e, elements) if order == math.inf else _sum(e, elements, partial(_power, e, order))
    e.write(f"tl.store(parts + block, {part})")
    return str(e)


def total(order: float, dtypes: Collection[torch.dtype]) -> str:
    e = Emitter("fusestep_norm_total", "parts", "blocks", "norm", "probe", "rounded")

    def elements(visit: Visit, first: str = "parts") -> None:
        e.write("at = tl.full([], 0, tl.int64)")
        with e.within("while at < blocks"):
            places = e.let(f"at + tl.arange(0, {TILE})")
            visit(e.let(f"tl.load({first} + {places}, {places} < blocks, 0)"))
            e.write(f"at += {TILE}")

    if _needs_scaling(order, dtypes):
        probe = _largest(e, partial(elements, first="parts + blocks"))
        norm = _scaled_norm(e, elements, order, _largest(e, elements))
    else:
        norm = probe = _largest(e, elements) if order == math.inf else _power(e, 1 / order, _sum(e, elements, str))
    e.write(f"tl.store(norm, {norm})", f"tl.store(probe, {probe})", f"tl.store(rounded, {norm})")
    return str(e)


def _needs_scaling(order: float, dtypes: Collection[torch.dtype]) -> bool:
    return order != math.inf and (order not in (1, 2) or torch.float64 in dtypes)


def _largest(e: Emitter, elements: Elements) -> str:
    """Magnitudes have the order of their bits, in which a NaN is the largest."""
    bits = e.let(f"tl.full([{TILE}], 0, tl.int64)")
    mask = 2**63 - 1  # a NaN may come with either sign
    elements(lambda x: e.write(f"{bits} = tl.maximum({bits}, {x}.to(tl.int64, bitcast=True) & {mask})"))
    return e.let(f"tl.max({bits}, 0).to(tl.float64, bitcast=True)")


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
