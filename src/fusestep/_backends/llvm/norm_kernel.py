"""The kernel that reduces a block of elements, in float64 and in an order that no processor changes."""

import math
from functools import partial
from typing import Any

import torch
from llvmlite import ir

from fusestep._backends.llvm.emitter import F64, I64, POINTER, Emitter
from fusestep._backends.llvm.jit import Target
from fusestep._backends.llvm.streams import Stream
from fusestep._compiler.ir import Op

LANES = 32  # enough independent sums to hide an addition's latency


def build(order: float | None, dtype: torch.dtype, target: Target) -> ir.Module:
    """Sums `|x| ** order`, or finds the largest `|x|`. An order of None is read at run time."""
    module = ir.Module()
    e = Emitter(module, "reduce", F64, [POINTER, I64, I64, F64])
    data, position, end, given_order = e.function.args
    stream = Stream(e, data, dtype, target)
    combine = partial(e.apply, Op.MAXIMUM if order == math.inf else Op.ADD)

    def body(lanes: int, at: Any, total: Any) -> Any:
        x = stream.load(at, lanes, F64)
        if order == 2 and dtype is not torch.float64:  # the square is exact, so fusing cannot change a bit
            return [e.intrinsic("fmuladd", x, x, total)]
        if order == 2:
            return [combine(total, e.fmul(x, x))]
        size = e.intrinsic("fabs", x)
        return [combine(total, size if order else e.apply(Op.POW, size, e.splat(given_order, lanes)))]

    total = F64(0.0)
    if order:  # `pow` has no vector form
        position, sums = e.loop(position, end, LANES, partial(body, LANES), ir.VectorType(F64, LANES)(None))
        total = e.fold(sums, combine)
    e.ret(e.loop(position, end, 1, partial(body, 1), total)[1])
    return module
