"""Codecs say how a weight or a state slot is stored. One pass puts them around a rule, which knows of none."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

import torch

from fusestep._compiler.frontend.integers import Integer, bits_of, integer_of
from fusestep._compiler.frontend.slots import PerElement, Scalar, Slot, Typed, operand_of
from fusestep._compiler.frontend.tracer import Traced, Tracer
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import GRAD, PARAM, Domain, Graph, Operand, Role

COUNTER: Final = "rounding_counter"  # counts steps for the random bits, where a rule has no count of its own
GOLDEN_SECTION: Final = 0x9E3779B9  # of 2**32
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
        return stored

    def noise(self, count: Value, stream: int) -> Integer:
        """Returns the random bits that `encode` takes. Each of an entry's tensors has a stream of its own."""
        # Without the gradient's bits, an optimizer whose count restarts often would always favour the same elements.
        return hashed_noise(count, stream, count.tracer.load(GRAD))

    def encode(self, value: Value, noise: Integer, old: Sequence[Traced]) -> tuple[Traced, ...]:
        """Returns what to store, and then the same for each buffer. `old` is what they hold now."""
        return (value,)


AS_IS = Codec()


class Encoding(NamedTuple):
    """How one parameter and its state are stored."""

    weight: Codec
    state: Mapping[str, Codec]  # by their keys, for the slots that are not stored as they are
    count_key: str = COUNTER  # of the step count that random bits are made from, in the state or in the group

    @property
    def is_random(self) -> bool:
        """Whether anything is rounded at random."""
        return any(codec.is_random for codec in (self.weight, *self.state.values()))


def stored_slots(declared: Mapping[str, Slot], encoding: Encoding) -> dict[str, Slot]:
    """Returns all tensors of a parameter's state: the rule's slots as they are stored, and the codecs' own."""
    slots: dict[str, Slot] = {}
    for key, slot in declared.items():
        slots |= encoding.state.get(key, AS_IS).slots(key, slot) if isinstance(slot, PerElement) else {key: slot}
    slots |= encoding.weight.buffers()
    return slots | ({COUNTER: Scalar()} if encoding.is_random and encoding.count_key == COUNTER else {})


def with_codecs(graph: Graph, declared: Mapping[str, Slot], encoding: Encoding) -> Graph:
    """Returns a graph that decodes its inputs and encodes its outputs. Its state is `stored_slots`."""
    stored = {key: operand_of(key, slot) for key, slot in stored_slots(declared, encoding).items()}
    tracer = Tracer()

    def parts_of(operand: Operand) -> tuple[Codec, list[Operand]]:
        """The operand's codec, and the operands in which that stores it."""
        if operand == PARAM:
            return encoding.weight, [PARAM, *(stored[key] for key in encoding.weight.buffers())]
        if operand == GRAD:  # which a recorded step may overwrite
            return AS_IS, [GRAD]
        if not isinstance(slot := declared[operand.key], PerElement):
            return AS_IS, [stored[operand.key]]
        codec = encoding.state.get(operand.key, AS_IS)
        return codec, [stored[key] for key in codec.slots(operand.key, slot)]

    parts = {operand: parts_of(operand) for operand in (PARAM, GRAD, *map(operand_of, declared, declared.values()))}
    decoded = {operand: codec.decode(*map(tracer.load, kept_in)) for operand, (codec, kept_in) in parts.items()}
    results = tracer.inline(graph, decoded)

    outputs: dict[Operand, Traced] = {}
    key = encoding.count_key
    count = tracer.load(stored[key]) if key in stored else tracer.scalar(key)
    streams = [operand for operand in results if operand.domain is Domain.ELEMENT]
    for operand, value in results.items():
        codec, kept_in = parts[operand]
        noise = codec.noise(count, streams.index(operand) if operand in streams else 0)
        outputs.update(zip(kept_in, codec.encode(value, noise, list(map(tracer.load, kept_in))), strict=True))
    if COUNTER in stored:
        outputs[stored[COUNTER]] = (count + 1).where(count < _PERIOD - 1, 0)
    others = [operand for operand in graph.operands if operand.role is Role.TENSOR]
    return tracer.graph([PARAM, GRAD, *stored.values(), *others], graph.scalars, outputs)


def first_count(position: int) -> int:
    """Returns where a parameter's counter starts. Parameters start far apart on one cycle of random bits."""
    return position * (GOLDEN_SECTION >> 8) % _PERIOD


def spread_noise(count: Value, stream: int, index: Integer) -> Integer:
    """Returns 32 random bits for each index, for the price of one hash a tensor. The high ones are the good ones.

    An index's bits are uniform, and independent from count to count. Its neighbours' lie far from them.
    """
    return index * GOLDEN_SECTION + _mix((integer_of(count) << 4) + stream)


def hashed_noise(count: Value, stream: int, salt: Value) -> Integer:
    """Returns 16 random bits for each element, count, stream and salt. All streams share one hash."""
    # Neighbours differ in their low bits already, which is all that the hash's first shift is for.
    hashed = _mix(count.tracer.index() + _mix(integer_of(count)) + bits_of(salt), first_shift=False)
    if stream == 1:
        return hashed & 0xFFFF
    return hashed * pow(GOLDEN_SECTION, stream, 2**32) >> 16


def _mix(x: Integer, first_shift: bool = True) -> Integer:
    """A permutation in which each bit sways all others. The constants are those of Chris Wellons's lowbias32."""
    x = (x ^ x >> 16 if first_shift else x) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16
