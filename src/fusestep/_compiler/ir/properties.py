"""What can be proved about a graph, so that sparse tensors and skipped steps need no rules of their own."""

from functools import lru_cache

from fusestep._compiler.ir.graph import CACHE_SIZE, GRAD, Domain, Graph, Node, Operand
from fusestep._compiler.ir.ops import REDUCTIONS, Op
from fusestep._compiler.ir.verifier import load_of

_KEEP_ZERO = (Op.DIV, Op.NEG, Op.SQRT, Op.DETACH, Op.ABS, Op.SIGN, *REDUCTIONS)
_ROW = Domain.ELEMENT.without(1)


@lru_cache(CACHE_SIZE)
def keeps_rows_apart(graph: Graph) -> bool:
    """Returns whether the graph looks no further than along the last dimension, so that it can run on some rows."""
    if not graph.needs_schedule:
        return True
    domains = {operand.domain for operand in graph.operands} | {node.domain for node in graph.nodes}
    return domains <= {Domain.TENSOR, _ROW, Domain.ELEMENT} and not any(
        node.op in (Op.TOTAL, Op.MATRIX_CALL)
        or (node.op in REDUCTIONS and node.domain != _ROW)
        or (node.op is Op.SIZE and int(node.label, 16) != 1)
        for node in graph.nodes
    )


@lru_cache(CACHE_SIZE)
def ignores_zeros(graph: Graph, sparse: frozenset[Operand]) -> bool:
    """Returns whether the graph changes no element where all of the `sparse` operands are zero.

    For a graph with reductions, that goes for whole rows of zeros.
    """
    if not keeps_rows_apart(graph):
        return False
    zeros = set(map(load_of, sparse))
    equals: list[int | None] = []  # for each node: None if it is zero there, or else a node that it equals
    for index, node in enumerate(graph.nodes):
        args = [equals[arg] for arg in node.args]
        if node in zeros or (node.op is Op.MUL and None in args) or (node.op in _KEEP_ZERO and args[0] is None):
            equals.append(None)
        elif node.op in (Op.ADD, Op.SUB) and args[1] is None:
            equals.append(args[0])
        else:
            equals.append(args[1] if node.op is Op.ADD and args[0] is None else index)
    return all(
        operand in sparse if (same := equals[index]) is None else graph.nodes[same] == load_of(operand)
        for operand, index in graph.outputs
        if operand.domain is not Domain.TENSOR
    )


def can_skip_zeros(graph: Graph) -> bool:
    """Returns whether a zero gradient leaves all finite elements alone, provided that it does so for zeros.

    Beyond `ignores_zeros`, no factor may overflow, and a divisor must be least where the state is zero.
    """
    nodes = graph.nodes

    def is_tame(node: Node) -> bool:
        varying = [arg for arg in node.args if nodes[arg].domain is not Domain.TENSOR]
        if node.op is Op.DIV and node.args[1] in varying:
            divisor = nodes[node.args[1]]
            terms = [nodes[arg].op for arg in divisor.args if nodes[arg].domain is not Domain.TENSOR]
            return divisor.op is Op.ADD and terms in ([Op.SQRT], [Op.ABS])
        return len(set(varying)) == 1 if node.op is Op.MUL else node.op in (Op.LOAD, Op.ADD, Op.SUB, *_KEEP_ZERO)

    if graph.needs_schedule or GRAD not in graph.operands or not graph.element_outputs:
        return False
    return all(is_tame(node) for _, node in graph.nodes_in(Domain.ELEMENT)) and ignores_zeros(graph, frozenset({GRAD}))


def guard_of(graph: Graph) -> int | None:
    """Returns a uniform that, where it is not zero, leaves every element as it was. None if there is none."""
    flags = set()
    for position, index in graph.element_outputs:
        node = graph.nodes[index]
        if node.op is not Op.WHERE or graph.nodes[node.args[1]] != load_of(graph.operands[position]):
            return None
        flags.add(node.args[0])
    return flags.pop() if len(flags) == 1 and flags <= set(graph.uniforms) else None


def fits_bfloat16(graph: Graph, index: int) -> bool:
    """Returns whether a node's low 16 bits were masked off, so that storing it as bfloat16 needs no rounding."""
    node = graph.nodes[index]
    if node.op is not Op.FROM_BITS or (masked := graph.nodes[node.args[0]]).op is not Op.AND:
        return False
    mask = graph.nodes[masked.args[1]]
    return mask.op is Op.CONSTANT and not int(mask.constant) & 0xFFFF
