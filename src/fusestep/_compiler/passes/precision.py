"""The codecs behind `precision`, by which 16-bit weights train as accurately as float32 ones."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from fusestep._compiler.frontend.integers import Integer, bits_of
from fusestep._compiler.frontend.slots import FROM_PARAM, Slot, Typed
from fusestep._compiler.frontend.tracer import Traced
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import Op
from fusestep._compiler.passes.codecs import AS_IN_PYTORCH, COUNTER, Codec, Codecs

Precision = Literal["full", "stochastic"] | None

_MAGNITUDE, _INFINITY, _NAN, _HIGH_HALF = 0x7FFFFFFF, 0x7F800000, 0x7FC00000, 0xFFFF0000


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
        return _to_bfloat16(bits, 0x8000), (bits & 0xFFFF ^ 0x8000) - 0x8000  # ties go away from zero, so that it fits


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
        return (_to_bfloat16(bits_of(value), noise),)


def _is_nan(bits: Integer) -> Integer:
    return bits & _MAGNITUDE > _INFINITY


def _to_bfloat16(bits: Integer, increment: Integer | int) -> Value:
    """Adds to the low 16 bits, and then drops them."""
    is_number = bits & _MAGNITUDE < _INFINITY + 1
    return ((bits + increment).where(is_number, _NAN) & _HIGH_HALF).as_float32()


_IN_FLOAT32, _STOCHASTIC = Codec(torch.float32), StochasticRounding(torch.bfloat16)

# For each precision, the dtypes of weight that it stores otherwise than PyTorch does.
_CODECS: dict[Any, dict[torch.dtype, Codecs]] = {
    None: {},
    "full": {
        torch.bfloat16: Codecs(WithRemainder(), _IN_FLOAT32),
        torch.float16: Codecs(WithMasterWeight(), _IN_FLOAT32),
    },
    "stochastic": {torch.bfloat16: Codecs(_STOCHASTIC, _STOCHASTIC)},
}

WEIGHT_KEYS = {key: dtype for dtype, codecs in _CODECS["full"].items() for key in codecs.weight.buffers()}
"""The state keys that hold a part of a weight, each with that weight's dtype."""

RESERVED_KEYS = frozenset({COUNTER, *WEIGHT_KEYS})


def check_precision(precision: Any) -> None:
    """Raises unless it is a valid `precision`."""
    if precision not in tuple(_CODECS):
        raise ValueError(f"precision must be None, 'full' or 'stochastic', but is {precision!r}")


def codecs_of(precision: Precision, dtype: torch.dtype) -> Codecs:
    """Returns the codecs for a parameter of this dtype."""
    check_precision(precision)  # it may have been assigned since the constructor
    return _CODECS[precision].get(dtype, AS_IN_PYTORCH)


def precision_error(precision: Precision, dtype: torch.dtype, is_differentiable: bool) -> str | None:
    """Returns why a parameter cannot have this precision, or None."""
    if precision == "stochastic" and dtype is torch.float16:
        return "it is float16, whose range is too small for state: precision='stochastic' needs bfloat16; use 'full'"
    if is_differentiable and codecs_of(precision, dtype) is not AS_IN_PYTORCH:
        return f"precision={precision!r} works on bits, which autograd cannot follow for differentiable=True"
    return None
