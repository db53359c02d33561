"""Codecs say how a weight or a state slot is stored. One pass puts them around a rule, which knows of none."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

import torch

from fusestep._compiler.frontend.integers import Integer, integer_of
from fusestep._compiler.frontend.slots import PerElement, Scalar, Slot, Typed, operand_of
from fusestep._compiler.frontend.tracer import Traced, Tracer
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import GRAD, PARAM, Domain, Graph, Operand, Role

COUNTER: Final = "rounding_counter"  # the state key of the count that random bits are made from
FROM_POSITION: Final = "the parameter's position"  # as a slot's `first`: see `first_count`
COUNTER_SLOT: Final = Scalar(FROM_POSITION)
_PERIOD = 2**24  # float32 counts exactly up to here


class Codec:
    """Stores a value as it is, rounded to nearest. Subclasses keep more, or less."""

    is_random = False

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype  # of a state slot's own tensor; None is the parameter's

    def slots(self, key: str, slot: PerElement) -> dict[str, Slot]:
        """Returns the state in which the codec keeps a slot."""
        return {key: Typed(slot.first, self.dtype) if self.dtype else slot}

    def buffers(self) -> dict[str, Slot]:
        """Returns the state that the codec keeps beside a weight."""
        return {}

    def decode(self, stored: Traced, *buffers: Traced) -> Value:
        """Returns the value that the rule sees."""
        value: Value = stored
        return value

    def noise(self, count: Value, stream: int) -> Integer:
        """Returns the random bits that `encode` takes. Each of an entry's tensors has a stream of its own."""
        return _hashed_noise(count, stream)

    def encode(self, value: Value, noise: Integer, old: Sequence[Traced]) -> tuple[Traced, ...]:
        """Returns what to store, and then the same for each buffer. `old` is what they hold now."""
        return (value,)


class Codecs(NamedTuple):
    """The codecs of one parameter."""

    weight: Codec
    state: Codec  # for each slot that has a value for each element
    state_bits: int | None = None  # puts smaller codecs in its place, for the slots that can bear them


AS_IN_PYTORCH = Codecs(Codec(), Codec())


def stored_slots(declared: Mapping[str, Slot], codecs: Codecs, small: Mapping[str, Codec]) -> dict[str, Slot]:
    """Returns all that is kept in a parameter's state: the rule's slots as they are stored, and the codecs' own."""
    slots: dict[str, Slot] = {}
    for key, slot in declared.items():
        slots |= small.get(key, codecs.state).slots(key, slot) if isinstance(slot, PerElement) else {key: slot}
    slots |= codecs.weight.buffers()
    is_random = any(codec.is_random for codec in (codecs.weight, codecs.state, *small.values()))
    return slots | ({COUNTER: COUNTER_SLOT} if is_random else {})


def with_codecs(graph: Graph, declared: Mapping[str, Slot], codecs: Codecs, small: Mapping[str, Codec]) -> Graph:
    """Returns a graph that decodes its inputs and encodes its outputs. Its state is `stored_slots`."""
    stored = {key: operand_of(key, slot) for key, slot in stored_slots(declared, codecs, small).items()}
    tracer = Tracer()

    def parts_of(operand: Operand) -> tuple[Codec, list[Operand]]:
        """The operand's codec, and the operands in which that stores it."""
        if operand == PARAM:
            return codecs.weight, [PARAM, *(stored[key] for key in codecs.weight.buffers())]
        if not isinstance(slot := declared[operand.key], PerElement):
            return AS_IN_PYTORCH.state, [stored[operand.key]]
        codec = small.get(operand.key, codecs.state)
        return codec, [stored[key] for key in codec.slots(operand.key, slot)]

    parts = {operand: parts_of(operand) for operand in (PARAM, *map(operand_of, declared, declared.values()))}
    decoded = {operand: codec.decode(*map(tracer.load, own)) for operand, (codec, own) in parts.items()}
    results = tracer.inline(graph, decoded)

    outputs: dict[Operand, Traced] = {}
    count = tracer.load(stored[COUNTER]) if COUNTER in stored else tracer.value(0)
    streams = [operand for operand in results if operand.domain is Domain.ELEMENT]
    for operand, value in results.items():
        codec, own = parts[operand]
        noise = codec.noise(count, streams.index(operand) if operand in streams else 0)
        outputs.update(zip(own, codec.encode(value, noise, list(map(tracer.load, own))), strict=True))
    if COUNTER in stored:
        outputs[stored[COUNTER]] = (count + 1).where(count < _PERIOD - 1, 0)
    others = [operand for operand in graph.operands if operand.role is Role.TENSOR]
    return tracer.graph([PARAM, GRAD, *stored.values(), *others], graph.scalars, outputs)


def first_count(position: int) -> int:
    """Returns where a parameter's counter starts. Parameters start far apart on one cycle of random bits."""
    golden_section = 10368889
    return position * golden_section % _PERIOD


def spread_noise(count: Value, stream: int, index: Integer) -> Integer:
    """Returns 32 random bits for each index, for the price of one hash a tensor. The high ones are the good ones.

    An index's bits are uniform, and independent from count to count. Its neighbours' lie far from them.
    """
    golden_section = 0x9E3779B9
    return index * golden_section + _mix((integer_of(count) << 4) + stream)


def _hashed_noise(count: Value, stream: int) -> Integer:
    """Returns 16 random bits for each element, count and stream. Two streams share one hash."""
    key = _mix((integer_of(count) << 4) + stream // 2)
    hashed = _mix(count.tracer.index() + key)
    return hashed >> 16 if stream % 2 else hashed & 0xFFFF


def _mix(x: Integer) -> Integer:
    """A permutation in which each bit sways all others. The constants are those of Chris Wellons's lowbias32."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = (x ^ x >> shift) * factor
    return x ^ x >> 16
