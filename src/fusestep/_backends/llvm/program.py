"""Runs all stages of a plan in one call into C, where the host's kernels take every entry."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from fusestep._backends import llvm
from fusestep._backends.counters import counts
from fusestep._backends.llvm.sweeps import compile_for
from fusestep._native import Number, Plan


def run(
    plan: Plan,
    passes: int,
    shared: tuple[Number, ...],
    order: float | None = None,
    largest_norm: float = math.inf,
    group_state_after: Callable[[Any], list[Any]] | None = None,
) -> float | None:
    """Calls `Plan.run`, which describes the arguments. `plan.has_written` then tells whether it ran to the end."""
    norm = plan.run(_compilers(passes, order), passes, shared, order, largest_norm, group_state_after)
    if plan.has_written:
        counts["cpu kernel"] += plan.size
        if norm is not None:
            counts["cpu kernel norm"] += plan.size
    return norm


@lru_cache
def _compilers(passes: int, order: float | None) -> tuple[Any, ...]:
    of_terms, of_updates = partial(compile_for, passes, True, False), partial(compile_for, passes, False, False)
    return llvm.map_kernel_for, of_terms, of_updates, llvm.norm_kernels(order)
