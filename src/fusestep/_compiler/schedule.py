"""Cuts a graph with reductions into sweeps, each of which is one pass over a domain.

A sweep's graph is *flat*: it has only scalars and elements, so any back end can compile it. Values cross from sweep to
sweep in temporaries, which are never as large as the parameter: each sweep computes anew the elements that it needs.
Only the last sweeps write the entry's tensors.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from fusestep._compiler.frontend.tracer import Traced, Tracer
from fusestep._compiler.ir import CACHE_SIZE, REDUCTIONS, Domain, Graph, Node, Op, Operand, Role
from fusestep._compiler.ir.graph import sources
from fusestep._native import Limit

Time = tuple[int, int]  # the number of a pass over the elements, and of a pass over a smaller domain after that one


class Temporary(NamedTuple):
    """A node's values for one entry, in float64.

    If the operation is a reduction, the back end reduces what a sweep writes. It supplies SIZE and TOTAL itself.
    A sweep that writes a TOTAL gives the entry's own term of it.
    """

    node: int
    op: Op
    domain: Domain
    label: str


class Sweep(NamedTuple):
    """A flat graph, whose elements are those of `domain`.

    Its operands are the entry's, and then `temporaries`. Where one of those has a smaller domain, the back end repeats
    its values for a read, and reduces the elements for a write.
    """

    domain: Domain
    graph: Graph
    temporaries: tuple[Temporary, ...]

    def accesses(self) -> list[tuple[int, Temporary, bool]]:
        """Returns each temporary with its position among the operands, and whether it is written."""
        first = len(self.graph.operands) - len(self.temporaries)
        return [(at, temporary, at in self.graph.written) for at, temporary in enumerate(self.temporaries, first)]


@dataclass(frozen=True, eq=False)
class Schedule:
    """The sweeps that one entry goes through, in order."""

    sweeps: tuple[Sweep, ...]


@lru_cache(CACHE_SIZE)
def schedule(graph: Graph) -> Schedule:
    """Returns the schedule that stores a graph's outputs, given its totals."""
    scheduler = _Scheduler(graph)
    outputs: dict[Domain, dict[Operand, int]] = defaultdict(dict)
    for operand, node in graph.outputs:
        outputs[operand.domain if operand.domain.is_partial else Domain.ELEMENT][operand] = node
    # Every sweep may read scalar state, so that is written last, with the elements.
    writes = [scheduler.sweep(domain, outputs[domain], []) for domain in sorted(outputs)]
    return Schedule((*scheduler.sweeps_before(), *writes))


@lru_cache(CACHE_SIZE)
def schedule_terms(graph: Graph) -> Schedule:
    """Returns the schedule that gives an entry's term of each total, and writes nothing else."""
    scheduler = _Scheduler(graph)
    last = scheduler.sweep(Domain.ELEMENT, {}, list(graph.totals))
    return Schedule((*scheduler.sweeps_before(), last))


@lru_cache(CACHE_SIZE)
def without_unit_axes(graph: Graph, axes: int) -> Graph:
    """Returns the graph for a contiguous tensor whose size is 1 along some axes, which are given as bits.

    Nothing is reduced along those. So where rows have one element each, they become elements, and need no temporary.
    """

    def widened(domain: Domain) -> Domain:
        return Domain(int(domain) | axes) if domain.is_partial else domain

    def is_trivial(node: Node) -> bool:
        return widened(graph.nodes[node.args[0]].domain) is widened(node.domain)

    def is_one(node: Node) -> bool:
        return node.op is Op.SIZE and not int(node.label, 16) & ~axes

    has_changes = any(widened(node.domain) is not node.domain for node in graph.nodes)
    # An element's square could overflow, where a reduction's float64 does not.
    if not has_changes or any(node.op is Op.SUM_SQUARES and is_trivial(node) for node in graph.nodes):
        return graph
    tracer, values = Tracer(), list[Traced]()
    for node in graph.nodes:
        if (node.op in REDUCTIONS and is_trivial(node)) or (node.op is Op.DIV and is_one(graph.nodes[node.args[1]])):
            values.append(values[node.args[0]])
        else:
            values.append(tracer.record(node._replace(domain=widened(node.domain)), [values[arg] for arg in node.args]))
    operands = {operand: operand._replace(domain=widened(operand.domain)) for operand in graph.operands}
    outputs = {operands[operand]: values[index] for operand, index in graph.outputs}
    return tracer.graph(list(operands.values()), graph.scalars, outputs)


class _Scheduler:
    """Computes each temporary as early as it can, which gives the fewest passes over the elements."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.nodes
        self.times: dict[int, Time] = {}

    def sweeps_before(self) -> list[Sweep]:
        """Returns the sweeps that make the temporaries which earlier calls of `sweep` have asked for, in order."""
        together: dict[tuple[Time, Domain], list[int]] = defaultdict(list)
        for index, time in sorted(self.times.items()):
            together[time, self._pass_of(index)].append(index)
        return [self.sweep(domain, {}, together[time, domain]) for time, domain in sorted(together)]

    def sweep(self, domain: Domain, outputs: Mapping[Operand, int], made: list[int]) -> Sweep:
        """Returns the sweep that stores some outputs and makes some temporaries."""
        results = {self._flat(operand, domain): index for operand, index in outputs.items()}
        results |= {self._operand(index, is_written=True): self._source(index) for index in made}
        computed, read = self._needed(list(results.values()), domain)
        if (count := len(read) + len(made)) > Limit.MAX_TEMPORARIES:
            raise TypeError(
                f"one pass over the elements can use {Limit.MAX_TEMPORARIES} sizes and results of reductions, but "
                f"this function needs {count}"
            )
        for index in read:
            self._time_of(index)

        tracer, reads = Tracer(), [self._operand(index, is_written=False) for index in read]
        operands = [self._flat(operand, domain) for operand in self.graph.operands]
        values: dict[int, Traced] = dict(zip(read, map(tracer.load, reads), strict=True))
        for index in computed:
            node = self.nodes[index]
            if node.op is Op.LOAD:
                values[index] = tracer.load(operands[self.graph.positions[node.label]])
            else:
                values[index] = tracer.record(node, [values[arg] for arg in node.args])
        operands += reads + list(results)[len(outputs) :]
        graph = tracer.graph(operands, self.graph.scalars, {key: values[index] for key, index in results.items()})
        temporaries = (Temporary(i, node.op, node.domain, node.label) for i in read + made for node in [self.nodes[i]])
        return Sweep(domain, graph, tuple(temporaries))

    def _needed(self, roots: list[int], domain: Domain) -> tuple[list[int], list[int]]:
        """Returns the nodes that a pass over `domain` computes for some roots, and those that it reads."""
        needed = sorted(sources(self.nodes, roots, lambda node: not _comes_from_outside(node, domain)))
        read = [index for index in needed if _comes_from_outside(self.nodes[index], domain)]
        return [index for index in needed if index not in read], read

    def _time_of(self, index: int) -> Time:
        """Schedules a temporary, after those that it needs."""
        if self.nodes[index].op in (Op.SIZE, Op.TOTAL):
            return 0, 0
        if index not in self.times:
            domain = self._pass_of(index)
            passes, since = max(map(self._time_of, self._needed([self._source(index)], domain)[1]), default=(0, 0))
            self.times[index] = (passes + 1, 0) if domain is Domain.ELEMENT else (passes, since + 1)
        return self.times[index]

    def _source(self, index: int) -> int:
        """Returns the node whose values a sweep writes for a temporary."""
        node = self.nodes[index]
        return node.args[0] if node.op in REDUCTIONS or node.op is Op.TOTAL else index

    def _pass_of(self, index: int) -> Domain:
        """Returns the domain that is passed over to make a temporary."""
        return self.nodes[self._source(index)].domain

    def _operand(self, index: int, is_written: bool) -> Operand:
        """Returns a temporary as a sweep's operand. The sweep writes a reduction's argument, element by element."""
        node = self.nodes[index]
        is_scalar = node.domain is Domain.TENSOR and not (is_written and node.op in REDUCTIONS)
        return Operand(Role.TENSOR, f"%{index}", Domain.TENSOR if is_scalar else Domain.ELEMENT)

    @staticmethod
    def _flat(operand: Operand, domain: Domain) -> Operand:
        """Returns an operand as a pass over `domain` sees it: a pass over rows has an element for each row."""
        return operand._replace(domain=Domain.ELEMENT) if operand.domain is domain else operand


def _comes_from_outside(node: Node, domain: Domain) -> bool:
    """Returns whether a pass over `domain` finds a node in a temporary."""
    is_supplied = node.op in REDUCTIONS or node.op in (Op.SIZE, Op.TOTAL)
    return is_supplied or (node.domain.is_partial and node.domain is not domain)
