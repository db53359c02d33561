"""Collects what is computed from values into a graph."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from numbers import Real

from fusestep._compiler.frontend.values import Value, sign_of
from fusestep._compiler.ir.graph import Graph, Node

_intern = cache(Graph)


class Tracer:
    """Hands out leaves, and collects what is computed from them. Equal expressions become one node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Node, int] = {}

    def column(self, per_element: bool = True) -> Value:
        """A new tensor of the row. `graph` gives it its place."""
        return Value(self, self._add(Node("column", per_element=per_element, place=len(self.nodes))))

    def number(self, index: int, sign: int | None = None) -> Value:
        """A run-time number. If `sign` is given, a rule may branch on it."""
        return Value(self, self._add(Node("number", place=index)), sign)

    def apply(self, op: str, *operands: Value | float) -> Value:
        args = tuple(map(self._node_of, operands))
        per_element = any(self.nodes[arg].per_element for arg in args)
        if per_element and op in ("pow", "exp", "log"):
            raise TypeError(
                "a rule takes powers, exp and log of scalars only. For elements, write `x * x` or `x.sqrt()`: "
                "the constant exponents 2, 3, 0.5, -0.5, -1 and -2 work too"
            )
        if op == "where" and args[1] == args[2]:
            return Value(self, args[1])
        return Value(self, self._add(Node(op, args, per_element)))

    def on_bits(self, op: str, *operands: Value, place: int = 0) -> Value:
        """One of `bits.OPERATIONS`, which belong to the element stage."""
        return Value(self, self._add(Node(op, tuple(map(self._node_of, operands)), True, place)))

    def value(self, operand: Value | float) -> Value:
        return Value(self, self._node_of(operand), None if isinstance(operand, Value) else sign_of(operand))

    def needs(self, results: Iterable[Value | float]) -> set[int]:
        """The nodes on which some results depend."""
        needed = set(map(self._node_of, results))
        for index in reversed(range(len(self.nodes))):
            if index in needed:
                needed.update(self.nodes[index].args)
        return needed

    def graph(self, columns: Sequence[Value], results: Mapping[int, Value | float], integers: int = 0) -> Graph:
        """The graph that stores `results[i]` in `columns[i]`. Per-element columns must come first."""
        places = {column.node: place for place, column in enumerate(columns)}
        elements = sum(self.nodes[column.node].per_element for column in columns)
        renumbered = {old: new for new, old in enumerate(sorted(self.needs(results.values())))}
        nodes = []
        for old in renumbered:
            node = self.nodes[old]
            args = tuple(renumbered[arg] for arg in node.args)
            nodes.append(node._replace(args=args, place=places[old] if node.op == "column" else node.place))
        outputs = tuple((place, renumbered[self._node_of(results[place])]) for place in sorted(results))
        if any(place >= elements and nodes[node].per_element for place, node in outputs):
            raise TypeError("a rule cannot compute scalar state from a tensor's elements")
        return _intern(tuple(nodes), outputs, elements, len(columns), integers)

    def _node_of(self, operand: Value | float) -> int:
        if isinstance(operand, Value):
            if operand.tracer is not self:
                raise TypeError("a rule cannot keep values from one call to the next: declare them as state")
            return operand.node
        if not isinstance(operand, Real):
            raise TypeError(
                f"a rule computes with its arguments and with Python numbers, but met {type(operand).__name__}. "
                "A tensor, or anything else that may change, must be one of its arguments"
            )
        # The place tells -0.0 from 0.0, which are equal as keys.
        return self._add(Node("constant", place=math.copysign(1, operand) < 0, constant=float(operand)))

    def _add(self, node: Node) -> int:
        if node not in self._known:
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
        return self._known[node]
