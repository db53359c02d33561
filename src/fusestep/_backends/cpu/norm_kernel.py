"""The kernel that reduces a block of elements, in float64 and in an order that no processor changes."""

import math
from functools import partial
from typing import Any

import torch
from llvmlite import ir

from fusestep._backends.cpu.emitter import F64, I32, I64, POINTER, Emitter
from fusestep._backends.cpu.jit import Target
from fusestep._backends.cpu.storage import Stream

LANES = 32  # enough independent sums to hide an addition's latency


def build(order: float | None, dtype: torch.dtype, target: Target) -> ir.Module:
    """Sums `|x| ** order`, or finds the largest `|x|`. An order of None is read at run time."""
    module = ir.Module()
    e = Emitter(module, "reduce", F64, [POINTER, I64, I64, F64])
    data, position, end, given_order = e.function.args
    stream = Stream(e, data, dtype, target)
    combine = partial(e.apply, "maximum" if order == math.inf else "add")

    def body(lanes: int, at: Any, total: Any) -> Any:
        x = stream.load(at, lanes, F64)
        if order == 2 and dtype is not torch.float64:  # the square is exact, so fusing cannot change a bit
            return e.intrinsic("fmuladd", x, x, total)
        if order == 2:
            return combine(total, e.fmul(x, x))
        size = e.intrinsic("fabs", x)
        return combine(total, size if order else e.apply("pow", size, e.splat(given_order, lanes)))

    total = None
    for lanes in (LANES, 1) if order else (1,):  # `pow` has no vector form
        start = ir.VectorType(F64, lanes)(None) if total is None else total
        position, total = e.loop(position, end, lanes, partial(body, lanes), start)
        while total.type.count > 1:
            total = combine(*_halves(e, total))
    e.ret(e.extract_element(total, I32(0)))
    return module


def _halves(e: Emitter, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    masks = (ir.VectorType(I32, half)(list(range(first, first + half))) for first in (0, half))
    return [e.shuffle_vector(vector, vector, mask) for mask in masks]
