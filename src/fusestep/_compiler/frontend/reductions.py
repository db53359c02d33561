"""The methods of a traced value that look at more than one element, or at a tensor's shape."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from fusestep._compiler.frontend.shapes import SCALAR, Dims, Shape
from fusestep._compiler.ir import Domain, Op

if TYPE_CHECKING:
    from fusestep._compiler.frontend.tracer import Tracer
    from fusestep._compiler.frontend.values import Value


class Reductions:
    """A part of `Value`. The methods mean what `torch.Tensor`'s do, and add up in float64."""

    tracer: Tracer
    node: int
    _shape: Shape

    @property
    def ndim(self) -> int:
        """The number of dimensions. It is a Python int, so an `if` can look at it."""
        return len(self._shape.axes(self.tracer.kind.ndim))

    def dim(self) -> int:
        return self.ndim

    @property
    def shape(self) -> tuple[Value, ...]:
        """The sizes, as scalars that are known at run time."""
        return tuple(self.tracer.size(axis & self._shape.domain) for axis in self._shape.axes(self.tracer.kind.ndim))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.tracer.size(self._axes(dim))

    def numel(self) -> Value:
        return self.tracer.size(self._shape.domain)

    def unsqueeze(self, dim: int) -> Value:
        return self.tracer.shaped(self.node, self._shape.unsqueezed(dim, self.tracer.kind.ndim))

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Value:
        return self._reduce(Op.SUM, dim, keepdim)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Value:
        return self.sum(dim, keepdim) / self.tracer.size(self._axes(dim))

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Value:
        return self._reduce(Op.AMAX, dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Value:
        return -(-self.tracer.shaped(self.node, self._shape)).amax(dim, keepdim)

    def norm(self, p: float | str | None = 2, dim: Dims = None, keepdim: bool = False) -> Value:
        if p in (2, "fro", None):
            return self._reduce(Op.SUM_SQUARES, dim, keepdim).sqrt()
        if not (isinstance(p, int | float) and p > 0):
            raise TypeError(f"the order of a norm must be a positive constant, but is {p!r}")
        magnitudes = abs(self.tracer.shaped(self.node, self._shape))
        if p == math.inf:
            return magnitudes.amax(dim, keepdim).maximum(0)
        return magnitudes.sum(dim, keepdim) if p == 1 else (magnitudes**p).sum(dim, keepdim) ** (1 / p)

    def _axes(self, dim: Dims) -> int:
        """Returns the bits of those chosen dimensions that the value has in full."""
        if dim is None or dim in ((), []):
            return self._shape.domain
        return self._shape.domain & self._shape.select(dim, self.tracer.kind.ndim)

    def _reduce(self, op: Op, dim: Dims, keepdim: bool) -> Value:
        tracer = self.tracer
        if dim is None or dim in ((), []):
            shape = Shape(Domain.TENSOR, self._shape.dropped) if keepdim else SCALAR
        else:
            shape = self._shape.reduced(self._shape.select(dim, tracer.kind.ndim), keepdim, tracer.kind.ndim)
        result = tracer.shaped(tracer.reduce(op, self.node, Domain(shape.domain)), shape)
        # A value such as `ones_like(x)` has dimensions along which its node does not vary.
        repeats = self._shape.domain & ~shape.domain & ~int(tracer.nodes[self.node].domain)
        return result * tracer.size(repeats) if repeats and op is not Op.AMAX else result
