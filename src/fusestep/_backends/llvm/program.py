"""Runs all stages of a plan in one call into C, where the host's kernels take every entry."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from fusestep._backends import llvm
from fusestep._backends.counters import counts
from fusestep._backends.llvm.sweeps import compile_for
from fusestep._native import Number, Plan
from fusestep._native._C import HostStage


def run(
    plan: Plan,
    passes: int,
    shared: tuple[Number, ...],
    order: float | None = None,
    largest_norm: float = math.inf,
    group_state_after: Callable[[Any], list[Any]] | None = None,
) -> float | None:
    """Returns the norm, if it has an `order`. `plan.has_written` then tells whether the stages ran to the end."""
    stages = _stages(passes, order, largest_norm)
    norm = plan.run((*stages, (HostStage.GROUP_STATE, group_state_after)) if group_state_after else stages, shared)
    if plan.has_written:
        counts["cpu kernel"] += plan.size
        if norm is not None:
            counts["cpu kernel norm"] += plan.size
    return norm


@lru_cache
def _stages(passes: int, order: float | None, largest_norm: float) -> tuple[tuple[Any, ...], ...]:
    update = (
        (HostStage.TERMS, partial(compile_for, passes, True, False)),
        (HostStage.MAP, llvm.map_kernel_for, passes),
        (HostStage.SWEEPS, partial(compile_for, passes, False, False)),
    )
    return update if order is None else ((HostStage.NORM, llvm.norm_kernels(order), order, largest_norm), *update)
