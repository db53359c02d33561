"""Loops over the blocks of a graph that has values for each block.

A block is swept once for each round of maxima, and once more to store its results. What a later sweep needs of an
earlier one waits on the stack.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from llvmlite import ir

from fusestep._backends.llvm.emitter import I32, I64, POINTER, Emitter, vector
from fusestep._compiler.ir import Domain, DType, Graph, Op

Evaluate = Callable[[int, list[Any], Any, int], Any]  # a node, its arguments, an index into its domain, and lanes
Store = Callable[[int, int, Any, Any], None]  # an operand's position, a node, an index, and the node's value


class Blocks:
    """Emits a graph's element stage."""

    def __init__(
        self, e: Emitter, graph: Graph, uniforms: Mapping[int, Any], working: Any, evaluate: Evaluate, store: Store
    ) -> None:
        self.e, self.graph, self.evaluate, self.store = e, graph, evaluate, store
        self.uniforms = uniforms
        self.ready = _first_sweeps(graph)
        self.sweeps, saved = _schedule(graph, self.ready)
        self.buffers: dict[int, tuple[Any, Any]] = {}  # for a node, its buffer and that buffer's element type
        for index in sorted(saved):
            element = I32 if graph.nodes[index].dtype is DType.INT else working
            buffer = e.alloca(element, graph.block_size)
            buffer.type, buffer.align = POINTER, 64  # opaque, so that vectors can be stored there
            self.buffers[index] = buffer, element

    def loop(self, begin: Any, end: Any, lanes: int) -> None:
        """Emits the loop. `begin` is where a block begins, and only the last one may be short."""
        e, size = self.e, self.graph.block_size
        last, _ = e.loop(begin, end, size, lambda at, _: self._block(at, I64(size), [lanes]))
        with e.if_then(e.icmp_signed("<", last, end)):  # one body serves whole vectors and the tail
            self._block(last, e.sub(end, last), [lanes, 1])

    def _block(self, begin: Any, size: Any, widths: list[int]) -> None:
        graph, shared, number = self.graph, dict(self.uniforms), self.e.udiv(begin, I64(self.graph.block_size))
        for sweep in range(len(self.sweeps)):
            for index, node in graph.nodes_in(Domain.BLOCK):
                if _is_last_index(graph, index):
                    shared[index] = self.evaluate(node.args[0], [], self.e.sub(self.e.add(begin, size), I64(1)), 1)
                elif self.ready[index] == sweep and node.op is not Op.BLOCK_MAXIMUM:
                    shared[index] = self.evaluate(index, [shared[arg] for arg in node.args], number, 1)
            self._sweep(sweep, shared, begin, size, widths)
        for operand, index in graph.outputs:
            if operand.domain is Domain.BLOCK:
                self.store(graph.positions[operand.name], index, number, shared[index])

    def _sweep(self, sweep: int, shared: dict[int, Any], begin: Any, size: Any, widths: list[int]) -> None:
        """`shared` has the uniforms and the block's values so far, and gets this sweep's maxima."""
        e, graph, maxima = self.e, self.graph, _maxima(self.graph, self.ready, sweep)

        def body(lanes: int, splats: dict[int, Any], offset: Any, largest: Any) -> Any:
            values, at = dict(splats), e.add(begin, offset)
            for index in (index for index in self.sweeps[sweep] if index not in splats):
                for arg in graph.nodes[index].args:
                    if arg not in values:
                        buffer, element = self.buffers[arg]
                        values[arg] = e.load(e.at(buffer, element, offset), typ=vector(element, lanes))
                values[index] = self.evaluate(index, [values[arg] for arg in graph.nodes[index].args], at, lanes)
            for index in self.buffers.keys() & self.sweeps[sweep]:
                e.store(values[index], e.at(*self.buffers[index], offset))
            for position, index in graph.element_outputs if sweep == len(self.sweeps) - 1 else ():
                self.store(position, index, at, values[index])
            for slot, arg in enumerate(maxima.values()):
                larger = e.apply(Op.MAXIMUM, e.extract_value(largest, slot), values[arg])
                largest = e.insert_value(largest, larger, slot)
            return largest

        shared.update(dict.fromkeys(maxima, I32(-(2**31))))
        offset = I64(0)
        for lanes in widths:
            splats = {index: e.splat(value, lanes) for index, value in shared.items()}
            for index in _repeating(graph, self.sweeps[sweep], lanes):  # the same in each vector, so made only once
                own = graph.nodes[index].args
                args = [splats[arg] if arg in splats else self.evaluate(arg, [], begin, lanes) for arg in own]
                splats[index] = self.evaluate(index, args, begin, lanes)
            largest = ir.LiteralStructType([vector(I32, lanes)] * len(maxima))(None)
            for slot, index in enumerate(maxima):
                largest = e.insert_value(largest, splats[index], slot)
            offset, largest = e.loop(offset, size, lanes, partial(body, lanes, splats), largest if maxima else None)
            for slot, index in enumerate(maxima):
                shared[index] = e.largest_lane(e.extract_value(largest, slot))


def _first_sweeps(graph: Graph) -> list[int]:
    """Returns the first sweep in which each node can be known."""
    sweeps: list[int] = []
    for node in graph.nodes:
        sweeps.append(max((sweeps[arg] for arg in node.args), default=0) + (node.op is Op.BLOCK_MAXIMUM))
    return sweeps


def _maxima(graph: Graph, ready: list[int], sweep: int) -> dict[int, int]:
    """Returns the maxima that a sweep takes, each with its argument."""
    nodes = [(at, node) for at, node in graph.nodes_in(Domain.BLOCK) if not _is_last_index(graph, at)]
    return {at: node.args[0] for at, node in nodes if node.op is Op.BLOCK_MAXIMUM and ready[at] == sweep + 1}


def _is_last_index(graph: Graph, index: int) -> bool:
    """Returns whether a node is the largest index in a block, which takes no sweep to find."""
    node = graph.nodes[index]
    return node.op is Op.BLOCK_MAXIMUM and graph.nodes[node.args[0]].op is Op.INDEX


def _repeating(graph: Graph, sweep: list[int], lanes: int) -> list[int]:
    """Returns the nodes of a sweep that depend on an element only through the low bits of its index."""
    found: list[int] = []
    for index in sweep:
        node = graph.nodes[index]
        args = [graph.nodes[arg] for arg in node.args]
        is_lane = node.op is Op.AND and [arg.op for arg in args] == [Op.INDEX, Op.CONSTANT]
        follows = all(arg in found or graph.nodes[arg].domain is not Domain.ELEMENT for arg in node.args)
        if (is_lane and 0 <= args[1].constant < lanes) or (args and follows):
            found.append(index)
    return found


def _schedule(graph: Graph, ready: list[int]) -> tuple[list[list[int]], set[int]]:
    """Returns the nodes that each sweep computes, and those that it saves. Each is computed as late as it can be."""
    sweeps: list[list[int]] = []
    computed: set[int] = set()
    saved: set[int] = set()

    def varying(nodes: Iterable[int]) -> list[int]:
        return [index for index in nodes if graph.nodes[index].domain is Domain.ELEMENT]

    for sweep in range(max(ready) + 1):
        is_last = sweep == max(ready)
        roots = (
            varying(index for _, index in graph.element_outputs) if is_last else _maxima(graph, ready, sweep).values()
        )
        needed, own = set(roots), []
        for index in reversed(range(len(graph.nodes))):
            node = graph.nodes[index]
            # Operands are written only by the last sweep, so they can be read again. A cast costs nothing.
            is_free = not node.args or node.op is Op.TO_BITS
            if index in needed and (index not in computed or is_free or index in roots):
                own.append(index)
                needed.update(varying(node.args))
        saved |= needed.difference(own)
        computed.update(own)
        sweeps.append(own[::-1])
    return sweeps, saved
