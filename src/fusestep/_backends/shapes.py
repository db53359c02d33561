"""Sizes and strides of an entry's domains, and the temporaries' places in its workspace."""

import math
from array import array
from collections.abc import Callable
from typing import NamedTuple

from fusestep._compiler.ir import Domain, Op
from fusestep._compiler.schedule import Schedule, Sweep, Temporary

_CACHE_LINE = 8  # float64 values


class Shape(NamedTuple):
    """The first tensor of an entry. Each field goes from the last dimension to the first, as a domain's bits do."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    whole_sizes: tuple[int, ...]  # of the sharded tensor that it is a part of, or else its own

    @staticmethod
    def decode(words: bytes, whole: tuple[int, ...] | None) -> "Shape":
        """Reads what `Plan.staged` gives."""
        values = tuple(array("q", words))[::-1]
        strides, sizes = values[: len(values) // 2], values[len(values) // 2 :]
        return Shape(sizes, strides, sizes if whole is None else whole[::-1])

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


def lay_out(program: Schedule, shape: Shape, parts_of: Callable[[Sweep, Temporary], int]) -> tuple[dict[int, int], int]:
    """Returns where each temporary begins, by its node, and the length of them all.

    A reduction has room for so many partial results. Its final one replaces the first.
    """
    starts, length = {}, 0
    for stage in program.sweeps:
        for _, temporary, is_written in stage.accesses():
            if is_written and temporary.op is not Op.TOTAL:
                starts[temporary.node] = length
                count = shape.count_of(temporary.domain) * max(parts_of(stage, temporary), 1)
                length += math.ceil(count / _CACHE_LINE) * _CACHE_LINE
    return starts, length
