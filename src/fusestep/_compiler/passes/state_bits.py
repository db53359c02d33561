"""Chooses how each state slot of a rule is stored under `state_bits`, from what the rule does with it."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch

from fusestep._compiler.frontend.integers import Integer
from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.frontend.slots import PerElement, Slot, operand_of
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import Graph
from fusestep._compiler.ir.intervals import NONNEGATIVE, Interval, intervals
from fusestep._compiler.passes import usage
from fusestep._compiler.passes.block_codes import BLOCK_CODES
from fusestep._compiler.passes.codecs import Codec, spread_noise
from fusestep._compiler.passes.precision import StochasticRounding

StateBits = Literal[8, 16] | None
StateBitsArgument = StateBits | Literal["auto"]  # "auto" is None, until a checkpoint with small state is loaded


class InBfloat16(StochasticRounding):
    """Stores a slot as bfloat16, rounded at random."""

    def noise(self, count: Value, stream: int) -> Integer:
        return spread_noise(count, stream, count.tracer.index()) >> 16


_IN_BFLOAT16 = InBfloat16(torch.bfloat16)


def small_codecs(
    rule: Rule, declared: Mapping[str, Slot], graphs: Sequence[Graph], block_size: int | None
) -> dict[str, Codec]:
    """Returns the codec of each slot that can be made small. `graphs` are the rule's own, for all steps.

    8-bit codes come in blocks of `block_size` elements. Without one, no slot gets fewer than 16 bits.
    """
    keys = {operand_of(key, slot).name: key for key, slot in declared.items()}
    slots = {name: slot for name, key in keys.items() if isinstance(slot := declared[key], PerElement)}
    nonnegative, stay_wide = _nonnegative(rule, slots, graphs), usage.needing_all_bits(declared, graphs)
    # The signed code rounds small values to zero, which a divisor cannot bear.
    need_16_bits = usage.found_in(graphs, usage.accumulating) | (usage.found_in(graphs, usage.divisors) - nonnegative)

    codecs: dict[str, Codec] = {}
    for name, slot in slots.items():
        if keys[name] in stay_wide:
            continue
        starts_at_zero = slot.first in (None, 0)  # as codes do
        if not block_size or slot.min_bits == 16 or name in need_16_bits or not starts_at_zero:
            codecs[name] = _IN_BFLOAT16
        else:
            codecs[name] = BLOCK_CODES[torch.uint8 if name in nonnegative else torch.int8, block_size]

    signed, unsigned = ({name for name in codecs if codecs[name].dtype is dtype} for dtype in (torch.int8, torch.uint8))
    magnified = usage.found_in(graphs, usage.in_matrices, lambda graph: usage.magnified(graph, signed, unsigned))
    return {keys[name]: _IN_BFLOAT16 if name in magnified else codec for name, codec in codecs.items()}


def _nonnegative(rule: Rule, slots: Mapping[str, PerElement], graphs: Sequence[Graph]) -> set[str]:
    """Returns the slots that are declared so, or that start so and stay so for all hyperparameters in range."""
    ranges: dict[str, Interval] = {
        name: (limits.low, limits.high) for given in rule.inputs for name, _, _, limits in given.arguments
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
