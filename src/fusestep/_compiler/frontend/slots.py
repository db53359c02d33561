"""The kinds of state that a rule may declare."""

from dataclasses import dataclass, field
from typing import ClassVar, Final

import torch

from fusestep._compiler.ir import Domain, Operand, Role

FROM_PARAM: Final = "param"
"""As a slot's `first`: it starts as a copy of the parameter."""


@dataclass(frozen=True)
class PerElement:
    """State with a value for each element of the parameter.

    It starts at `first`: a number, or the name of a hyperparameter. With None, the rule sees None on a
    parameter's first step and supplies the value itself, from the gradient: so it is as wide and as sparse as that.

    The other two fields matter only under `state_bits`. `nonnegative` promises what the rule does not prove, and buys
    a finer code. `min_bits=16` keeps the state out of the 8-bit code, and `min_bits=32` leaves it as it is.
    """

    first: float | str | None = 0.0
    nonnegative: bool = field(default=False, kw_only=True)
    min_bits: int = field(default=8, kw_only=True)
    _domain: ClassVar = Domain.ELEMENT

    def __post_init__(self) -> None:
        if self.min_bits not in (8, 16, 32):
            raise ValueError(f"min_bits must be 8, 16 or 32, but is {self.min_bits!r}")


@dataclass(frozen=True)
class Scalar:
    """State of one number for the parameter, such as a step count. It is on the CPU unless a GPU has to read it.

    `first` is as for `PerElement`.
    """

    first: float | str | None = 0.0
    _domain: ClassVar = Domain.TENSOR


@dataclass(frozen=True)
class Count(Scalar):
    """A step count that PyTorch keeps as a Python int. A step makes a tensor of one, and a checkpoint has the int."""


@dataclass(frozen=True)
class Typed(PerElement):
    """State whose dtype a codec has chosen, where other state has the parameter's."""

    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class PerBlock(Typed):
    """A codec's vector, with a value for each block of the elements that this rank holds."""

    _domain: ClassVar = Domain.BLOCK


Slot = PerElement | Scalar


def is_plain_count(slot: Slot, value: object) -> bool:
    """Returns whether a slot's value is a count as PyTorch keeps it."""
    return isinstance(slot, Count) and isinstance(value, int)


def operand_of(key: str, slot: Slot) -> Operand:
    """Returns the operand that holds a slot."""
    holds_integers = isinstance(slot, Typed) and not slot.dtype.is_floating_point
    return Operand(Role.STATE, key, slot._domain, slot.dtype if holds_integers else None)  # type: ignore[union-attr]
