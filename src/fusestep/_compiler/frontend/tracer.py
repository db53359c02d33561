"""Records what is computed from traced values as a graph."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from numbers import Real
from operator import and_, eq, le, lt, ne, or_
from typing import Any
from weakref import WeakValueDictionary

from fusestep._compiler.frontend.integers import Integer
from fusestep._compiler.frontend.shapes import SCALAR, AspectNeeded, KindNeeded, Shape, TensorKind
from fusestep._compiler.frontend.values import Value, sign_of
from fusestep._compiler.ir import CACHE_SIZE, REDUCTIONS, Domain, DType, Graph, Node, Op, Operand
from fusestep._compiler.ir.graph import sources
from fusestep._compiler.ir.verifier import infer, load_of, verify
from fusestep._native import Limit

Traced = Any  # a Value, or an Integer where the node's dtype is INT
Outputs = Mapping[Operand, Traced]

_COMPARISONS = {Op.LT: lt, Op.LE: le, Op.EQ: eq, Op.NE: ne}
_COLUMNS, _ROWS = hex(0b01), hex(0b10)  # the labels of those sizes


class Tracer:
    """Hands out a graph's inputs, and records what is computed from them. Equal expressions become one node."""

    def __init__(self, kind: TensorKind | None = None) -> None:
        self.nodes: list[Node] = []
        self._indices: dict[Node, int] = {}
        self._kind = kind
        self._totals = 0

    @property
    def kind(self) -> TensorKind:
        """The kind of the first operand."""
        if self._kind is None:
            raise KindNeeded
        return self._kind

    def load(self, operand: Operand) -> Traced:
        """Returns an operand's old value."""
        return self._traced(self._add(load_of(operand)))

    def scalar(self, name: str, sign: int | None = None) -> Value:
        """Returns a scalar argument. If its sign is given, a rule may branch on it."""
        return Value(self, self._add(Node(Op.SCALAR, label=name)), sign)

    def index(self) -> Integer:
        """Returns the element's position in its tensor's memory."""
        return Integer(self, self._add(Node(Op.INDEX, (), Domain.ELEMENT, DType.INT)))

    def integer(self, number: int) -> Integer:
        """Returns an integer constant."""
        return Integer(self, self._node_of(number, DType.INT))

    def value(self, number: Value | float) -> Value:
        """Returns a Python number as a constant, and a traced value as a copy."""
        if isinstance(number, Value):
            return self.shaped(self._node_of(number), number._shape)
        return Value(self, self._node_of(number), sign_of(number))

    def shaped(self, node: int, shape: Shape) -> Value:
        """Returns a node as a value of some shape."""
        return Value(self, node, None, shape)

    def size(self, axes: int) -> Value:
        """Returns the product of the sizes of some dimensions, which are given as bits."""
        return self.shaped(self._add(Node(Op.SIZE, label=hex(axes))), SCALAR) if axes else self.value(1)

    def outcome_of(self, index: int) -> bool | None:
        """Returns the result of a node that compares the sizes of the last two dimensions, and None for any other."""
        node = self.nodes[index]
        labels = [self.nodes[arg].label if self.nodes[arg].op is Op.SIZE else "" for arg in node.args]
        if node.op not in _COMPARISONS or sorted(labels) != [_COLUMNS, _ROWS]:
            return None
        if (aspect := self.kind.aspect) is None:
            raise AspectNeeded
        return bool(_COMPARISONS[node.op](aspect if labels[0] == _ROWS else -aspect, 0))

    def reduce(self, op: Op, node: int, domain: Domain) -> int:
        """Records a reduction, and returns its node."""
        if self.nodes[node].domain in domain:  # there is nothing to reduce
            return self.apply(Op.MUL, *[self._traced(node)] * 2).node if op is Op.SUM_SQUARES else node
        return self._add(Node(op, (node,), domain & self.nodes[node].domain))

    def total(self, term: Value) -> Value:
        """Records the sum of a scalar over all of a step's entries."""
        needed = sources(self.nodes, [term.node])
        if self._totals == Limit.MAX_TOTALS or any(self.nodes[index].op is Op.TOTAL for index in needed):
            raise TypeError(
                f"a rule can take {Limit.MAX_TOTALS} sums over all tensors, none of which depends on another"
            )
        self._totals += 1
        return self.shaped(self._add(Node(Op.TOTAL, (term.node,), label=str(self._totals - 1))), SCALAR)

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        """Returns the shape of an operation's result."""
        result = Shape(reduce(or_, (x.domain for x in shapes)), reduce(and_, (x.dropped for x in shapes)))
        moved = (shape for shape in shapes if shape.domain and shape.dropped != result.dropped)
        if not all(shape.lines_up_in(result, self.kind.ndim) for shape in moved):
            raise TypeError("the dimensions of these values do not line up: reduce with keepdim=True")
        return result

    def apply(self, op: Op, *args: Traced, constants: DType = DType.FLOAT) -> Traced:
        """Records one operation. Python numbers among its arguments get the dtype `constants`."""
        indices = tuple(self._node_of(arg, constants) for arg in args)
        if op is Op.WHERE and indices[1] == indices[2]:
            return self._traced(indices[1])
        if (node := infer(op, [self.nodes[index] for index in indices])) is None:
            raise TypeError(f"{op} cannot take these values" if op.type.on_elements else "`%` works on scalars only")
        return self._traced(self._add(node._replace(args=indices)))

    def record(self, node: Node, args: Sequence[Traced]) -> Traced:
        """Records another graph's node, with these arguments."""
        if args and node.op not in (*REDUCTIONS, Op.TOTAL, Op.MATRIX_CALL):
            return self.apply(node.op, *args)
        return self._traced(self._add(node._replace(args=tuple(arg.node for arg in args))))

    def inline(self, graph: Graph, inputs: Outputs) -> dict[Operand, Traced]:
        """Records another graph's nodes, with `inputs` in place of some operands' old values. Returns its outputs."""
        replaced = {load_of(operand): value for operand, value in inputs.items()}
        values: list[Traced] = []
        for node in graph.nodes:
            values.append(replaced[node] if node in replaced else self.record(node, [values[i] for i in node.args]))
        return {operand: values[index] for operand, index in graph.outputs}

    def graph(self, operands: Sequence[Operand], scalars: Iterable[str], outputs: Outputs) -> Graph:
        """Returns the verified graph that stores `outputs`, less the nodes that they do not need."""
        results = {operand: self._node_of(outputs[operand]) for operand in operands if operand in outputs}
        if any(self.nodes[index].domain not in operand.domain for operand, index in results.items()):
            raise TypeError("a rule cannot compute scalar state from a tensor's elements, unless it reduces them")
        totals = [index for index, node in enumerate(self.nodes) if node.op is Op.TOTAL]  # a group's state may need one
        new = {old: new for new, old in enumerate(sorted(sources(self.nodes, [*results.values(), *totals])))}
        nodes = tuple(self.nodes[old]._replace(args=tuple(new[arg] for arg in self.nodes[old].args)) for old in new)
        return _interned(tuple(operands), tuple(scalars), nodes, tuple((o, new[old]) for o, old in results.items()))

    def _traced(self, index: int) -> Traced:
        return Integer(self, index) if self.nodes[index].dtype is DType.INT else Value(self, index)

    def _node_of(self, value: Traced, constants: DType = DType.FLOAT) -> int:
        if isinstance(value, Value | Integer):
            if value.tracer is not self:
                raise TypeError("a rule cannot keep values from one call to the next: declare them as state")
            return value.node
        if not isinstance(value, Real):
            raise TypeError(
                f"a rule computes with its arguments and with Python numbers, but met {type(value).__name__}. "
                "A tensor, or anything else that may change, must be one of its arguments"
            )
        literal = (int(float(value)) + 2**31) % 2**32 - 2**31 if constants is DType.INT else float(value)
        return self._add(Node(Op.CONSTANT, dtype=constants, label=repr(literal)))

    def _add(self, node: Node) -> int:
        if node not in self._indices:
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        return self._indices[node]


_living: WeakValueDictionary[tuple[Any, ...], Graph] = WeakValueDictionary()


@lru_cache(CACHE_SIZE)
def _interned(*fields: Any) -> Graph:
    """Returns the one graph with these fields. Recent ones are kept, and older ones found while a rule holds them."""
    if (graph := _living.get(fields)) is None:
        verify(graph := Graph(*fields))
        _living[fields] = graph
    return graph
