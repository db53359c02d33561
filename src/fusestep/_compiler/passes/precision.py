"""The codecs behind `precision`, by which 16-bit weights train as accurately as float32 ones."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from fusestep._compiler.frontend.integers import Integer, bits_of
from fusestep._compiler.frontend.slots import FROM_PARAM, PerElement, Slot, Typed, Widened
from fusestep._compiler.frontend.tracer import Traced
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import Graph, Op
from fusestep._compiler.passes import usage
from fusestep._compiler.passes.codecs import AS_IS, COUNTER, Codec

Precision = Literal["auto", "full", "stochastic"] | None

_MAGNITUDE, _INFINITY, _HIGH_HALF = 0x7FFFFFFF, 0x7F800000, 0xFFFF0000
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14


class WithRemainder(Codec):
    """Keeps a float32 weight as the nearest bfloat16 and 16 signed bits of remainder."""

    def buffers(self) -> dict[str, Slot]:
        return {"remainder": Typed(dtype=torch.int16)}

    def decode(self, stored: Traced, *buffers: Traced) -> Value:
        high = bits_of(stored)
        whole = high + buffers[0]
        # A weight that the user has overwritten has a stale remainder, which could take 0 or infinity to a NaN.
        return high.where(_is_nan(whole), whole).as_float32()

    def encode(self, value: Value, noise: Integer, old: Sequence[Traced]) -> tuple[Traced, ...]:
        bits = bits_of(value)
        return _to_bfloat16(value, 0x8000), (bits & 0xFFFF ^ 0x8000) - 0x8000  # ties go away from zero, so that it fits


class WithMasterWeight(Codec):
    """Keeps a float32 copy of a float16 weight, which lacks range as well as digits."""

    def buffers(self) -> dict[str, Slot]:
        return {"master_weight": Typed(FROM_PARAM)}

    def decode(self, stored: Traced, *buffers: Traced) -> Value:
        weight, (master,) = bits_of(stored), buffers
        is_current = bits_of(stored.tracer.apply(Op.ROUND_TO_FLOAT16, master)).equals(weight)  # or the user wrote it
        return bits_of(master).where(is_current, weight).as_float32()

    def encode(self, value: Value, noise: Integer, old: Sequence[Traced]) -> tuple[Traced, ...]:
        return value, value


class StochasticRounding(Codec):
    """Stores one of the two nearest bfloat16 values, with the odds that make the mean exact."""

    is_random = True

    def encode(self, value: Value, noise: Integer, old: Sequence[Traced]) -> tuple[Traced, ...]:
        return (_to_bfloat16(value, noise),)


class StochasticFloat16(Codec):
    """Stores one of the two nearest float16 values, with the odds that make the mean exact."""

    is_random = True

    def encode(self, value: Value, noise: Integer, old: Sequence[Traced]) -> tuple[Traced, ...]:
        # float16's subnormals lie as far apart as the values of its lowest octave, so they are rounded up there.
        size = value.abs()
        lift = value.tracer.value(_SMALLEST_NORMAL_FLOAT16).where(size < _SMALLEST_NORMAL_FLOAT16, 0.0)
        rounded = (bits_of(size + lift) + (noise >> 3) & ~0x1FFF).as_float32() - lift
        return ((bits_of(rounded) | bits_of(value) & ~_MAGNITUDE).as_float32().where(value == value, value),)


def _is_nan(bits: Integer) -> Integer:
    return bits & _MAGNITUDE > _INFINITY


def _to_bfloat16(value: Value, increment: Integer | int) -> Value:
    """Adds to the low 16 bits, and then drops them. A NaN, which that could carry into a zero, gets all bits set."""
    return ((bits_of(value) + increment).where(value == value, -1) & _HIGH_HALF).as_float32()


class Codecs(NamedTuple):
    """What the step options ask for one parameter, before the rule is looked at."""

    weight: Codec
    state: Codec  # for each slot that has a value for each element
    exact_weight: Codec | None = None  # if there is one, the rule may ask for it, and for wider state
    state_bits: int | None = None  # puts smaller codecs in the state's place, for the slots that can bear them
    has_wide_gradient: bool = False  # then state that starts from the gradient is as wide, as in PyTorch
    row_block: int | None = None  # for lazy steps in 8 bits: the largest size of block that divides the rows


AS_IN_PYTORCH = Codecs(AS_IS, AS_IS)

_IN_FLOAT32, _IN_BFLOAT16 = Codec(torch.float32), StochasticRounding(torch.bfloat16)
WITH_WIDE_STATE = {torch.float32: Codecs(AS_IS, _IN_FLOAT32), torch.float64: Codecs(AS_IS, Codec(torch.float64))}
STOCHASTIC = {torch.bfloat16: StochasticRounding(), torch.float16: StochasticFloat16()}
_EXACT = {torch.bfloat16: WithRemainder(), torch.float16: WithMasterWeight()}

# For each precision, the dtypes of weight that it stores otherwise than PyTorch does. No state is float16, which lacks
# the range for squares of gradients.
_CODECS: dict[Any, dict[torch.dtype, Codecs]] = {
    None: {},
    "auto": {
        torch.bfloat16: Codecs(STOCHASTIC[torch.bfloat16], STOCHASTIC[torch.bfloat16], _EXACT[torch.bfloat16]),
        torch.float16: Codecs(STOCHASTIC[torch.float16], _IN_BFLOAT16, _EXACT[torch.float16]),
    },
    "full": {dtype: Codecs(codec, _IN_FLOAT32) for dtype, codec in _EXACT.items()},
    "stochastic": {dtype: Codecs(codec, _IN_BFLOAT16) for dtype, codec in STOCHASTIC.items()},
}

PRECISIONS = tuple(_CODECS)

WEIGHT_KEYS = frozenset(key for codec in _EXACT.values() for key in codec.buffers())
"""The state keys that hold a part of a weight."""

RESERVED_KEYS = WEIGHT_KEYS | {COUNTER}


def codecs_of(precision: Precision, dtype: Any) -> Codecs:
    """Returns the codecs for a parameter of this dtype."""
    return _CODECS[precision].get(dtype, AS_IN_PYTORCH)


def codecs_for_rule(
    codecs: Codecs, declared: Mapping[str, Slot], graphs: Sequence[Graph]
) -> tuple[Codec, dict[str, Codec]]:
    """Returns the codec of the weight and of each slot, before `state_bits`. `graphs` are the rule's own.

    Under "auto", state that 16 bits would spoil is float32. If that state holds weights and steers the parameter, the
    rule works with their difference, so the parameter must be exact too.
    """
    state = {key: codecs.state for key, slot in declared.items() if isinstance(slot, PerElement)}
    if not codecs.exact_weight:
        return codecs.weight, state
    weights, written = usage.holding_weights(declared, graphs), usage.found_in(graphs, usage.written)
    state |= dict.fromkeys(usage.needing_all_bits(declared, graphs), _IN_FLOAT32)
    state |= dict.fromkeys(weights - written, AS_IS)  # a mere copy of 16-bit weights is exact
    for key, slot in declared.items():
        if isinstance(slot, Widened) or (key in state and slot.first is None and codecs.has_wide_gradient):
            state[key] = AS_IS
    steers = weights & usage.found_in(graphs, usage.steering_weights)
    return codecs.exact_weight if steers else codecs.weight, state
