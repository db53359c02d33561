"""Rounds an operation's result to 16 bits at random, so that changes below the last place add up on average."""

import itertools

import torch

from fusestep._compiler.frontend.values import Value
from fusestep._compiler.passes.codecs import hashed_noise
from fusestep._compiler.passes.precision import STOCHASTIC

_calls = itertools.count()


def next_count() -> int:
    """Returns a new positive number to make a call's random bits from. An operation has no state to count in."""
    return next(_calls) % 2**23 + 1


def rounded_at_random(value: Value, dtype: torch.dtype, count: Value) -> Value:
    """Returns one of the two nearest values of a 16-bit dtype, with the odds that make the mean exact."""
    # The value's own bits set apart the tensors of one call, and the replays of a CUDA graph, whose count is fixed.
    rounded: Value = STOCHASTIC[dtype].encode(value, hashed_noise(count, 0, salt=value), ())[0]
    return rounded
