"""Kernels between a tile of a stage's elements and a temporary that has fewer values: they repeat, or they reduce.

Each takes some runs of consecutive elements. Along a run, the temporary's values are a stride apart, which is 0 where
the whole run has one value. The order of every sum is fixed, whatever the processor.
"""

import math
from functools import partial
from typing import Any

import torch
from llvmlite import ir

from fusestep._backends.llvm.emitter import F64, I64, POINTER, Emitter, vector
from fusestep._backends.llvm.norm_kernel import fold
from fusestep._backends.llvm.streams import STORED
from fusestep._compiler.ir import Op

_WIDTHS = 16, 4, 1  # the first has enough independent sums to hide an addition's latency


def build(op: Op | None, dtype: torch.dtype, stride: int | None) -> ir.Module:
    """Returns the kernel of a reduction. LOAD reads the temporary instead, and None stores into it.

    A stride of None is read at run time.
    """
    module = ir.Module()
    e = Emitter(module, "move", ir.VoidType(), [POINTER, POINTER, I64, I64, I64, I64])
    tile, temporary, length, runs, given_stride, run_stride = e.function.args
    element, join = STORED[dtype], partial(e.apply, Op.MAXIMUM if op is Op.AMAX else Op.ADD)

    def load(elements: Any, at: Any, lanes: int) -> Any:
        return e.convert(e.load(e.at(elements, element, at), typ=vector(element, lanes), align=1), F64)

    def add(elements: Any, lanes: int, at: Any, total: Any) -> Any:
        x = load(elements, at, lanes)
        if op is Op.SUM_SQUARES and dtype is torch.float32:  # the square is exact, so fusing cannot change a bit
            return e.intrinsic("fmuladd", x, x, total)
        return join(total, e.fmul(x, x) if op is Op.SUM_SQUARES else x)

    def reduce_run(elements: Any, value: Any) -> None:
        at, total = I64(0), e.splat(F64(-math.inf if op is Op.AMAX else 0.0), _WIDTHS[0])
        for lanes in _WIDTHS:
            at, total = e.loop(at, length, lanes, partial(add, elements, lanes), fold(e, total, join, lanes))
        e.store(join(e.load(value, typ=F64), total), value)

    def move(elements: Any, values: Any, single: Any, lanes: int, at: Any, _: None) -> None:
        place = e.at(values, F64, e.mul(at, given_stride) if stride is None else at)
        old = partial(e.load, place, typ=vector(F64, lanes), align=1)
        if op is Op.LOAD:
            e.store(
                e.splat(single, lanes) if single else e.convert(old(), element), e.at(elements, element, at), align=1
            )
        else:
            e.store(add(elements, lanes, at, old()) if op else load(elements, at, lanes), place, align=1)

    def run(index: Any, _: None) -> None:
        elements, values = e.at(tile, element, e.mul(index, length)), e.at(temporary, F64, e.mul(index, run_stride))
        if stride == 0 and op is not Op.LOAD:
            return reduce_run(elements, values)
        at, single = I64(0), e.convert(e.load(values, typ=F64), element) if stride == 0 else None
        for lanes in (1,) if stride is None else _WIDTHS:
            at = e.loop(at, length, lanes, partial(move, elements, values, single, lanes))[0]

    e.loop(I64(0), runs, 1, run)
    e.ret_void()
    return module
