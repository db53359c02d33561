"""The 8-bit codes of `state_bits=8`. docs/storage.md gives their format, which checkpoints share.

A code counts equal steps along float32's bit patterns, so it is nearly logarithmic, and decoding is a shift and an
addition. Each block of up to 256 elements has a grid: one word that says where the steps start, and how long they are.
Every value that a code stands for is a bfloat16.
"""

from collections.abc import Sequence
from typing import Final

import torch
from torch import Tensor

from fusestep._compiler.frontend.integers import Integer, bits_of
from fusestep._compiler.frontend.slots import PerBlock, PerElement, Slot, Typed
from fusestep._compiler.frontend.tracer import Traced
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.passes.codecs import Codec, spread_noise
from fusestep._native import Limit

VERSION: Final = 1  # of the format; it is a grid's second byte
BLOCK_SIZES: Final = tuple(Limit.CODE_BLOCK >> k for k in range((Limit.CODE_BLOCK // Limit.LEAST_BLOCK).bit_length()))

_SIGN, _MAGNITUDE, _OCTAVE, _INFINITY = 0x80000000, 0x7FFFFFFF, 1 << 23, 0x7F800000
_START, _SHIFT = 0xFFFF0000, 0x1F  # a grid's fields
_COARSE, _COARSEST = 20, 22  # as shifts: 8 and 2 codes an octave. Only an outlier takes a grid beyond the first
_ONE = 127 * _OCTAVE  # the bits of 1.0


def keys_of(key: str) -> tuple[str, str]:
    """Returns the keys of a slot's codes and grids, in a graph and in a checkpoint.

    The slot's own key stays unused there, or an optimizer that knows no codes would take them for its state.
    """
    return f"{key}_codes", f"{key}_grids"


class BlockCode(Codec):
    """Stores a slot as a byte for each element and a grid for each block, rounded at random."""

    is_random = True
    dtype: torch.dtype
    finest: int  # the least shift
    margin: int  # how far below the rest's largest value the grid of a block with an outlier reaches
    lowest: int  # the least start, which keeps denormal numbers out
    huge: int  # from this size on a value counts as infinite: it does not stretch its grid, and takes the top code

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size

    @property
    def first_grid(self) -> int:
        """The grid of a block of zeros."""
        return self.lowest | VERSION << 8 | _COARSE

    def slots(self, key: str, slot: PerElement) -> dict[str, Slot]:
        codes, grids = keys_of(key)
        return {codes: Typed(0, self.dtype), grids: PerBlock(0, torch.int32, block_size=self.block_size)}

    def noise(self, count: Value, stream: int) -> Integer:
        """Every eighth element of a block gets the same bits, so that a vector unit makes them once a block."""
        block_and_lane = count.tracer.index() & (-self.block_size | 7)
        return spread_noise(count, stream, block_and_lane + (self.block_size - 1))

    def encode(self, value: Value, noise: Integer, old: Sequence[Traced]) -> tuple[Traced, ...]:
        return self._encode(value, noise, self._scale(self._size(bits_of(value)), *old))

    def encode_nearest(self, value: Value) -> tuple[Integer, Integer]:
        """Returns the nearest code, and the grid. Values that were decoded keep their bits."""
        bits = bits_of(value)
        # A grid that resolves each value's lowest set bit loses nothing.
        last_digit = bits_of(value - (bits & bits - 1).as_float32()).where(bits & _OCTAVE - 1, bits)
        is_coarsest = (bits & (2 << _COARSE) - 1).block_maximum().equals(0)
        return self._encode(value, value.tracer.integer(1 << 31), last_digit & _MAGNITUDE, is_coarsest)

    def _encode(
        self, value: Value, noise: Integer, scale: Integer, has_outlier: Integer | None = None
    ) -> tuple[Integer, Integer]:
        """Returns the code and the grid. If it can, the grid tells a value of the size `scale` from zero.

        One outlier must not lift the grid away from the other values. So the block is split into two interleaved
        halves, and the grid reaches below the largest value of each. With `has_outlier`, it reaches as far as it can.
        """
        bits = bits_of(value)
        size = self._size(bits)
        bias = _SIGN - self.huge  # takes what is huge, infinite or NaN below zero
        is_in_first = value.tracer.index() & 4  # the same lanes of each vector, so the halves cost no instruction
        biased, nothing = size + bias, value.tracer.integer(_SIGN)
        halves = biased.where(is_in_first, nothing), nothing.where(is_in_first, biased)
        first, second = (half.block_maximum().maximum(bias) - bias for half in halves)
        floor = first.minimum(second) - self.margin
        if has_outlier is not None:
            floor = value.tracer.integer(0).where(has_outlier, floor)
        start, shift = self._grid(first.maximum(second), floor, size, scale)
        return self._code(bits, size, start, shift, (noise >> 32 - shift) - start), start | VERSION << 8 | shift

    def are_valid(self, grids: Tensor) -> Tensor:
        """Returns whether each grid has this version, a shift and a start in range, and only finite values."""
        start, version, shift = grids.long() & _START, grids >> 8 & 0xFF, grids.long() & 0xFF
        top = start + (torch.iinfo(self.dtype).max << shift.clamp(max=_COARSEST))
        is_in_range = (self.finest <= shift) & (shift <= _COARSEST) & (self.lowest <= start) & (top < _INFINITY)
        return is_in_range & (version == VERSION)

    def _size(self, bits: Integer) -> Integer:
        """Returns the bits of what the grid has to span. Negative ones count as zero."""
        return bits

    def _scale(self, size: Integer, old_code: Integer, old_grid: Integer) -> Integer:
        """Returns the size that an element's grid should tell from zero."""
        return size

    def _grid(self, largest: Integer, floor: Integer, size: Integer, scale: Integer) -> tuple[Integer, Integer]:
        """Returns a block's start and shift. All sizes are the bits of magnitudes.

        A grid gets coarser than `_COARSE` only to reach down to `floor`.
        """
        raise NotImplementedError

    def _code(self, bits: Integer, size: Integer, start: Integer, shift: Integer, offset: Integer) -> Integer:
        """Returns an element's code. `offset` is a random part of one step, less `start`."""
        raise NotImplementedError


class UnsignedCode(BlockCode):
    """For state that cannot be negative. Only zero is stored as zero: smaller values take the least code.

    A second moment that rounded to zero under a first moment that did not would make the step explode.
    """

    dtype = torch.uint8
    finest, margin, lowest, huge = 16, 12 * _OCTAVE, 2 * _OCTAVE, _ONE + 126 * _OCTAVE

    def decode(self, stored: Traced, *buffers: Traced) -> Value:
        (grid,) = buffers
        bits: Integer = (stored << (grid & _SHIFT)) + (grid & _START)
        return bits.where(stored, 0).as_float32()

    def _grid(self, largest: Integer, floor: Integer, size: Integer, scale: Integer) -> tuple[Integer, Integer]:
        """Returns the finest grid that spans the block, or else a coarse one. It ends at or above the largest value."""
        smallest, shift = _least_nonzero(size), largest.tracer.integer(self.finest)
        floor = floor.maximum(smallest)
        for finer in range(self.finest, _COARSEST):
            shift += largest - (254 << finer) > (smallest if finer < _COARSE else floor) & -(1 << finer)
        step = largest.tracer.integer(1) << shift
        start = _rounded_up(largest, step) - step * 255
        # The signed code resolves nothing below the floor's root, so smaller values must be raised to the floor.
        raised = (floor - step & 0 - step).minimum(_INFINITY - step * 256)
        return start.maximum(raised.where(shift > _COARSE, 0)).maximum(self.lowest), shift

    def _code(self, bits: Integer, size: Integer, start: Integer, shift: Integer, offset: Integer) -> Integer:
        steps = size.maximum(start + (size.tracer.integer(1) << shift)) + offset >> shift
        return steps.minimum(size).maximum(0).minimum(255)  # as bits, only zero and what is negative lie below the code


class SignedCode(BlockCode):
    """A sign and 7 bits: a tiny float with 2 to 6 bits of exponent, which the block scales by a power of two.

    As in any float the first octave's codes lie evenly from zero on, so small values keep their mean.

    It ends at 2**60, where squares near the end of float32. A second moment that overflows is stored as a small one,
    so the first moment above it must not stay large.
    """

    dtype = torch.int8
    finest, margin, lowest, huge = 18, 6 * _OCTAVE, 9 * _OCTAVE, _ONE + 60 * _OCTAVE

    def decode(self, stored: Traced, *buffers: Traced) -> Value:
        bits: Integer = self._decoded_size(stored, *buffers) | stored & _SIGN
        return bits.as_float32()

    def _decoded_size(self, code: Integer, grid: Integer) -> Integer:
        start = grid & _START
        lifted = (((code & 0x7F) << (grid & _SHIFT)) + start).as_float32()
        return bits_of(lifted - start.as_float32()).minimum(bits_of(lifted * 0.5))

    def _size(self, bits: Integer) -> Integer:
        return bits & _MAGNITUDE

    def _scale(self, size: Integer, old_code: Integer, old_grid: Integer) -> Integer:
        """The old size counts too, so that an element which is just passing through zero does not coarsen its grid."""
        return size.maximum(self._decoded_size(old_code, old_grid))

    def _grid(self, largest: Integer, floor: Integer, size: Integer, scale: Integer) -> tuple[Integer, Integer]:
        """Returns the finest grid whose least code exceeds no element's scale, or else a coarse one."""
        smallest, shift = _least_nonzero(scale), largest.tracer.integer(self.finest)
        for finer in range(self.finest, _COARSEST):
            below = (23 - finer) * _OCTAVE  # from the start down to the least code
            least_code = (largest + (_OCTAVE - (127 << finer) - below)).maximum(self.lowest - below)
            # The start will be rounded up to a whole octave. Rounding the other side down compares alike.
            shift += least_code > (smallest if finer < _COARSE else smallest.maximum(floor)) & -_OCTAVE
        start = largest + _OCTAVE - (largest.tracer.integer(127) << shift)
        return _rounded_up(start, _OCTAVE).maximum(self.lowest), shift

    def _code(self, bits: Integer, size: Integer, start: Integer, shift: Integer, offset: Integer) -> Integer:
        lifted = bits_of(size.as_float32() + size.maximum(start).as_float32())  # doubled, or moved up by `start`
        return (lifted + offset >> shift).minimum(127) | bits >> 24 & 0x80


def _least_nonzero(size: Integer) -> Integer:
    """Returns a block's least size above zero. Where there is none, it is above all sizes."""
    return _SIGN - (_SIGN - size).block_maximum().maximum(1)


def _rounded_up(bits: Integer, power_of_two: Integer | int) -> Integer:
    return bits + power_of_two - 1 & 0 - power_of_two


BLOCK_CODES: Final = {(kind.dtype, size): kind(size) for kind in (UnsignedCode, SignedCode) for size in BLOCK_SIZES}
"""Each code, by the dtype of its tensors and the size of its blocks."""
