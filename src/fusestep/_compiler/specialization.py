"""A rule's graphs for one outcome of its `if`s and one choice of codecs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from fusestep._compiler.frontend.rule import Rule, cached_in_rule
from fusestep._compiler.frontend.shapes import KindNeeded, TensorKind
from fusestep._compiler.frontend.slots import Slot, operand_of
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.ir import GRAD, PARAM, Domain, Graph, Op, Operand, Role
from fusestep._compiler.ir.properties import ignores_zeros, keeps_rows_apart
from fusestep._compiler.passes.codecs import COUNTER, Codec, Codecs, stored_slots, with_codecs
from fusestep._compiler.passes.state_bits import small_codecs


@dataclass(frozen=True, eq=False)
class Specialization:
    """Its graphs' operands are the parameter, the gradient, and then `slots`."""

    rule: Rule
    codecs: Codecs
    slots: Mapping[str, Slot]  # the state that this outcome touches, and what its codecs add
    graph: Graph
    first_graph: Graph  # for a parameter's first step
    unencoded: tuple[Graph, Graph]  # the same two before the codecs, which hide their arithmetic from proofs
    is_lazy: bool  # whether a sparse gradient moves only its own rows
    small: Mapping[str, Codec]  # the codecs of the slots that `state_bits` makes small
    error: str | None = None  # why the rule refuses this kind of tensor

    @cached_property
    def own_keys(self) -> tuple[str, ...]:
        """Those of `slots` that hold the rule's own state."""
        return tuple(key for key in self.slots if key != COUNTER and key not in self.codecs.weight.buffers())

    def ignores_zeros(self, graph: Graph, names: Collection[str]) -> bool:
        """Returns whether one of its graphs leaves alone each element at which the named operands are zero.

        The proof is of the rule's own arithmetic. Clipping and codecs then do so too.
        """
        arithmetic = self.unencoded[graph is not self.graph]
        return ignores_zeros(arithmetic, frozenset(operand for operand in arithmetic.operands if operand.name in names))


def check_lazy(lazy: object) -> None:
    """Raises unless it is a bool."""
    if not isinstance(lazy, bool):
        raise TypeError(f"lazy must be True or False, but is {lazy!r}")


@cached_in_rule
def specialize(
    rule: Rule, signs: tuple[int, ...], codecs: Codecs, lazy: bool = False, kind: TensorKind | None = None
) -> Specialization:
    """Returns the specialization for hyperparameters with these signs. Their sizes are read at run time."""
    try:
        (later, slots, _), (first, _, _) = rule.trace(signs, False, kind), rule.trace(signs, True, kind)
    except (IndexError, ValueError) as error:
        if kind is None:
            raise
        nothing = Tracer().graph([PARAM, GRAD], rule.scalars, {})
        return Specialization(rule, codecs, {}, nothing, nothing, (nothing, nothing), lazy, {}, str(error))
    touched = {node.label for graph in (later, first) for node in graph.nodes if node.op is Op.LOAD}
    touched |= {operand.name for graph in (later, first) for operand, _ in graph.outputs}
    declared = {key: slot for key, slot in slots.items() if operand_of(key, slot).name in touched}
    # Blocks cross from row to row, so sums over the rows of a sparse gradient could not run on those rows alone.
    sums_rows = (lazy or rule.is_lazy) and later.is_staged and keeps_rows_apart(later)
    state_bits = codecs.state_bits and (16 if sums_rows else codecs.state_bits)
    small = small_codecs(rule, declared, (later, first), state_bits) if state_bits else {}
    graph, first_graph = (with_codecs(graph, declared, codecs, small) for graph in (later, first))
    stored = stored_slots(declared, codecs, small)
    return Specialization(rule, codecs, stored, graph, first_graph, (later, first), lazy or rule.is_lazy, small)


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
    declared = {key: slot for key, slot in rule.slots.items() if key in {*specialization.slots, *specialization.small}}
    return with_codecs(masked, declared, specialization.codecs, specialization.small)


@cached_in_rule
def needs_kind(rule: Rule, signs: tuple[int, ...]) -> bool:
    """Returns whether the rule asks for a tensor's number of dimensions or dtype. Raises if it cannot be traced."""
    try:
        for is_first in (False, True):
            rule.trace(signs, is_first)
    except KindNeeded:
        return True
    return False
