"""Cuts a graph at its calls of functions on matrices, into graphs that any back end can run."""

from functools import lru_cache
from typing import NamedTuple

from fusestep._compiler.frontend.tracer import Traced, Tracer
from fusestep._compiler.ir import CACHE_SIZE, Graph, Operand, Role
from fusestep._native import Limit


class Buffers(NamedTuple):
    """Where a call finds its inputs, among the temporaries of a parameter's size. Its results overwrite them."""

    first: int
    inputs: int
    outputs: int

    @property
    def end(self) -> int:
        return self.first + max(self.inputs, self.outputs)


class Pieces(NamedTuple):
    """A graph that is cut. Each piece has the entry's operands, and then one for each buffer."""

    graphs: tuple[Graph, ...]  # one that writes each call's inputs, and a last one that writes the entry's tensors
    buffers: tuple[Buffers, ...]  # of each call


@lru_cache(CACHE_SIZE)
def split_at_calls(graph: Graph) -> Pieces:
    """Returns the pieces. Each reads the results of earlier calls, and computes anew whatever else it needs."""
    buffers, count = {}, 0
    for call, args in graph.matrix_calls:
        buffers[call, args] = Buffers(count, len(args), call.outputs)
        count = buffers[call, args].end
    if count > (room := Limit.MAX_OPERANDS - len(graph.operands)):
        raise TypeError(f"this rule's calls of map_matrices need {count} temporaries, but there is room for {room}")
    added = [Operand(Role.TENSOR, f"matrix{index}") for index in range(count)]

    tracer, values = Tracer(), list[Traced]()
    for node in graph.nodes:
        if node.call:
            values.append(tracer.load(added[buffers[node.call, node.args].first + int(node.label)]))
        else:
            values.append(tracer.record(node, [values[arg] for arg in node.args]))
    written = [list(zip(added[place.first :], args, strict=False)) for (_, args), place in buffers.items()]
    graphs = (
        tracer.graph([*graph.operands, *added], graph.scalars, {operand: values[at] for operand, at in outputs})
        for outputs in (*written, graph.outputs)
    )
    return Pieces(tuple(graphs), tuple(buffers.values()))
