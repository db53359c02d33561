"""Loops over the blocks of a graph that has values for each block.

A block is swept once for each round of maxima, and once more to store its results. What a later sweep needs of an
earlier one waits on the stack. Blocks go through each sweep in groups, so that their own values, such as 8-bit grids,
are computed in vectors with a lane for each block.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from llvmlite import ir

from fusestep._backends.llvm.emitter import I32, I64, Emitter, vector
from fusestep._compiler.ir import Domain, DType, Graph, Op

Evaluate = Callable[[int, list[Any], Any, int], Any]  # a node, its arguments, an index into its domain, and lanes
Store = Callable[[int, int, Any, Any], None]  # an operand's position, a node, an index, and the node's value
Splats = Callable[[int], dict[int, Any]]  # gives the uniforms in vectors of so many lanes

_GROUP = 8  # blocks
_PERIOD = 8  # lanes, after which the values repeat that a codec derives from an element's place in its block
_LEAST = -(2**31)


class Blocks:
    """Emits a graph's element loop."""

    def __init__(
        self, e: Emitter, graph: Graph, splats: Splats, working: Any, evaluate: Evaluate, store: Store
    ) -> None:
        self.e, self.graph, self.splats, self.evaluate, self.store = e, graph, splats, evaluate, store
        self.ready = _first_sweeps(graph)
        self.sweeps, self.saved = _schedule(graph, self.ready)
        self.elements = [I32 if node.dtype is DType.INT else working for node in graph.nodes]
        self.buffers: dict[int, Any] = {}  # for a node, its values throughout the group

    def loop(self, begin: Any, end: Any, lanes: int) -> None:
        """Emits the loop. `begin` is where a block begins, and only the last one may be short."""
        e, length = self.e, _GROUP * self.graph.block_size
        uniforms = {width: self.splats(width) for width in (lanes, 1, _GROUP)}

        def group(first: Any) -> None:
            self._group(first, e.intrinsic("smin", e.sub(end, first), I64(length)), uniforms, lanes)

        e.loop(begin, e.add(end, I64(length - 1)), length, group)

    def _group(self, first: Any, length: Any, uniforms: Mapping[int, dict[int, Any]], lanes: int) -> None:
        e, graph, size = self.e, self.graph, I64(self.graph.block_size)
        number, count = e.udiv(first, size), e.udiv(e.add(length, e.sub(size, I64(1))), size)
        values, for_each_block = dict(uniforms[_GROUP]), partial(e.loop, I64(0), count, 1)

        def load(index: int, block: Any) -> None:
            self._write(index, block, self.evaluate(index, [], e.add(number, block), 1))

        def store(block: Any) -> None:
            for operand, index in graph.outputs:
                if operand.domain is Domain.BLOCK:
                    self.store(graph.positions[operand.name], index, e.add(number, block), self._read(index, block, 1))

        def sweep_block(sweep: int, block: Any) -> None:
            offset = e.mul(block, size)
            end, maxima = e.intrinsic("smin", e.add(offset, size), length), _maxima(graph, self.ready, sweep)
            known = {index: self._read(index, block, 1) for index in values if index in self.buffers}
            largest = dict.fromkeys(maxima, I32(_LEAST))
            for width in (lanes, 1):  # one body serves whole vectors and the tail
                splats = uniforms[width] | {index: e.splat(value, width) for index, value in known.items()}
                offset = self._sweep(sweep, splats, largest, first, offset, end, width)
            for index, value in largest.items():
                self._write(index, block, value)

        for sweep in range(len(self.sweeps)):
            for index, node in graph.nodes_in(Domain.BLOCK):
                if self.ready[index] != sweep:
                    continue
                if node.op is Op.LOAD:
                    for_each_block(partial(load, index))
                elif node.op is not Op.BLOCK_MAXIMUM:
                    values[index] = self.evaluate(index, [values[arg] for arg in node.args], number, _GROUP)
                    if self._is_read_by_block(index):
                        self._write(index, I64(0), values[index])
                    continue
                values[index] = self._read(index, I64(0), _GROUP)
            for_each_block(partial(sweep_block, sweep))
        for_each_block(store)

    def _sweep(
        self, sweep: int, splats: dict[int, Any], largest: dict[int, Any], first: Any, begin: Any, end: Any, lanes: int
    ) -> Any:
        """Emits a sweep over whole vectors of a block, raises `largest` to their maxima, and returns where it ended.

        `begin` and `end` count from the group's `first` element. `splats` has the uniforms and the block's values.
        """
        e, graph, maxima = self.e, self.graph, _maxima(self.graph, self.ready, sweep)
        for index in _repeating(graph, self.sweeps[sweep], lanes):  # the same in each vector, so made only once
            at = e.add(first, begin)
            args = [splats.get(arg) or self.evaluate(arg, [], at, lanes) for arg in graph.nodes[index].args]
            splats[index] = self.evaluate(index, args, at, lanes)
        # Where a maximum is of some lanes only, the others are dropped after the loop.
        sources = {arg: _before_choice_of_lanes(graph, arg, splats) for arg in maxima.values()}
        slots = list(dict.fromkeys(sources.values()))
        join, kept = partial(e.apply, Op.MAXIMUM), min(lanes, _PERIOD)

        def body(offset: Any, *running: Any) -> list[Any]:
            values, at = dict(splats), e.add(first, offset)
            for index in (index for index in self.sweeps[sweep] if index not in splats):
                args = graph.nodes[index].args
                values |= {arg: self._read(arg, offset, lanes) for arg in args if arg not in values}
                values[index] = self.evaluate(index, [values[arg] for arg in args], at, lanes)
            for index in sorted(self.saved.intersection(self.sweeps[sweep])):
                self._write(index, offset, values[index])
            for position, index in graph.element_outputs if sweep == len(self.sweeps) - 1 else ():
                self.store(position, index, at, values[index])
            return [join(old, e.fold(values[index], join, kept)) for old, index in zip(running, slots, strict=True)]

        _, *running = e.loop(begin, end, lanes, body, *[e.splat(I32(_LEAST), kept)] * len(slots))
        for index, arg in maxima.items():
            value = running[slots.index(sources[arg])]
            if sources[arg] != arg:
                args = [splats.get(x) and e.fold(splats[x], lambda low, _: low, kept) for x in graph.nodes[arg].args]
                value = e.apply(Op.WHERE, *(x or value for x in args))
            largest[index] = join(largest[index], e.fold(value, join))
        return e.and_(end, I64(-lanes))

    def _is_read_by_block(self, index: int) -> bool:
        """Returns whether a block's value is an output, or an argument of its elements."""
        users = (node for _, node in self.graph.nodes_in(Domain.ELEMENT) if index in node.args)
        return any(users) or any(index == output for _, output in self.graph.outputs)

    def _write(self, index: int, offset: Any, value: Any) -> None:
        if index not in self.buffers:
            per_block = self.graph.block_size if self.graph.nodes[index].domain is Domain.ELEMENT else 1
            self.buffers[index] = self.e.variable(ir.ArrayType(self.elements[index], _GROUP * per_block))
        self.e.store(value, self.e.at(self.buffers[index], self.elements[index], offset), align=4)

    def _read(self, index: int, offset: Any, lanes: int) -> Any:
        element = self.elements[index]
        return self.e.load(self.e.at(self.buffers[index], element, offset), typ=vector(element, lanes), align=4)


def _first_sweeps(graph: Graph) -> list[int]:
    """Returns the first sweep in which each node can be known."""
    sweeps: list[int] = []
    for node in graph.nodes:
        sweeps.append(max((sweeps[arg] for arg in node.args), default=0) + (node.op is Op.BLOCK_MAXIMUM))
    return sweeps


def _maxima(graph: Graph, ready: list[int], sweep: int) -> dict[int, int]:
    """Returns the maxima that a sweep takes, each with its argument."""
    nodes = graph.nodes_in(Domain.BLOCK)
    return {at: node.args[0] for at, node in nodes if node.op is Op.BLOCK_MAXIMUM and ready[at] == sweep + 1}


def _repeating(graph: Graph, sweep: list[int], lanes: int) -> list[int]:
    """Returns the nodes of a sweep that depend on an element only through its block and its index's lowest bits."""
    found: list[int] = []
    for index in sweep:
        node = graph.nodes[index]
        args = [graph.nodes[arg] for arg in node.args]
        is_masked = node.op is Op.AND and [arg.op for arg in args] == [Op.INDEX, Op.CONSTANT]
        follows = all(arg in found or graph.nodes[arg].domain is not Domain.ELEMENT for arg in node.args)
        if (is_masked and args[1].constant % graph.block_size < min(lanes, _PERIOD)) or (args and follows):
            found.append(index)
    return found


def _before_choice_of_lanes(graph: Graph, index: int, repeating: Mapping[int, Any]) -> int:
    """Returns `x` for a node that is `x` in some lanes and the least integer in the others, and else the node."""
    node = graph.nodes[index]
    if node.op is not Op.WHERE or node.args[0] not in repeating:
        return index
    others = [arg for arg in node.args[1:] if graph.nodes[arg].label != str(_LEAST)]
    return others[0] if len(others) == 1 and others[0] not in repeating else index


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
        needed, chosen = set(roots), []
        for index in reversed(range(len(graph.nodes))):
            node = graph.nodes[index]
            # Operands are written only by the last sweep, so they can be read again. Casts and masks cost no more.
            is_free = not node.args or node.op in (Op.TO_BITS, Op.AND)
            if index in needed and (index not in computed or is_free or index in roots):
                chosen.append(index)
                needed.update(varying(node.args))
        saved |= needed.difference(chosen)
        computed.update(chosen)
        sweeps.append(chosen[::-1])
    return sweeps, saved
