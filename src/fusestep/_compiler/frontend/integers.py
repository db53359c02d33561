"""Traced 32-bit integers, in which codecs work on the bits of floats. Rules never see them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fusestep._compiler.ir import Domain, DType, Op

if TYPE_CHECKING:
    from fusestep._compiler.frontend.tracer import Tracer
    from fusestep._compiler.frontend.values import Value


def _operator(op: Op, swapped: bool = False) -> Callable[[Integer, Integer | int], Integer]:
    def method(self: Integer, other: Integer | int) -> Integer:
        return self.tracer.apply(op, *((other, self) if swapped else (self, other)), constants=DType.INT)

    return method


class Integer:
    """An integer while a graph is traced. Arithmetic wraps, comparisons are signed, and `>>` fills with zeros."""

    def __init__(self, tracer: Tracer, node: int) -> None:
        self.tracer, self.node = tracer, node

    __add__, __sub__, __rsub__, __mul__ = (
        _operator(Op.ADD),
        _operator(Op.SUB),
        _operator(Op.SUB, True),
        _operator(Op.MUL),
    )
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __lshift__, __rshift__ = _operator(Op.SHIFT_LEFT), _operator(Op.SHIFT_RIGHT)
    __lt__, __gt__, equals = _operator(Op.LT), _operator(Op.LT, True), _operator(Op.EQ)
    maximum, minimum = _operator(Op.MAXIMUM), _operator(Op.MINIMUM)

    def where(self, condition: Integer | Value, other: Integer | int) -> Integer:
        """Returns this where `condition` is not zero, and `other` elsewhere."""
        return self.tracer.apply(Op.WHERE, condition, self, other, constants=DType.INT)

    def block_maximum(self) -> Integer:
        """Returns the largest value in the element's block."""
        varies = self.tracer.nodes[self.node].domain is Domain.ELEMENT
        return self.tracer.apply(Op.BLOCK_MAXIMUM, self) if varies else self

    def as_float32(self) -> Value:
        """Returns the float that has these bits."""
        return self.tracer.apply(Op.FROM_BITS, self)

    def __bool__(self) -> Any:
        raise TypeError("a traced integer is known only at run time: use `where`")


def bits_of(value: Value) -> Integer:
    """Returns the bits of a value, rounded to float32."""
    return value.tracer.apply(Op.TO_BITS, value)


def integer_of(value: Value) -> Integer:
    """Returns a whole number as an integer."""
    return value.tracer.apply(Op.TO_INT, value)
