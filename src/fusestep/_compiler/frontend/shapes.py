"""What the tracer knows of a value's shape: which of the parameter's dimensions it has, but none of their sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusestep._compiler.ir import Domain

Dims = int | Sequence[int] | None


class TensorKind(NamedTuple):
    """What a rule may learn of a tensor while it is traced. A rule that asks is traced once for each kind."""

    ndim: int
    dtype: torch.dtype
    aspect: int | None = None  # 1 if it is taller than wide in its last two dimensions, 0 if square, -1 if wider


class KindNeeded(Exception):
    """Ends a trace without a `TensorKind`, when the rule asks for one."""


class AspectNeeded(Exception):
    """Ends a trace whose `TensorKind` has no aspect, when the rule asks for that."""


class Shape(NamedTuple):
    """Each field has a bit for each of the parameter's dimensions, as a `Domain` does."""

    domain: int  # those that it has in full; the others have size 1
    dropped: int  # those that it lacks, after a reduction without `keepdim`

    def axes(self, ndim: int) -> list[int]:
        """Returns the bit of each of its own dimensions, first to last."""
        return [1 << axis for axis in reversed(range(ndim)) if not self.dropped >> axis & 1]

    def select(self, dims: int | Sequence[int], ndim: int) -> int:
        """Returns the bits of some of its own dimensions."""
        axes, chosen = self.axes(ndim) or [0], 0  # as in PyTorch, a scalar has a dimension 0
        for dim in [dims] if isinstance(dims, int) else dims:
            if not -len(axes) <= dim < len(axes):
                raise IndexError(f"the rule uses dim={dim} of a value with {len(self.axes(ndim))} dimensions")
            chosen |= axes[dim]
        return chosen

    def reduced(self, axes: int, keepdim: bool, ndim: int) -> "Shape":
        """Returns the shape that is left after a reduction."""
        all_axes = (1 << ndim) - 1
        domain, dropped = self.domain & ~axes, self.dropped if keepdim else self.dropped | axes
        return Shape(domain if domain & all_axes else 0, dropped if ~dropped & all_axes else Domain.ELEMENT)

    def unsqueezed(self, dim: int, ndim: int) -> "Shape":
        """Returns the shape with a dimension back that a reduction dropped."""
        for axis in (1 << axis for axis in range(ndim) if self.dropped >> axis & 1):
            wider = Shape(self.domain, self.dropped & ~axis & (1 << ndim) - 1)
            if wider.select(dim, ndim) == axis:
                return wider
        raise TypeError("unsqueeze can only put back a dimension that a reduction has dropped")

    def lines_up_in(self, result: "Shape", ndim: int) -> bool:
        """Returns whether broadcasting, which counts from the last dimension, keeps each of its own in place."""
        pairs = zip(self.axes(ndim)[::-1], result.axes(ndim)[::-1], strict=False)
        return all(axis == theirs for axis, theirs in pairs if axis & self.domain)


SCALAR = Shape(Domain.TENSOR, Domain.ELEMENT)
FULL = Shape(Domain.ELEMENT, 0)
