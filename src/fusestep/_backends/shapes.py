"""Sizes and strides of an entry's domains."""

import math
from typing import NamedTuple

from fusestep._compiler.ir import Domain
from fusestep._compiler.schedule import Temporary


class Shape(NamedTuple):
    """The first tensor of an entry. Each field goes from the last dimension to the first, as a domain's bits do."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    whole_sizes: tuple[int, ...]  # of the sharded tensor that it is a part of, or else its own

    def axes_of(self, domain: int) -> list[int]:
        return [axis for axis in range(len(self.sizes)) if domain >> axis & 1]

    def count_of(self, domain: int) -> int:
        return math.prod(self.sizes[axis] for axis in self.axes_of(domain))

    def strides_of(self, domain: Domain) -> list[int]:
        """Returns the strides of a domain's values: elements lie as the tensor's do, and all others are contiguous."""
        if domain is Domain.ELEMENT:
            return list(self.strides)
        return [self.count_of(domain & (1 << axis) - 1) * (domain >> axis & 1) for axis in range(len(self.sizes))]

    def value_of(self, size: Temporary) -> float:
        """Returns the value of a SIZE."""
        return float(math.prod(self.whole_sizes[axis] for axis in self.axes_of(int(size.label, 16))))
