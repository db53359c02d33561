"""A graph: the new values of some of an entry's tensors, computed from their old values and some scalars.

An entry is one parameter with its gradient and state, or one tensor from each list of an operation.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, IntFlag, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch

from fusestep._compiler.ir.ops import REDUCTIONS, DType, Op

CACHE_SIZE = 512
"""How many results each cache of graphs or kernels keeps. A program that makes new ones forever stays bounded."""


class Domain(IntFlag):
    """What there is one value for. A result's domain is the union of its arguments'.

    It has a bit for each dimension along which values vary, from the last one up. A reduction clears some bits, so
    a value for each row is `ELEMENT` without bit 0, however many dimensions the tensor has.
    """

    TENSOR = 0
    BLOCK = 1 << 23  # some elements that follow each other in memory: see `Operand.block_size`
    ELEMENT = 0xFFFFFF

    def without(self, axes: int) -> "Domain":
        """Returns the domain that is left when some bits are reduced."""
        return Domain(int(self) & ~int(axes))

    @property
    def is_partial(self) -> bool:
        """Whether it is a result of reducing some dimensions but not all, as rows and columns are."""
        return self not in _NAMED

    def __str__(self) -> str:
        reduced = [str(-1 - axis) for axis in range(Domain.ELEMENT.bit_length()) if not self >> axis & 1]
        return f"without {' '.join(reduced)}" if self.is_partial else str(self.name).lower()


_NAMED = frozenset(Domain.__members__.values())


class Role(Enum):
    """What a tensor is to its entry."""

    PARAM = auto()
    GRAD = auto()
    STATE = auto()
    GROUP = auto()  # state in the parameter group
    TENSOR = auto()  # one of an operation's lists, or a temporary


class Operand(NamedTuple):
    """One of an entry's tensors."""

    role: Role
    key: str = ""  # in the optimizer's state, or the name of an operation's list
    domain: Domain = Domain.ELEMENT
    dtype: torch.dtype | None = None  # an integer dtype, or None for any floating-point one
    block_size: int = 0  # if it has a value for each block: a power of two, and the same throughout a graph

    @property
    def name(self) -> str:
        """Identifies the operand within a graph."""
        return f"state.{self.key}" if self.role is Role.STATE else self.key or self.role.name.lower()


PARAM, GRAD = Operand(Role.PARAM), Operand(Role.GRAD)


@dataclass(frozen=True)
class ScalarName:
    """Stands for one of a graph's scalar arguments."""

    name: str


class MatrixView(NamedTuple):
    """Which matrices a tensor holds. `map_matrices` describes the fields."""

    flatten: bool = True
    splits: int = 1
    transposed: bool = False


class MatrixCall(NamedTuple):
    """A PyTorch function of stacked matrices. A graph has a node for each of its results, labelled with the index."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # those after the stacks: constants, `ScalarName`s and tuples of them
    outputs: int = 1
    view: MatrixView = MatrixView()


class Node(NamedTuple):
    """One value: a leaf, or an operation on earlier nodes."""

    op: Op
    args: tuple[int, ...] = ()
    domain: Domain = Domain.TENSOR
    dtype: DType = DType.FLOAT
    label: str = ""  # a leaf's operand name, scalar name or literal; as text, -0.0 and NaN compare properly
    call: MatrixCall | None = None

    @property
    def constant(self) -> float:
        """The value of a CONSTANT."""
        return int(self.label) if self.dtype is DType.INT else float(self.label)


def sources(nodes: Sequence[Node], roots: Iterable[int], enters: Callable[[Node], bool] = bool) -> set[int]:
    """Returns some nodes and all from which they are computed. It looks into those for which `enters` is true."""
    found = set(roots)
    for index in reversed(range(len(nodes))):
        if index in found and enters(nodes[index]):
            found.update(nodes[index].args)
    return found


@dataclass(frozen=True, eq=False)
class Graph:
    """Compares by identity, which makes it a cheap key. The tracer returns one object for equal graphs.

    Every output is computed from the entry as it was before any write.
    """

    operands: tuple[Operand, ...]  # in the order of an entry's tensors; the first has the entry's shape
    scalars: tuple[str, ...]  # the names of the scalar arguments, in the order in which they are passed
    nodes: tuple[Node, ...]
    outputs: tuple[tuple[Operand, int], ...]  # an operand, and the node that is stored in it

    @cached_property
    def positions(self) -> dict[str, int]:
        """Each operand's position among an entry's tensors, by its name."""
        return {operand.name: position for position, operand in enumerate(self.operands)}

    @cached_property
    def written(self) -> frozenset[int]:
        """The positions of the operands that have an output."""
        return frozenset(self.positions[operand.name] for operand, _ in self.outputs)

    @cached_property
    def block_size(self) -> int:
        """The elements of a block, or 0 if no operand has a value for each block."""
        return max(operand.block_size for operand in self.operands)

    @property
    def has_blocks(self) -> bool:
        """Whether an operand has a value for each block."""
        return bool(self.block_size)

    @cached_property
    def totals(self) -> tuple[int, ...]:
        """The nodes that are sums over all of a step's entries."""
        return tuple(index for index, node in enumerate(self.nodes) if node.op is Op.TOTAL)

    @cached_property
    def needs_schedule(self) -> bool:
        """Whether it looks beyond one element at a time, and so has to be scheduled before a back end can run it."""
        return self.has_rows or any(node.op in (*REDUCTIONS, Op.SIZE, Op.TOTAL) or node.call for node in self.nodes)

    @cached_property
    def matrix_calls(self) -> tuple[tuple[MatrixCall, tuple[int, ...]], ...]:
        """Its calls on matrices, in order, each with its input nodes. It is cut at those before it is scheduled."""
        return tuple(dict.fromkeys((node.call, node.args) for node in self.nodes if node.call))

    def bound_calls(self, scalars: Sequence[Any]) -> tuple[MatrixCall, ...]:
        """Returns those calls, with the values of the scalar arguments in place of their names."""

        def bound(argument: Any) -> Any:
            if isinstance(argument, ScalarName):
                return scalars[self.scalars.index(argument.name)]
            return tuple(map(bound, argument)) if type(argument) is tuple else argument

        return tuple(call._replace(arguments=bound(call.arguments)) for call, _ in self.matrix_calls)

    @cached_property
    def has_rows(self) -> bool:
        """Whether it has values for rows, columns or any other partial domain."""
        return any(x.domain.is_partial for values in (self.operands, self.nodes) for x in values)

    def operands_in(self, domain: Domain) -> list[int]:
        """The positions of the operands of one domain."""
        return [position for position, operand in enumerate(self.operands) if operand.domain is domain]

    def nodes_in(self, domain: Domain) -> list[tuple[int, Node]]:
        """The nodes of one domain, each with its index."""
        return [(index, node) for index, node in enumerate(self.nodes) if node.domain is domain]

    @cached_property
    def element_outputs(self) -> tuple[tuple[int, int], ...]:
        """The position and the node of each output that has a value for each element."""
        return self._outputs_in(Domain.ELEMENT)

    @cached_property
    def scalar_outputs(self) -> tuple[tuple[int, int], ...]:
        """The position and the node of each output that is one number."""
        return self._outputs_in(Domain.TENSOR)

    def _outputs_in(self, domain: Domain) -> tuple[tuple[int, int], ...]:
        return tuple((self.positions[operand.name], node) for operand, node in self.outputs if operand.domain is domain)

    @cached_property
    def uniforms(self) -> tuple[int, ...]:
        """The nodes that are computed once for a tensor, and then read for each of its elements."""
        read = {arg for node in self.nodes if node.domain is not Domain.TENSOR for arg in node.args}
        read.update(node for operand, node in self.outputs if operand.domain is not Domain.TENSOR)
        return tuple(sorted(node for node in read if self.nodes[node].domain is Domain.TENSOR))

    def __str__(self) -> str:
        """Prints the graph, one node a line."""
        names = ", ".join([*(operand.name for operand in self.operands), "*", *self.scalars]).removesuffix(", *")
        lines = [f"graph({names}):"]
        for index, node in enumerate(self.nodes):
            call = " ".join(filter(None, [str(node.op), node.label, ", ".join(f"%{arg}" for arg in node.args)]))
            lines.append(f"  %{index}: {node.dtype.name.lower()}[{node.domain!s}] = {call}")
        return "\n".join([*lines, *(f"  {operand.name} <- %{node}" for operand, node in self.outputs)])
