"""Values whose operators record a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from fusestep._expressions.graph import Graph, Node

_intern = cache(Graph)


class Value:
    """A number, or a tensor's element, while a rule is traced. Methods follow `torch.Tensor`'s."""

    def __init__(self, tracer: Tracer, node: int, nonzero: bool | None = None) -> None:
        self.tracer = tracer
        self.node = node
        self._nonzero = nonzero

    def __bool__(self) -> bool:
        if self._nonzero is None:
            raise TypeError("in a rule, `if` can only ask whether a hyperparameter is zero")
        return self._nonzero

    def __eq__(self, other: object) -> bool:
        raise TypeError("a rule cannot compare values: to test a hyperparameter for zero, write `if name:`")

    def __add__(self, other: Value | float) -> Value:
        return self.tracer.apply("add", self, other)

    def __radd__(self, other: float) -> Value:
        return self.tracer.apply("add", other, self)

    def __sub__(self, other: Value | float) -> Value:
        return self.tracer.apply("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.tracer.apply("sub", other, self)

    def __mul__(self, other: Value | float) -> Value:
        return self.tracer.apply("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return self.tracer.apply("mul", other, self)

    def __truediv__(self, other: Value | float) -> Value:
        return self.tracer.apply("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.tracer.apply("div", other, self)

    def __neg__(self) -> Value:
        return self.tracer.apply("neg", self)

    def __pow__(self, other: Value | float) -> Value:
        power = self.tracer.apply("pow", self, other)
        if self.tracer.nodes[power.node].per_element:
            raise TypeError("a rule takes powers of scalars only: for elements, write `x * x` or `x.sqrt()`")
        return power

    def sqrt(self) -> Value:
        return self.tracer.apply("sqrt", self)

    def maximum(self, other: Value | float) -> Value:
        return self.tracer.apply("maximum", self, other)

    def minimum(self, other: Value | float) -> Value:
        return self.tracer.apply("minimum", self, other)

    def lerp(self, end: Value | float, weight: Value | float) -> Value:
        return self.tracer.apply("lerp", self, end, weight)

    def detach(self) -> Value:
        return self.tracer.apply("detach", self)


class Tracer:
    """Hands out leaves, and collects what is computed from them. Equal expressions become one node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Node, int] = {}

    def column(self, per_element: bool = True) -> Value:
        """A new tensor of the row. `graph` gives it its place."""
        return Value(self, self._add(Node("column", per_element=per_element, place=len(self.nodes))))

    def number(self, index: int, nonzero: bool | None = None) -> Value:
        """A run-time number. If `nonzero` is given, a rule may branch on it."""
        return Value(self, self._add(Node("number", place=index)), nonzero)

    def apply(self, op: str, *operands: Value | float) -> Value:
        args = tuple(map(self._node_of, operands))
        return Value(self, self._add(Node(op, args, any(self.nodes[arg].per_element for arg in args))))

    def needs(self, results: Iterable[Value | float]) -> set[int]:
        """The nodes on which some results depend."""
        needed = set(map(self._node_of, results))
        for index in reversed(range(len(self.nodes))):
            if index in needed:
                needed.update(self.nodes[index].args)
        return needed

    def graph(self, columns: Sequence[Value], results: Mapping[int, Value | float]) -> Graph:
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
        return _intern(tuple(nodes), outputs, elements, len(columns))

    def _node_of(self, operand: Value | float) -> int:
        if isinstance(operand, Value):
            return operand.node
        return self._add(Node("constant", constant=float(operand)))

    def _add(self, node: Node) -> int:
        if node not in self._known:
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
        return self._known[node]
