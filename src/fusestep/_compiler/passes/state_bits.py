"""Chooses how each state slot of a rule is stored under `state_bits`."""

from typing import Any, Literal

StateBits = Literal[8, 16] | None


def check_state_bits(state_bits: Any) -> None:
    """Raises unless it is a valid `state_bits`."""
    if state_bits is not None and not (isinstance(state_bits, int) and state_bits in (8, 16)):
        raise ValueError(f"state_bits must be None, 16 or 8, but is {state_bits!r}")
