"""Checks that a graph is well formed, so that back ends need not."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_

from fusestep._compiler.ir.graph import Domain, Graph, Node, Operand
from fusestep._compiler.ir.ops import REDUCTIONS, DType, Op


def verify(graph: Graph) -> None:
    """Raises ValueError, with the graph printed, if it breaks a rule of the IR."""
    if errors := list(_errors(graph)):
        raise ValueError(f"malformed graph: {'; '.join(errors)}\n{graph}")


def infer(op: Op, args: Sequence[Node]) -> Node | None:
    """Returns a node with the domain and dtype that an operation gives, or None if it does not take such arguments."""
    if op is Op.MATRIX_CALL:
        return Node(op, (), Domain.ELEMENT) if args and all(arg.dtype is DType.FLOAT for arg in args) else None
    if len(args) != len(op.type.args):
        return None
    pairs = list(zip(op.type.args, args, strict=True))[op is Op.WHERE :]  # a condition may have either dtype
    shared = {arg.dtype for wanted, arg in pairs if wanted is None}
    domain = reduce(or_, (arg.domain for arg in args), Domain.TENSOR)
    if len(shared) > 1 or any(wanted not in (None, arg.dtype) for wanted, arg in pairs):
        return None
    if domain is not Domain.TENSOR and not op.type.on_elements:
        return None
    if op is Op.BLOCK_MAXIMUM:
        return Node(op, (), Domain.BLOCK, DType.INT) if domain is Domain.ELEMENT else None
    return Node(op, (), domain, op.type.result or shared.pop())


def load_of(operand: Operand) -> Node:
    """Returns the node that reads an operand."""
    return Node(Op.LOAD, (), operand.domain, DType.FLOAT if operand.dtype is None else DType.INT, operand.name)


def _has_its_type(node: Node, inferred: Node | None) -> bool:
    if inferred is None or inferred.dtype is not node.dtype:
        return False
    return node.domain in inferred.domain and (node.domain is not inferred.domain) == (node.op in REDUCTIONS)


def _errors(graph: Graph) -> Iterator[str]:
    if not graph.operands or graph.operands[0].domain is not Domain.ELEMENT:
        yield "the first operand must have a value for each element"
    if len(graph.positions) < len(graph.operands) or len(set(graph.scalars)) < len(graph.scalars):
        yield "names must be distinct"
    leaves = {Node(Op.INDEX, (), Domain.ELEMENT, DType.INT), *map(load_of, graph.operands)}
    leaves |= {Node(Op.SCALAR, label=name) for name in graph.scalars}
    for index, node in enumerate(graph.nodes):
        if not all(0 <= arg < index for arg in node.args):
            yield f"%{index} reads a node that does not come before it"
        elif not node.op.type.args:
            if not (node in leaves or (node.op in (Op.CONSTANT, Op.SIZE) and node.domain is Domain.TENSOR)):
                yield f"%{index} is not one of the graph's inputs"
        elif not _has_its_type(node, infer(node.op, [graph.nodes[arg] for arg in node.args])):
            yield f"%{index} has the wrong arguments or type"
    if len({operand for operand, _ in graph.outputs}) < len(graph.outputs):
        yield "an operand is written twice"
    for operand, index in graph.outputs:
        if operand not in graph.operands or not 0 <= index < len(graph.nodes):
            yield f"the output {operand.name} has no operand or no node"
        elif graph.nodes[index].domain not in operand.domain or graph.nodes[index].dtype is not load_of(operand).dtype:
            yield f"{operand.name} cannot hold %{index}"
