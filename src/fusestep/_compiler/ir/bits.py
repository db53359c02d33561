"""The operations by which 16-bit weights keep more than they can hold. Each is written once, for every back end.

They work on the bits of float32 values, through the few primitives that a back end supplies.
"""

from collections.abc import Callable
from typing import Any, Protocol

_MAGNITUDE, _INFINITY, _NAN, _HIGH = 0x7FFFFFFF, 0x7F800000, 0x7FC00000, 0xFFFF0000


class Words(Protocol):
    """Arithmetic on unsigned 32-bit integers, which wraps. Operands may be Python ints too."""

    def op(self, symbol: str, x: Any, y: Any) -> Any:
        """One of + - * & ^ << >>, or a comparison: == or >."""

    def select(self, condition: Any, x: Any, y: Any) -> Any: ...

    def bits(self, value: Any) -> Any:
        """Of a value rounded to float32."""

    def value(self, bits: Any) -> Any: ...

    def integer(self, value: Any) -> Any:
        """Of a whole number, in two's complement."""

    def number(self, integer: Any) -> Any: ...

    def as_float16(self, value: Any) -> Any:
        """The nearest value that float16 has."""

    def index(self) -> Any:
        """The element's place in its tensor's memory."""


def join(w: Words, _: int, high: Any, low: Any) -> Any:
    """A bfloat16 and its remainder, as one float32. One that a user has overwritten may have a stale remainder."""
    bits = w.bits(high)
    whole = w.op("+", bits, w.integer(low))
    return w.value(w.select(_is_nan(w, whole), bits, whole))  # below zero or above infinity lie the NaNs


def high(w: Words, _: int, value: Any) -> Any:
    """The nearest bfloat16. Ties go away from zero, so that the remainder fits 16 signed bits."""
    return w.value(_rounded(w, w.bits(value), 0x8000))


def low(w: Words, _: int, value: Any) -> Any:
    return w.number(w.op("-", w.op("^", w.op("&", w.bits(value), 0xFFFF), 0x8000), 0x8000))


def resume(w: Words, _: int, weight: Any, master: Any) -> Any:
    """A float16 weight's float32 copy, unless a user has overwritten the weight."""
    bits = w.bits(weight)
    return w.value(w.select(w.op("==", w.bits(w.as_float16(master)), bits), w.bits(master), bits))


def dither(w: Words, column: int, value: Any, counter: Any) -> Any:
    """One of the two nearest bfloat16 values, with the odds that make the mean exact. Two columns share a hash."""
    key = _mix(w, w.op("+", w.op("<<", w.integer(counter), 4), column // 2))
    noise = _mix(w, w.op("+", w.index(), key))
    return w.value(_rounded(w, w.bits(value), w.op(">>", noise, 16) if column % 2 else w.op("&", noise, 0xFFFF)))


def _is_nan(w: Words, bits: Any) -> Any:
    return w.op(">", w.op("&", bits, _MAGNITUDE), _INFINITY)


def _rounded(w: Words, bits: Any, push: Any) -> Any:
    return w.select(_is_nan(w, bits), _NAN, w.op("&", w.op("+", bits, push), _HIGH))


def _mix(w: Words, x: Any) -> Any:
    """A permutation in which each bit sways all others. The constants are those of Chris Wellons's lowbias32."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = w.op("*", w.op("^", x, w.op(">>", x, shift)), factor)
    return w.op("^", x, w.op(">>", x, 16))


OPERATIONS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (join, high, low, resume, dither)}
"""Each takes a back end's words, its node's place, and its operands."""

GIVE_BFLOAT16 = ("high", "dither")
