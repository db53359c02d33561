"""Cuts a graph at its call of a function on matrices, into two graphs that any back end can run."""

from functools import lru_cache

from fusestep._compiler.frontend.tracer import Traced, Tracer
from fusestep._compiler.ir import CACHE_SIZE, Graph, Operand, Role

MATRIX = Operand(Role.TENSOR, "matrix")


@lru_cache(CACHE_SIZE)
def split_at_call(graph: Graph) -> tuple[Graph, Graph]:
    """Returns the graph that writes the call's argument into one more operand, and the one that reads its result there.

    Only the second writes the entry's own tensors. It computes anew whatever else it needs of the first.
    """
    tracer, values = Tracer(), list[Traced]()
    for node in graph.nodes:
        if node.call:
            argument = values[node.args[0]]
        values.append(tracer.load(MATRIX) if node.call else tracer.record(node, [values[arg] for arg in node.args]))
    operands, outputs = [*graph.operands, MATRIX], {operand: values[index] for operand, index in graph.outputs}
    return tracer.graph(operands, graph.scalars, {MATRIX: argument}), tracer.graph(operands, graph.scalars, outputs)
