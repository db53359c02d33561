"""Finds what a rule does with each slot of its state, which decides how few bits the slot can bear.

Unless a function speaks of keys, a slot goes by the name of its operand: the label of the node that loads it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from fusestep._compiler.frontend.slots import FROM_PARAM, PerElement, Slot, operand_of
from fusestep._compiler.ir import GRAD, PARAM, Domain, Graph, Op
from fusestep._compiler.ir.graph import sources
from fusestep._compiler.ir.intervals import parts_of


def found_in(graphs: Sequence[Graph], *searches: Callable[[Graph], Iterator[str]]) -> set[str]:
    """Returns all that some of this module's searches yield for any of the graphs."""
    return {name for search in searches for graph in graphs for name in search(graph)}


def holding_weights(declared: Mapping[str, Slot], graphs: Sequence[Graph]) -> set[str]:
    """Returns the keys of the slots that start as the weights, or are computed from them."""
    computed = found_in(graphs, _computed_from_weights)
    return {
        key
        for key, slot in declared.items()
        if isinstance(slot, PerElement) and (slot.first == FROM_PARAM or operand_of(key, slot).name in computed)
    }


def needing_all_bits(declared: Mapping[str, Slot], graphs: Sequence[Graph]) -> set[str]:
    """Returns the keys of the slots that must not be rounded to 16 bits or fewer."""
    differences = found_in(graphs, _cancelling)
    return holding_weights(declared, graphs) | {
        key
        for key, slot in declared.items()
        if isinstance(slot, PerElement) and (slot.min_bits == 32 or operand_of(key, slot).name in differences)
    }


def written(graph: Graph) -> Iterator[str]:
    """Yields the keys of the slots that a step changes."""
    return (operand.key for operand, _ in graph.outputs)


def _computed_from_weights(graph: Graph) -> Iterator[str]:
    """Yields the slots that are computed from the new weights, or from the old ones without the gradient."""
    weights = dict(graph.outputs).get(PARAM)
    for operand, index in graph.outputs:
        names = _labels(graph, inputs := _sources(graph, index))
        is_changed = weights is not None and graph.nodes[weights].op is not Op.LOAD
        if (is_changed and weights in inputs) or (PARAM.name in names and GRAD.name not in names):
            yield operand.name


def steering_weights(graph: Graph) -> Iterator[str]:
    """Yields the keys of the slots on which the new weights depend in any way, also through a sum."""
    names = _labels(graph, sources(graph.nodes, (index for operand, index in graph.outputs if operand == PARAM)))
    return (operand.key for operand in graph.operands if operand.name in names)


def counting_steps(graph: Graph) -> Iterator[str]:
    """Yields the keys of the numbers in the state, or in the group, that grow by one."""
    for operand, index in graph.outputs:
        node = graph.nodes[index]
        terms = {graph.nodes[arg].label for arg in node.args}
        if operand.domain is Domain.TENSOR and node.op is Op.ADD and terms == {operand.name, "1.0"}:
            yield operand.key


def accumulating(graph: Graph) -> Iterator[str]:
    """Yields the slots that are only added to or subtracted from. Their rounding errors never fade."""
    for operand, index in graph.outputs:
        uses = [
            (graph.nodes[term].op, times)
            for term, times in parts_of(graph, index, Op.ADD, Op.SUB).items()
            if term != index and operand.name in _labels(graph, _sources(graph, term))
        ]
        if uses == [(Op.LOAD, 1)]:
            yield operand.name


def _cancelling(graph: Graph) -> Iterator[str]:
    """Yields the slots whose difference is a divisor, as in a centered variance. Rounding could take that to zero."""
    state = {operand.name for operand in graph.operands[2:] if operand.domain is Domain.ELEMENT}
    for index in _in_divisors(graph):
        if (node := graph.nodes[index]).op is Op.SUB:
            left, right = (_labels(graph, _sources(graph, arg)) & state for arg in node.args)
            yield from left | right if left and right else ()


def magnified(graph: Graph, signed: set[str], unsigned: set[str]) -> Iterator[str]:
    """Yields the signed slots that are divided by state which could be far below their least code.

    The root of an unsigned code cannot: it spans no more octaves than the signed code does.
    """
    state = {operand.name for operand in graph.operands[2:] if operand.domain is not Domain.TENSOR}

    def state_in(index: int, stop: Op | None = None) -> set[str]:
        return _labels(graph, _sources(graph, index, stop)) & state

    def may_be_tiny(divisor: int) -> bool:
        not_under_a_root = state_in(divisor, stop=Op.SQRT)
        return bool(((state_in(divisor) - unsigned) | not_under_a_root) - signed)

    quotients = {index for index, node in enumerate(graph.nodes) if node.op is Op.DIV and may_be_tiny(node.args[1])}
    for index, node in graph.nodes_in(Domain.ELEMENT):
        if index in quotients:
            yield from state_in(node.args[0]) & signed
        if node.op is Op.MUL:  # by a reciprocal
            for factor, other in (node.args, node.args[::-1]):
                if graph.nodes[other].domain is not Domain.TENSOR and quotients & _sources(graph, other):
                    yield from state_in(factor) & signed


def in_matrices(graph: Graph) -> Iterator[str]:
    """Yields what goes into a function of matrices, which may magnify any error, unless it says `bears_8_bits`."""
    for node in graph.nodes:
        if node.call and not getattr(node.call.function, "bears_8_bits", False):
            yield from (label for arg in node.args for label in _labels(graph, _sources(graph, arg)))


def divisors(graph: Graph) -> Iterator[str]:
    """Yields the slots with which a divisor or a square root could shrink."""
    yield from _labels(graph, _in_divisors(graph))


def _in_divisors(graph: Graph) -> set[int]:
    """Returns the nodes with which an element's divisor or square root could shrink. Squares are not entered."""
    nodes = graph.nodes_in(Domain.ELEMENT)
    found = {node.args[-1] for _, node in nodes if node.op in (Op.DIV, Op.SQRT)}
    for index, node in reversed(nodes):
        if index in found:
            factors = [arg for arg, power in parts_of(graph, index, Op.MUL).items() if power % 2]
            found.update(factors if node.op is Op.MUL else node.args[node.op is Op.WHERE :])
    return found


def _labels(graph: Graph, nodes: set[int]) -> set[str]:
    return {graph.nodes[index].label for index in nodes}


def _sources(graph: Graph, index: int, stop: Op | None = None) -> set[int]:
    """Returns a node and those from which it is computed. Scalars, and the operation `stop`, are not looked into."""
    return sources(graph.nodes, [index], lambda node: node.domain is not Domain.TENSOR and node.op is not stop)
