"""Rounds an operation's result to 16 bits at random, so that changes below the last place add up on average."""

import itertools

import torch

from fusestep._compiler.frontend.integers import Integer, bits_of
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.passes.precision import StochasticRounding

SIXTEEN_BITS = torch.bfloat16, torch.float16

_TO_BFLOAT16 = StochasticRounding(torch.bfloat16)
_SMALLEST_NORMAL = 2.0**-14  # of float16
_calls = itertools.count()


def next_count() -> int:
    """Returns a new positive number to make a call's random bits from. An operation has no state to count in."""
    return next(_calls) % 2**23 + 1


def rounded_at_random(value: Value, dtype: torch.dtype, count: Value) -> Value:
    """Returns one of the two nearest values of a 16-bit dtype, with the odds that make the mean exact."""
    # The value's own bits set apart the tensors of one call, and the replays of a CUDA graph, whose count is fixed.
    golden_section = 0x9E3779B9
    noise = _TO_BFLOAT16.noise(count, 0) + (bits_of(value) * golden_section >> 16) & 0xFFFF
    return _to_float16(value, noise) if dtype is torch.float16 else _TO_BFLOAT16.encode(value, noise, ())[0]


def _to_float16(value: Value, noise: Integer) -> Value:
    """Adds to the 13 bits that float16 lacks, and drops them."""
    # Denormals are as far apart as the smallest normal numbers, so they are rounded among those.
    offset = value.sign() * _SMALLEST_NORMAL * (value.abs() < _SMALLEST_NORMAL)
    rounded = (bits_of(value + offset) + (noise >> 3) & ~0x1FFF).as_float32() - offset
    return rounded.where(value == value, value)
