"""Loads and stores for each dtype. 16-bit values are widened exactly and rounded to nearest, ties to even."""

from typing import Any

import torch
from llvmlite import ir

from fusestep._backends.llvm.emitter import F32, F64, I8, I16, I32, Emitter, constant, lanes_of, like, vector
from fusestep._backends.llvm.jit import Target
from fusestep._compiler.ir import Op
from fusestep._native import Limit

STORED = {torch.float32: F32, torch.float64: F64, torch.float16: I16, torch.bfloat16: I16}

_PREFETCH_DISTANCE = 2048  # bytes; the processor's own prefetcher starts afresh on each page
_TOP_HALF = -1 << 16


class Stream:
    """A tensor's memory. Its address may have any alignment."""

    def __init__(
        self, emitter: Emitter, base: Any, dtype: torch.dtype, target: Target, prefetches: bool = True
    ) -> None:
        self.emitter = emitter
        self.prefetches = prefetches  # what follows a row of a table is seldom wanted
        self.base = base
        self.dtype = dtype
        self.stored = STORED.get(dtype) or ir.IntType(8 * dtype.itemsize)
        self.itemsize = dtype.itemsize
        self.widen, self.narrow = float16_conversions(target)

    def load(self, index: Any, lanes: int, element: Any) -> Any:
        """Emits a load of floats as `element`, or of integers as 32 bits."""
        e, raw = self.emitter, self._read(index, lanes)
        if not self.dtype.is_floating_point:
            return (e.sext if self.dtype.is_signed else e.zext)(raw, like(raw, I32))
        if self.dtype is torch.bfloat16:
            bits = e.zext(raw, like(raw, I32))
            raw = e.bitcast(e.shl(bits, constant(bits, 16)), like(raw, F32))
        return e.convert(self.widen(e, raw) if self.dtype is torch.float16 else raw, element)

    def _read(self, index: Any, lanes: int) -> Any:
        e = self.emitter
        address = e.at(self.base, self.stored, index)
        for line in range(0, lanes * self.itemsize if lanes > 1 and self.prefetches else 0, Limit.CACHE_LINE):
            e.prefetch(e.at(address, I8, _PREFETCH_DISTANCE + line))
        return e.load(address, typ=vector(self.stored, lanes), align=1)

    def store(self, index: Any, value: Any, is_bfloat16: bool) -> None:
        """Emits a store. A value that is known to be a bfloat16 needs no rounding."""
        e = self.emitter
        if self.dtype is torch.bfloat16:
            raw = e.trunc(_bfloat16_bits(e, e.convert(value, F32), is_bfloat16), like(value, I16))
        elif self.dtype is torch.float16:
            raw = self.narrow(e, e.convert(value, F32))
        elif self.dtype.is_floating_point:
            raw = e.convert(value, self.stored)
        else:
            if self.itemsize == 1:  # codes come as 0 to 255. Clamping lets LLVM use x86's saturating packs
                value = e.apply(Op.MINIMUM, e.apply(Op.MAXIMUM, value, constant(value, 0)), constant(value, 0xFF))
            raw = e.trunc(value, like(value, self.stored))
        e.store(raw, e.at(self.base, self.stored, index), align=1)


class PairedStream(Stream):
    """A bfloat16 tensor whose widest vectors hold the even elements first, and then the odd ones.

    Two neighbours make one 32-bit lane, so widening and narrowing take no shuffles, which are AVX2's bottleneck.
    All of a kernel's streams have to be paired, or none.
    """

    LANES = 16
    ORDER = (*range(0, LANES, 2), *range(1, LANES, 2))

    def load(self, index: Any, lanes: int, element: Any) -> Any:
        if lanes != self.LANES:
            return super().load(index, lanes, element)
        e = self.emitter
        pairs = e.bitcast(self._read(index, lanes), vector(I32, lanes // 2))
        even, odd = e.shl(pairs, constant(pairs, 16)), e.and_(pairs, constant(pairs, _TOP_HALF))
        return e.bitcast(e.shuffle_vector(even, odd, vector(I32, lanes)(list(range(lanes)))), vector(F32, lanes))

    def store(self, index: Any, value: Any, is_bfloat16: bool) -> None:
        if lanes_of(value) != self.LANES:
            super().store(index, value, is_bfloat16)
            return
        e, bits = self.emitter, _bfloat16_bits(self.emitter, value, is_bfloat16)
        pairs = e.fold(bits, lambda even, odd: e.or_(even, e.shl(odd, constant(odd, 16))), self.LANES // 2)
        e.store(pairs, e.at(self.base, self.stored, index), align=1)


def float16_conversions(target: Target) -> tuple[Any, Any]:
    """Returns how to widen and to narrow float16. Without the instructions, LLVM would
    call helpers that the process may not have."""
    return (_from_float16, _to_float16) if target.converts_float16 else (_from_float16_bits, _to_float16_bits)


def _bfloat16_bits(e: Emitter, value: Any, is_exact: bool) -> Any:
    bits = e.bitcast(value, like(value, I32))
    if is_exact:
        return e.lshr(bits, constant(bits, 16))
    return e.select(e.is_nan(value), constant(bits, 0x7FC0), _shift_rounding(e, bits, 16))


def _from_float16(e: Emitter, raw: Any) -> Any:
    return e.fpext(e.bitcast(raw, like(raw, ir.HalfType())), like(raw, F32))


def _to_float16(e: Emitter, value: Any) -> Any:
    return e.bitcast(e.fptrunc(value, like(value, ir.HalfType())), like(value, I16))


_EXPONENT_GAP = (127 - 15) << 23  # between the two formats' biases, in float32's exponent field


def _from_float16_bits(e: Emitter, raw: Any) -> Any:
    bits, floats = e.zext(raw, like(raw, I32)), like(raw, F32)
    magnitude = e.and_(bits, constant(bits, 0x7FFF))
    is_special = e.icmp_unsigned(">=", magnitude, constant(bits, 0x7C00))
    gap = e.select(is_special, constant(bits, 2 * _EXPONENT_GAP), constant(bits, _EXPONENT_GAP))
    normal = e.add(e.shl(magnitude, constant(bits, 13)), gap)
    units = e.sitofp(magnitude, floats)
    subnormal = e.bitcast(e.fmul(units, constant(units, 2.0**-24)), bits.type)
    unsigned = e.select(e.icmp_unsigned("<", magnitude, constant(bits, 0x0400)), subnormal, normal)
    return e.bitcast(e.or_(unsigned, e.shl(e.xor(bits, magnitude), constant(bits, 16))), floats)


def _to_float16_bits(e: Emitter, value: Any) -> Any:
    size = e.intrinsic("fabs", value)
    bits, magnitude = (e.bitcast(x, like(value, I32)) for x in (value, size))
    result = _shift_rounding(e, e.sub(magnitude, constant(bits, _EXPONENT_GAP)), 13)
    # float32 counts in steps of 2**-24 above 0.5, as float16 does among its subnormals.
    subnormal = e.and_(e.bitcast(e.fadd(size, constant(size, 0.5)), bits.type), constant(bits, 0x7FF))
    result = e.select(e.fcmp_ordered("<", size, constant(size, 2.0**-14)), subnormal, result)
    result = e.select(e.fcmp_ordered(">=", size, constant(size, 2.0**16)), constant(bits, 0x7C00), result)
    result = e.select(e.is_nan(value), constant(bits, 0x7E00), result)
    return e.trunc(e.or_(result, e.lshr(e.xor(bits, magnitude), constant(bits, 16))), like(value, I16))


def _shift_rounding(e: Emitter, bits: Any, shift: int) -> Any:
    odd = e.and_(e.lshr(bits, constant(bits, shift)), constant(bits, 1))
    return e.lshr(e.add(e.add(bits, odd), constant(bits, (1 << shift - 1) - 1)), constant(bits, shift))
