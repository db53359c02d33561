"""The kinds of state that a rule may declare."""

from dataclasses import dataclass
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
    """

    first: float | str | None = 0.0
    _domain: ClassVar = Domain.ELEMENT


@dataclass(frozen=True)
class Scalar:
    """State of one number for the parameter, such as a step count. It is on the CPU unless a GPU has to read it.

    `first` is as for `PerElement`.
    """

    first: float | str | None = 0.0
    _domain: ClassVar = Domain.TENSOR


@dataclass(frozen=True)
class Typed(PerElement):
    """State whose dtype a codec has chosen, where other state has the parameter's."""

    dtype: torch.dtype = torch.float32


Slot = PerElement | Scalar


def operand_of(key: str, slot: Slot) -> Operand:
    """Returns the operand that holds a slot."""
    holds_integers = isinstance(slot, Typed) and not slot.dtype.is_floating_point
    return Operand(Role.STATE, key, slot._domain, slot.dtype if holds_integers else None)  # type: ignore[union-attr]
