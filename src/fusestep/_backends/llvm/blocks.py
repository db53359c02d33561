"""Loops over the blocks of a graph that has values for each block.

A block is swept once for each round of maxima, and once more to store its results. What a later sweep needs of an
earlier one waits on the stack. Blocks go through each sweep in groups, so that their own values, such as 8-bit grids,
are computed in vectors with a lane for each block.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from llvmlite import ir

from fusestep._backends.llvm.emitter import I32, I64, Emitter, lanes_of, vector
from fusestep._compiler.ir import Domain, DType, Graph, Op

Evaluate = Callable[[int, list[Any], Any, int], Any]  # a node, its arguments, an index into its domain, and lanes
Store = Callable[[int, int, Any, Any], None]  # an operand's position, a node, an index, and the node's value
Splats = Callable[[int], dict[int, Any]]  # gives the uniforms in vectors of so many lanes

_GROUP = 8  # blocks
_PERIOD = 8  # lanes, after which the values repeat that a codec derives from an element's place in its block
_LEAST = -(2**31)


def uses_blocks(graph: Graph) -> bool:
    """Returns whether a graph has values for blocks. A sweep may have such operands, and leave them alone."""
    return bool(graph.nodes_in(Domain.BLOCK)) or any(operand.domain is Domain.BLOCK for operand, _ in graph.outputs)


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
        whole = e.and_(length, I64(-lanes))
        read_by_block = {arg for _, node in graph.nodes_in(Domain.ELEMENT) for arg in node.args}
        read_by_block.update(index for _, index in graph.outputs)

        def load(index: int, block: Any) -> None:
            self._write(index, block, self.evaluate(index, [], e.add(number, block), 1))

        def store(block: Any) -> None:
            for operand, index in graph.outputs:
                if operand.domain is Domain.BLOCK:
                    self.store(graph.positions[operand.name], index, e.add(number, block), self._read(index, block, 1))

        def sweep_block(sweep: int, running: dict[int, Any], block: Any) -> None:
            begin = e.mul(block, size)
            end = e.intrinsic("smin", e.add(begin, size), whole)
            self._sweep(sweep, uniforms[lanes], running, first, begin, end, lanes)

        for sweep in range(len(self.sweeps)):
            for index, node in graph.nodes_in(Domain.BLOCK):
                if self.ready[index] == sweep and node.op is Op.LOAD:
                    for_each_block(partial(load, index))
                    values[index] = self._read(index, I64(0), _GROUP)
                elif self.ready[index] == sweep:
                    if node.op is not Op.BLOCK_MAXIMUM:  # which the sweep before has left
                        values[index] = self.evaluate(index, [values[arg] for arg in node.args], number, _GROUP)
                    if index in read_by_block:
                        self._write(index, I64(0), values[index])
            maxima = _maxima(graph, self.ready, sweep)
            running = {source: e.variable(ir.ArrayType(I32, _GROUP * _PERIOD)) for source, _ in maxima.values()}
            for buffer in running.values():
                e.store(e.splat(I32(_LEAST), _GROUP * _PERIOD), buffer)
            for_each_block(partial(sweep_block, sweep, running))
            with e.if_then(e.icmp_signed("<", whole, length), likely=False):  # one body serves vectors and the tail
                self._sweep(sweep, uniforms[1], running, first, whole, length, 1)
            values |= {index: self._largest(running[source], chosen) for index, (source, chosen) in maxima.items()}
        for_each_block(store)

    def _sweep(
        self,
        sweep: int,
        uniforms: dict[int, Any],
        running: dict[int, Any],
        first: Any,
        begin: Any,
        end: Any,
        lanes: int,
    ) -> None:
        """Emits a sweep over vectors of one block. `begin` and `end` count from the group's `first` element.

        For some nodes, `running` has each block's largest value so far at each place of the period.
        """
        e, graph, nodes, kept = self.e, self.graph, self.sweeps[sweep], min(lanes, _PERIOD)
        block, join = e.udiv(begin, I64(graph.block_size)), partial(e.apply, Op.MAXIMUM)
        of_block = (index for index, _ in graph.nodes_in(Domain.BLOCK) if index in self.buffers)
        known = uniforms | {index: e.splat(self._read(index, block, 1), lanes) for index in of_block}
        for index in _repeating(graph, nodes) if lanes > 1 else ():  # the same in each vector, so made only once
            at = e.add(first, begin)
            args = [known.get(arg) or self.evaluate(arg, [], at, lanes) for arg in graph.nodes[index].args]
            known[index] = e.pick(self.evaluate(index, args, at, lanes), [lane % _PERIOD for lane in range(lanes)])

        def body(offset: Any) -> None:
            values, at = dict(known), e.add(first, offset)
            for index in (index for index in nodes if index not in known):
                args = graph.nodes[index].args
                values |= {arg: self._read(arg, offset, lanes) for arg in args if arg not in values}
                values[index] = self.evaluate(index, [values[arg] for arg in args], at, lanes)
            for index in sorted(self.saved.intersection(nodes)):
                self._write(index, offset, values[index])
            for position, index in graph.element_outputs if sweep == len(self.sweeps) - 1 else ():
                self.store(position, index, at, values[index])
            place = e.add(e.mul(block, I64(_PERIOD)), e.and_(offset, I64(_PERIOD - kept)))
            for index, buffer in running.items():
                address = e.at(buffer, I32, place)
                e.store(join(e.load(address, typ=vector(I32, kept)), e.fold(values[index], join, kept)), address)

        e.loop(begin, end, lanes, body)

    def _largest(self, running: Any, chosen: list[int]) -> Any:
        """Emits each block's maximum over some places of the period."""
        e = self.e
        values = e.load(running, typ=vector(I32, _GROUP * _PERIOD))
        values = e.pick(values, [block * _PERIOD + lane for block in range(_GROUP) for lane in chosen])
        while (count := lanes_of(values)) > _GROUP:
            values = e.apply(Op.MAXIMUM, *(e.pick(values, range(odd, count, 2)) for odd in (0, 1)))
        return values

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


def _maxima(graph: Graph, ready: list[int], sweep: int) -> dict[int, tuple[int, list[int]]]:
    """Returns the maxima that a sweep takes. Each is of a node's values at some places of the period."""

    def source(index: int) -> tuple[int, list[int]]:
        node = graph.nodes[index]
        if node.op is Op.WHERE and (bit := _index_mask(graph, node.args[0])) in (1, 2, 4):
            for is_set, (chosen, other) in enumerate((node.args[:0:-1], node.args[1:])):
                if graph.nodes[chosen].domain is Domain.ELEMENT and graph.nodes[other].label == str(_LEAST):
                    return chosen, [lane for lane in range(_PERIOD) if bool(lane & bit) == is_set]
        return index, list(range(_PERIOD))

    nodes = graph.nodes_in(Domain.BLOCK)
    return {at: source(node.args[0]) for at, node in nodes if node.op is Op.BLOCK_MAXIMUM and ready[at] == sweep + 1}


def _index_mask(graph: Graph, index: int) -> int:
    """Returns the bits of the element's index that a node keeps, or -1 if it is anything else."""
    node = graph.nodes[index]
    is_masked = node.op is Op.AND and [graph.nodes[arg].op for arg in node.args] == [Op.INDEX, Op.CONSTANT]
    return int(graph.nodes[node.args[1]].constant) if is_masked else -1


def _repeating(graph: Graph, sweep: list[int]) -> list[int]:
    """Returns the nodes of a sweep that depend on an element only through its block and its place in the period."""
    found: list[int] = []
    for index in sweep:
        args = graph.nodes[index].args
        follows = args and all(arg in found or graph.nodes[arg].domain is not Domain.ELEMENT for arg in args)
        if follows or _index_mask(graph, index) % graph.block_size < _PERIOD:
            found.append(index)
    return found


def _schedule(graph: Graph, ready: list[int]) -> tuple[list[list[int]], set[int]]:
    """Returns the nodes that each sweep computes, and those that it saves.

    Each is computed as late as it can be, but for roots: before a division, they make a longer chain than a processor
    can overlap with the next vectors'.
    """
    sweeps: list[list[int]] = []
    computed: set[int] = set()
    saved: set[int] = set()

    def varying(nodes: Iterable[int]) -> list[int]:
        return [index for index in nodes if graph.nodes[index].domain is Domain.ELEMENT]

    for sweep in range(max(ready) + 1):
        is_last = sweep == max(ready)
        roots = [source for source, _ in _maxima(graph, ready, sweep).values()]
        roots += varying(index for _, index in graph.element_outputs if is_last)
        roots += [at for at, node in graph.nodes_in(Domain.ELEMENT) if node.op is Op.SQRT and ready[at] == sweep]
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
