"""The element stage of a graph whose reductions stay within a row, for one row at a time.

A row is short enough to stay in the cache, so each reduction gets a loop of its own, and a last loop writes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fusestep._backends.llvm.emitter import F64, I64, Emitter, is_integer, vector
from fusestep._backends.llvm.streams import Stream
from fusestep._compiler.ir import REDUCTIONS, Domain, Graph, Node, Op


@dataclass
class Row:
    """Emits the work on one row. Its own values are float64, and its elements have the type `working`."""

    e: Emitter
    graph: Graph
    width: Any
    lanes: int
    working: Any
    streams: Mapping[int, Stream]
    evaluate: Callable[[int, list[Any], Any, int], Any]  # emits an element's node from its arguments, place and lanes
    evaluate_wide: Callable[[Node, list[Any]], Any]
    values: dict[int, Any] = field(default_factory=dict)  # the uniforms, and the row's values so far

    def emit(self, uniforms: Mapping[int, Any], store: Callable[[int, int, Any, Any], None]) -> None:
        """`uniforms` are in float64. `store` takes an element's output: its operand, node, place and value."""
        graph, values = self.graph, self.values
        values.update(uniforms)
        for index, node in enumerate(graph.nodes):
            if node.op in REDUCTIONS:
                values[index] = self._reduce(node)
            elif node.domain.is_partial and node.op is Op.LOAD:
                values[index] = self.streams[graph.positions[node.label]].load(I64(0), 1, F64)
            elif node.domain.is_partial:
                values[index] = self.evaluate_wide(node, [values[arg] for arg in node.args])

        def write(lanes: int, at: Any, _: None) -> None:
            results = self._elements([index for _, index in graph.element_outputs], at, lanes)
            for (place, index), result in zip(graph.element_outputs, results, strict=True):
                store(place, index, at, result)

        position = I64(0)
        for lanes in (self.lanes, self.lanes // 4, 1):
            position, _ = self.e.loop(position, self.width, lanes, partial(write, lanes))
        for operand, index in graph.outputs:
            if operand.domain.is_partial:
                self.streams[graph.positions[operand.name]].store(I64(0), values[index], False)

    def _reduce(self, node: Node) -> Any:
        e, start = self.e, -math.inf if node.op is Op.AMAX else 0.0
        combine = partial(e.apply, Op.MAXIMUM if node.op is Op.AMAX else Op.ADD)

        def add(lanes: int, at: Any, total: Any) -> Any:
            term = e.convert(self._elements(node.args, at, lanes)[0], F64)
            return combine(total, e.fmul(term, term) if node.op is Op.SUM_SQUARES else term)

        empty = vector(F64, self.lanes)([start] * self.lanes)
        position, totals = e.loop(I64(0), self.width, self.lanes, partial(add, self.lanes), empty)
        return e.loop(position, self.width, 1, partial(add, 1), e.fold(totals, combine))[1]

    def _elements(self, wanted: Sequence[int], at: Any, lanes: int) -> list[Any]:
        """Emits some nodes for the elements at one place, with all that they need."""
        e, nodes, needed = self.e, self.graph.nodes, set(wanted)
        for index, node in reversed(self.graph.nodes_in(Domain.ELEMENT)):
            needed.update(node.args if index in needed else ())
        found: dict[int, Any] = {}
        for index in sorted(needed):
            if (value := self.values.get(index)) is None:
                found[index] = self.evaluate(index, [found[arg] for arg in nodes[index].args], at, lanes)
            else:
                found[index] = e.splat(value if is_integer(value) else e.convert(value, self.working), lanes)
        return [found[index] for index in wanted]
