"""Tells listeners what each step and each clipping did. `python -m fusestep run` makes its report from that."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusestep._native import Plan


class Record(NamedTuple):
    """One plan that has run."""

    optimizer: Any  # None for a clipping function
    tensors: int
    on_kernels: int
    is_new_call: bool  # or it continues a step that `backward()` takes in parts


listeners: list[Callable[[Record], None]] = []


def report(plan: Plan, optimizer: Any = None, is_new_call: bool = True) -> None:
    """Tells all listeners of a plan. A step that was skipped has updated nothing."""
    if optimizer is None or plan.has_written:
        for listener in listeners:
            listener(Record(optimizer, plan.size, plan.size - plan.flagged_count, is_new_call))
