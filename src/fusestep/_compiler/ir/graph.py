"""The form in which back ends receive a rule."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Node(NamedTuple):
    """One value: an operation on earlier nodes, or a leaf.

    The leaves are `constant`, `number` (known at run time) and `column` (one of the row's tensors).
    """

    op: str
    args: tuple[int, ...] = ()
    per_element: bool = False
    place: int = 0  # among the numbers or the columns, or for an operation of `bits`
    constant: float = 0.0


@dataclass(frozen=True, eq=False)
class Graph:
    """A function of a row of tensors and some numbers. Equal graphs are one object.

    Nodes that are not per element form the scalar stage, which runs once for a tensor, in float64.
    Every output is computed from the row as it was before any write.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[tuple[int, int], ...]  # a column, and the node that is stored in it
    elements: int  # so many columns come first and have a value per element; the others hold one scalar
    width: int
    integers: int = 0  # a bit for each column of int16, whose values the graph sees as whole numbers

    @cached_property
    def written(self) -> int:
        """A bit for each column that is written."""
        return sum(1 << column for column, _ in self.outputs)

    @cached_property
    def element_outputs(self) -> tuple[tuple[int, int], ...]:
        return tuple(output for output in self.outputs if output[0] < self.elements)

    @cached_property
    def scalar_outputs(self) -> tuple[tuple[int, int], ...]:
        return tuple(output for output in self.outputs if output[0] >= self.elements)

    @cached_property
    def bridge(self) -> tuple[int, ...]:
        """The nodes of the scalar stage that the element stage reads."""
        read = {arg for node in self.nodes if node.per_element for arg in node.args}
        read.update(node for _, node in self.element_outputs)
        return tuple(sorted(node for node in read if not self.nodes[node].per_element))
