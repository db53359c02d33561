"""A rule's graphs for one outcome of its `if`s and one choice of codecs."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch

from fusestep._compiler.frontend.rule import Rule, cached_in_rule
from fusestep._compiler.frontend.shapes import AspectNeeded, KindNeeded, TensorKind
from fusestep._compiler.frontend.slots import Slot, operand_of
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.ir import GRAD, PARAM, Domain, Graph, Op, Operand, Role
from fusestep._compiler.ir.properties import ignores_zeros, keeps_rows_apart
from fusestep._compiler.passes import usage
from fusestep._compiler.passes.block_codes import BlockCode, keys_of
from fusestep._compiler.passes.codecs import AS_IS, COUNTER, Encoding, stored_slots, with_codecs
from fusestep._compiler.passes.precision import Codecs, codecs_for_rule
from fusestep._compiler.passes.state_bits import small_codecs
from fusestep._native import Limit


@dataclass(frozen=True, eq=False)
class Specialization:
    """Its graphs' operands are the parameter, the gradient, and then `slots`."""

    rule: Rule
    codecs: Codecs
    encoding: Encoding  # what the rule has made of those
    declared: Mapping[str, Slot]  # the state that this outcome touches
    slots: Mapping[str, Slot]  # the same as it is stored, and what the codecs add
    graph: Graph
    first_graph: Graph  # for a parameter's first step
    unencoded: tuple[Graph, Graph]  # the same two before the codecs, which hide their arithmetic from proofs
    is_lazy: bool  # whether a sparse gradient moves only its own rows
    error: str | None = None  # why the rule refuses this kind of tensor

    @cached_property
    def sources(self) -> dict[str, str | tuple[str, str]]:
        """For each of `slots`, its key in a parameter's state. For a part of 8-bit state, also its attribute there."""
        coded = [key for key, codec in self.encoding.state.items() if isinstance(codec, BlockCode)]
        parts = {name: (key, name.removeprefix(f"{key}_")) for key in coded for name in keys_of(key)}
        return {key: parts.get(key, key) for key in self.slots}

    @cached_property
    def averages_weights(self) -> bool:
        """Whether its state follows the weights over time, and so has to advance in every row at every step."""
        written = usage.found_in(self.unencoded, usage.written)
        return bool(usage.holding_weights(self.declared, self.unencoded) & written)

    def ignores_zeros(self, graph: Graph, names: Collection[str]) -> bool:
        """Returns whether one of its graphs leaves alone each element at which the named operands are zero.

        The proof is of the rule's own arithmetic. Clipping and codecs then do so too.
        """
        arithmetic = self.unencoded[graph is not self.graph]
        return ignores_zeros(arithmetic, frozenset(operand for operand in arithmetic.operands if operand.name in names))


@cached_in_rule
def specialize(
    rule: Rule, signs: tuple[int, ...], codecs: Codecs, lazy: bool = False, kind: TensorKind | None = None
) -> Specialization:
    """Returns the specialization for hyperparameters with these signs. Their sizes are read at run time."""
    if kind and kind.aspect is not None:
        with suppress(AspectNeeded):  # few rules ask for it, and the others share one trace
            return specialize(rule, signs, codecs, lazy, kind._replace(aspect=None))
    try:
        (later, slots, in_group), (first, _, _) = rule.trace(signs, False, kind), rule.trace(signs, True, kind)
    except (IndexError, ValueError) as error:
        if kind is None:
            raise
        nothing = Tracer().graph([PARAM, GRAD], rule.scalars, {})
        graphs = nothing, nothing
        return Specialization(rule, codecs, Encoding(AS_IS, {}), {}, {}, *graphs, graphs, lazy, str(error))
    touched = {node.label for graph in (later, first) for node in graph.nodes if node.op is Op.LOAD}
    touched |= {operand.name for graph in (later, first) for operand, _ in graph.outputs}
    declared = {key: slot for key, slot in slots.items() if operand_of(key, slot).name in touched}
    graphs, is_lazy = (later, first), lazy or rule.is_lazy
    weight, state = codecs_for_rule(codecs, declared, graphs)
    if codecs.state_bits:
        block_size: int | None = Limit.CODE_BLOCK
        if is_lazy and keeps_rows_apart(later):  # kernels run on single rows, and there take either sums or blocks
            block_size = None if later.needs_schedule else codecs.row_block
        state |= small_codecs(rule, declared, graphs, block_size if codecs.state_bits == 8 else None)
    counts = [key for key in usage.counting_steps(later) if key in usage.counting_steps(first)]
    encoding = Encoding(weight, state, [*counts, *usage.counting_steps(in_group), COUNTER][0])
    graph, first_graph = (with_codecs(graph, declared, encoding) for graph in graphs)
    stored = stored_slots(declared, encoding)
    return Specialization(rule, codecs, encoding, declared, stored, graph, first_graph, graphs, is_lazy)


@cached_in_rule
def masked_graph(rule: Rule, specialization: Specialization, graph: Graph) -> Graph:
    """Returns one of its graphs with a mask as one more operand. Where that is zero, the rule changes nothing."""
    arithmetic, tracer = specialization.unencoded[graph is not specialization.graph], Tracer()
    mask = Operand(Role.TENSOR, "mask", dtype=torch.uint8)
    outputs = {
        operand: new.where(tracer.load(mask), tracer.load(operand)) if operand.domain is Domain.ELEMENT else new
        for operand, new in tracer.inline(arithmetic, {}).items()
    }
    masked = tracer.graph([*arithmetic.operands, mask], arithmetic.scalars, outputs)
    return with_codecs(masked, specialization.declared, specialization.encoding)


@cached_in_rule
def needs_kind(rule: Rule, signs: tuple[int, ...]) -> bool:
    """Returns whether the rule asks for a tensor's number of dimensions or dtype. Raises if it cannot be traced."""
    try:
        for is_first in (False, True):
            rule.trace(signs, is_first)
    except KindNeeded:
        return True
    return False
