"""The kinds of state that a rule may declare."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Final

import torch

from fusestep._compiler.ir import Domain, Operand, Role

FROM_PARAM: Final = "param"
"""As a slot's `first`: it starts as a copy of the parameter."""


@dataclass(frozen=True)
class PerElement:
    """State with a value for each element of the parameter.

    It starts at `first`: a number, the name of a hyperparameter, or "param" for a copy of the parameter. With None,
    the rule sees None on a parameter's first step and supplies the value itself, from the gradient: so it is as wide
    and as sparse as that.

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
class Reduced:
    """State that has the parameter's shape but for some dimensions. It is float32, unless the parameter is float64."""

    first: float | str | None = 0.0
    keepdim: bool = field(default=True, kw_only=True)
    _domain: ClassVar[Domain]

    def dims(self, ndim: int) -> list[int]:
        """Returns those of a parameter's dimensions along which it does not vary."""
        return [dim for dim in range(ndim) if not self._domain >> ndim - 1 - dim & 1]

    def shape_for(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns its shape beside a parameter of this one."""
        dims = self.dims(len(shape))
        return tuple(1 if dim in dims else size for dim, size in enumerate(shape) if self.keepdim or dim not in dims)


class PerRow(Reduced):
    """State with the shape of `param.sum(dim=-1, keepdim=keepdim)`. For a vector it is a `Scalar`."""

    _domain = Domain.ELEMENT.without(0b01)


class PerColumn(Reduced):
    """State with the shape of `param.sum(dim=-2, keepdim=keepdim)`. For a vector it is `PerElement`."""

    _domain = Domain.ELEMENT.without(0b10)


@dataclass(frozen=True)
class PerChannel(Reduced):
    """State with a value for each index of the parameter's first dimension."""

    ndim: int = field(default=2, kw_only=True)  # of the parameter, which `slot_for` fills in

    @property
    def _domain(self) -> Domain:  # type: ignore[override]
        return Domain.ELEMENT.without((1 << self.ndim - 1) - 1)


class PerFlatColumn(PerChannel):
    """State with the shape of `param.sum(dim=0, keepdim=True)`: a value for each column of `param.flatten(1)`."""

    @property
    def _domain(self) -> Domain:  # type: ignore[override]
        return Domain.ELEMENT.without(1 << self.ndim - 1)


@dataclass(frozen=True)
class PerGroup:
    """State of one number for a parameter group, which is kept in the group. It changes once in a step.

    It starts at `first`: a number, or the name of a hyperparameter. The rule computes it from hyperparameters, other
    such state and `sum_over_tensors`. An int stays an int.
    """

    first: float | str = 0.0


class PerOptimizer(PerGroup):
    """State of one number for the whole optimizer. It follows the first group's hyperparameters, and all get a copy."""


class Widened(PerElement):
    """State that is float32 beside a 16-bit parameter too."""


@dataclass(frozen=True)
class Typed(PerElement):
    """State whose dtype a codec has chosen, where other state has the parameter's."""

    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class PerBlock(Typed):
    """A codec's vector, with a value for each block of the elements that this rank holds."""

    block_size: int = field(kw_only=True)
    _domain: ClassVar = Domain.BLOCK


Slot = PerElement | Scalar | Reduced


def slot_for(slot: Slot, ndim: int) -> Slot:
    """Returns a slot as it is beside a parameter with so many dimensions."""
    if isinstance(slot, Reduced) and ndim < 2:
        return Scalar(slot.first) if isinstance(slot, PerRow) else PerElement(slot.first)
    return replace(slot, ndim=ndim) if isinstance(slot, PerChannel) else slot


def operand_of(key: str, slot: Slot) -> Operand:
    """Returns the operand that holds a slot."""
    holds_integers = isinstance(slot, Typed) and not slot.dtype.is_floating_point
    block_size = slot.block_size if isinstance(slot, PerBlock) else 0
    return Operand(Role.STATE, key, slot._domain, slot.dtype if holds_integers else None, block_size)  # type: ignore[union-attr]
