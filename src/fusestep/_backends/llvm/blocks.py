"""Loops over the blocks of a graph that has values for each block.

A block is swept once for each round of maxima. What a later sweep needs of an earlier one waits on the stack.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from llvmlite import ir

from fusestep._backends.llvm.emitter import I32, I64, POINTER, Emitter, vector
from fusestep._compiler.ir import Domain, DType, Graph, Op
from fusestep._native import Limit

Evaluate = Callable[[int, list[Any], Any, int], Any]  # a node, its arguments, an index into its domain, and lanes
Store = Callable[[int, int, Any, Any], None]  # an operand's position, a node, an index, and the node's value

_SIZE = Limit.CODE_BLOCK


class Blocks:
    """Emits a graph's element stage."""

    def __init__(
        self, e: Emitter, graph: Graph, uniforms: Mapping[int, Any], working: Any, evaluate: Evaluate, store: Store
    ) -> None:
        self.e, self.graph, self.evaluate, self.store = e, graph, evaluate, store
        self.shared = dict(uniforms)  # and the current block's values
        self.sweep_of = _sweeps(graph)
        self.saved: dict[int, tuple[Any, Any]] = {}  # for a node, its buffer and that buffer's element type
        for index, node in graph.nodes_in(Domain.ELEMENT):
            for arg in node.args:
                is_earlier = graph.nodes[arg].domain is Domain.ELEMENT and self.sweep_of[arg] < self.sweep_of[index]
                if is_earlier and arg not in self.saved:
                    element = I32 if graph.nodes[arg].dtype is DType.INT else working
                    buffer = e.alloca(element, _SIZE)
                    buffer.type, buffer.align = POINTER, 64  # opaque, so that vectors can be stored there
                    self.saved[arg] = buffer, element

    def loop(self, begin: Any, end: Any, lanes: int) -> None:
        """Emits the loop. `begin` is where a block begins, and only the last one may be short."""
        self.e.loop(begin, self.e.add(end, I64(_SIZE - 1)), _SIZE, partial(self._block, end, lanes))

    def _block(self, end: Any, lanes: int, begin: Any, _: None) -> None:
        e, graph, shared = self.e, self.graph, self.shared
        number, end = e.udiv(begin, I64(_SIZE)), e.intrinsic("smin", end, e.add(begin, I64(_SIZE)))
        for sweep in range(max(self.sweep_of) + 1):
            for index, node in graph.nodes_in(Domain.BLOCK):
                if self.sweep_of[index] == sweep and node.op is not Op.BLOCK_MAXIMUM:
                    shared[index] = self.evaluate(index, [shared[arg] for arg in node.args], number, 1)
            self._sweep(sweep, begin, end, lanes)
        for operand, index in graph.outputs:
            if operand.domain is Domain.BLOCK:
                self.store(graph.positions[operand.name], index, number, shared[index])

    def _sweep(self, sweep: int, begin: Any, end: Any, widest: int) -> None:
        e, graph = self.e, self.graph
        nodes = [(index, node) for index, node in graph.nodes_in(Domain.ELEMENT) if self.sweep_of[index] == sweep]
        maxima = {
            index: node.args[0]
            for index, node in graph.nodes_in(Domain.BLOCK)
            if node.op is Op.BLOCK_MAXIMUM and self.sweep_of[index] == sweep + 1
        }

        def body(lanes: int, splats: dict[int, Any], at: Any, largest: Any) -> Any:
            values, offset = dict(splats), e.sub(at, begin)
            for index, node in nodes:
                for arg in node.args:
                    if arg not in values:
                        buffer, element = self.saved[arg]
                        values[arg] = e.load(e.at(buffer, element, offset), typ=vector(element, lanes))
                values[index] = self.evaluate(index, [values[arg] for arg in node.args], at, lanes)
                if index in self.saved:
                    e.store(values[index], e.at(*self.saved[index], offset))
            for position, index in graph.element_outputs:
                if self.sweep_of[index] == sweep:
                    self.store(position, index, at, values[index])
            for slot, arg in enumerate(maxima.values()):
                largest = e.insert_value(
                    largest, e.apply(Op.MAXIMUM, e.extract_value(largest, slot), values[arg]), slot
                )
            return largest

        self.shared.update(dict.fromkeys(maxima, I32(-(2**31))))
        position = begin
        for lanes in (widest, 1):  # one body serves whole vectors and the tail
            splats = {index: e.splat(value, lanes) for index, value in self.shared.items()}
            largest = ir.LiteralStructType([vector(I32, lanes)] * len(maxima))(None)
            for slot, index in enumerate(maxima):
                largest = e.insert_value(largest, splats[index], slot)
            position, largest = e.loop(position, end, lanes, partial(body, lanes, splats), largest if maxima else None)
            for slot, index in enumerate(maxima):
                self.shared[index] = e.largest_lane(e.extract_value(largest, slot))


def _sweeps(graph: Graph) -> list[int]:
    """Returns the sweep that computes each node: the first that can, so that all loads come before any store."""
    sweeps: list[int] = []
    for node in graph.nodes:
        sweeps.append(max((sweeps[arg] for arg in node.args), default=0) + (node.op is Op.BLOCK_MAXIMUM))
    return sweeps
