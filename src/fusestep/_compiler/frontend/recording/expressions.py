"""What a recorded step computes, for all of its parameters together."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from fusestep._compiler.ir import Op


class Unrecordable(BaseException):
    """Ends a recording. It is no `Exception`, so that the recorded code does not catch it.

    Its text completes "the step cannot be recorded, since ...".
    """

    place = ""  # the file and line that were running

    def __str__(self) -> str:
        return super().__str__() + (f", at {self.place}" if self.place else "")


class Extra(Enum):
    """The operations that a recording has beyond a graph's."""

    ROUND = auto()  # to the 16-bit dtype in its label, as each of PyTorch's operations does
    ROUND_WEIGHT = auto()  # the same, of a value that is stored in the parameter
    PRODUCT = auto()  # `beta * addend + alpha * left @ right`; its label says which of them are transposed


def _operator(op: Op, swapped: bool = False) -> Callable[[Expression, Expression | float], Expression]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


class Expression:
    """An operation on earlier expressions, by the indices of one parameter's elements.

    `owner` is that parameter's number, or None for a value that all share. A `TOTAL` has its terms as arguments.
    A `SCALAR`'s label is the number's position on the tape. A reduction's label has the axes that stay, and those that
    go.
    """

    __slots__ = "args", "label", "op", "owner"

    def __init__(
        self, op: Op | Extra, args: tuple[Expression, ...] = (), label: Any = None, owner: int | None = None
    ) -> None:
        self.op, self.args, self.label, self.owner = op, args, label, owner

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, swapped=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, swapped=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, swapped=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, swapped=True)
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, swapped=True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, swapped=True)
    equals, differs = _operator(Op.EQ), _operator(Op.NE)
    maximum, minimum = _operator(Op.MAXIMUM), _operator(Op.MINIMUM)

    def __neg__(self) -> Expression:
        return apply(Op.NEG, self)

    def __abs__(self) -> Expression:
        return apply(Op.ABS, self)

    def sqrt(self) -> Expression:
        return apply(Op.SQRT, self)

    def where(self, condition: Expression, other: Expression | float) -> Expression:
        """Returns this where `condition` is not zero, and `other` elsewhere."""
        return apply(Op.WHERE, condition, self, other)


def constant(number: float) -> Expression:
    """Returns a number that is compiled into the kernel."""
    return Expression(Op.CONSTANT, label=repr(float(number)))


def apply(op: Op | Extra, *operands: Expression | float, label: Any = None) -> Expression:
    """Returns an operation's result. Values of several parameters can only be added."""
    args = tuple([x if isinstance(x, Expression) else constant(x) for x in operands])
    owners = {arg.owner for arg in args}
    if op is Op.ADD and len(owners) == 2 and (None not in owners or Op.TOTAL in (args[0].op, args[1].op)):
        return Expression(Op.TOTAL, args)
    owners.discard(None)
    if len(owners) > 1:
        raise Unrecordable("it combines the values of several parameters, and not by adding them up")
    return Expression(op, args, label, owners.pop() if owners else None)
