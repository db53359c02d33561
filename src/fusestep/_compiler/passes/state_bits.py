"""Chooses how each state slot of a rule is stored under `state_bits`, from what the rule does with it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from fusestep._compiler.frontend.integers import Integer
from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.frontend.slots import FROM_PARAM, PerElement, Slot, operand_of
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import GRAD, PARAM, Domain, Graph, Op
from fusestep._compiler.ir.intervals import NONNEGATIVE, Interval, factors_of, intervals
from fusestep._compiler.passes.block_codes import BLOCK_CODES
from fusestep._compiler.passes.codecs import Codec, spread_noise
from fusestep._compiler.passes.precision import StochasticRounding

StateBits = Literal[8, 16] | None


class InBfloat16(StochasticRounding):
    """Stores a slot as bfloat16, rounded at random."""

    def noise(self, count: Value, stream: int) -> Integer:
        return spread_noise(count, stream, count.tracer.index()) >> 16


_IN_BFLOAT16 = InBfloat16(torch.bfloat16)
_SIGNED, _UNSIGNED = BLOCK_CODES[torch.int8], BLOCK_CODES[torch.uint8]


def check_state_bits(state_bits: Any) -> None:
    """Raises unless it is a valid `state_bits`."""
    if state_bits is not None and not (isinstance(state_bits, int) and state_bits in (8, 16)):
        raise ValueError(f"state_bits must be None, 16 or 8, but is {state_bits!r}")


def small_codecs(
    rule: Rule, declared: Mapping[str, Slot], graphs: Sequence[Graph], state_bits: int
) -> dict[str, Codec]:
    """Returns the codec of each slot that can be made small. `graphs` are the rule's own, for all steps.

    Below, a slot goes by the name of its operand, which is the label of the node that loads it.
    """
    operands = {key: operand_of(key, slot) for key, slot in declared.items()}
    keys = {operand.name: key for key, operand in operands.items() if operand.domain is Domain.ELEMENT}
    slots = {name: slot for name, key in keys.items() if isinstance(slot := declared[key], PerElement)}

    def found_by(*searches: Callable[[Graph], Iterator[str]]) -> set[str]:
        return {name for search in searches for graph in graphs for name in search(graph)}

    nonnegative = _nonnegative(rule, slots, graphs)
    stay_wide = found_by(_holding_weights, _cancelling)
    # The signed code rounds small values to zero, which a divisor cannot bear.
    need_16_bits = found_by(_accumulating) | (found_by(_divisors) - nonnegative)

    codecs: dict[str, Codec] = {}
    for name, slot in slots.items():
        if name in stay_wide or slot.first == FROM_PARAM or slot.min_bits == 32:
            continue
        starts_at_zero = slot.first in (None, 0)  # as codes do
        if max(state_bits, slot.min_bits) == 16 or name in need_16_bits or not starts_at_zero:
            codecs[name] = _IN_BFLOAT16
        else:
            codecs[name] = _UNSIGNED if name in nonnegative else _SIGNED

    signed, unsigned = ({name for name in codecs if codecs[name] is code} for code in (_SIGNED, _UNSIGNED))
    magnified = found_by(_in_matrices, lambda graph: _magnified(graph, signed, unsigned))
    return {keys[name]: _IN_BFLOAT16 if name in magnified else codec for name, codec in codecs.items()}


def _nonnegative(rule: Rule, slots: Mapping[str, PerElement], graphs: Sequence[Graph]) -> set[str]:
    """Returns the slots that are declared so, or that start so and stay so for all hyperparameters in range."""
    ranges: dict[str, Interval] = {
        name: (limits.low, limits.high) for own in rule.inputs for name, _, _, limits in own.arguments
    }

    def starts_so(first: float | str | None) -> bool:
        return ranges.get(first, (-1, 0))[0] >= 0 if isinstance(first, str) else first is None or first >= 0

    declared = {name for name, slot in slots.items() if slot.nonnegative}
    assumed = declared | {name for name, slot in slots.items() if starts_so(slot.first)}
    while True:
        refuted = set()
        for graph in graphs:
            found = intervals(graph, ranges | dict.fromkeys(assumed, NONNEGATIVE))
            refuted |= {operand.name for operand, index in graph.outputs if found[index][0] < 0}
        if not (refuted := refuted & assumed - declared):
            return assumed
        assumed -= refuted


def _holding_weights(graph: Graph) -> Iterator[str]:
    """Yields the slots that are computed from the new weights, or from the old ones without the gradient."""
    weights = dict(graph.outputs).get(PARAM)
    for operand, index in graph.outputs:
        sources = _sources(graph, index)
        names = _labels(graph, sources)
        is_changed = weights is not None and graph.nodes[weights].op is not Op.LOAD
        if (is_changed and weights in sources) or (PARAM.name in names and GRAD.name not in names):
            yield operand.name


def _accumulating(graph: Graph) -> Iterator[str]:
    """Yields the slots that are only added to or subtracted from. Their rounding errors never fade."""
    for operand, index in graph.outputs:
        own = [term for term in _terms(graph, index) if operand.name in _labels(graph, _sources(graph, term))]
        if [graph.nodes[term].op for term in own] == [Op.LOAD] and own != [index]:
            yield operand.name


def _terms(graph: Graph, index: int) -> list[int]:
    """Takes a sum apart. Returns the nodes that are added or subtracted in it."""
    node = graph.nodes[index]
    return [term for arg in node.args for term in _terms(graph, arg)] if node.op in (Op.ADD, Op.SUB) else [index]


def _cancelling(graph: Graph) -> Iterator[str]:
    """Yields the slots whose difference is a divisor, as in a centered variance. Rounding could take that to zero."""
    state = {operand.name for operand in graph.operands[2:] if operand.domain is Domain.ELEMENT}
    for index in _in_divisors(graph):
        if (node := graph.nodes[index]).op is Op.SUB:
            left, right = (_labels(graph, _sources(graph, arg)) & state for arg in node.args)
            yield from left | right if left and right else ()


def _magnified(graph: Graph, signed: set[str], unsigned: set[str]) -> Iterator[str]:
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


def _in_matrices(graph: Graph) -> Iterator[str]:
    """Yields what goes into a matrix stage. Muon's would raise rounding errors as it raises small singular values."""
    for node in graph.nodes:
        if node.op is Op.MATRIX_CALL:
            yield from _labels(graph, _sources(graph, node.args[0]))


def _divisors(graph: Graph) -> Iterator[str]:
    """Yields the slots with which a divisor or a square root could shrink."""
    yield from _labels(graph, _in_divisors(graph))


def _in_divisors(graph: Graph) -> set[int]:
    """Returns the nodes with which an element's divisor or square root could shrink. Squares are not entered."""
    nodes = graph.nodes_in(Domain.ELEMENT)
    found = {node.args[-1] for _, node in nodes if node.op in (Op.DIV, Op.SQRT)}
    for index, node in reversed(nodes):
        if index in found:
            powers = factors_of(graph, index) if node.op is Op.MUL else Counter(set(node.args[node.op is Op.WHERE :]))
            found.update(arg for arg, power in powers.items() if power % 2)
    return found


def _labels(graph: Graph, nodes: set[int]) -> set[str]:
    return {graph.nodes[index].label for index in nodes}


def _sources(graph: Graph, index: int, stop: Op | None = None) -> set[int]:
    """Returns a node and those from which it is computed. Scalars, and the operation `stop`, are not looked into."""
    found = {index}
    for earlier, node in reversed(list(enumerate(graph.nodes))):
        if earlier in found and node.domain is not Domain.TENSOR and node.op is not stop:
            found.update(node.args)
    return found
