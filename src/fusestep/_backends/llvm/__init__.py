"""The CPU back end: vector code from LLVM, run on PyTorch's threads.

LLVM is imported with fusestep. Were it imported by the first step, a fork or a signal could catch that half done.
"""

import math
from functools import cache, lru_cache, partial
from typing import Any

from fusestep._backends.counters import counts
from fusestep._backends.llvm import jit, map_kernel, norm_kernel
from fusestep._backends.llvm.loops import Loops
from fusestep._compiler.ir import CACHE_SIZE, Graph
from fusestep._compiler.passes.scaling import with_passes
from fusestep._native import DTYPES, HAS_FLOAT64, Number, Plan, real_dtypes

# A sum of powers below this may have lost its terms to underflow.
_SMALLEST_SAFE_SUM = 1e-280


def prepare(plan: Plan, passes: int) -> None:
    """Compiles the kernels that `run` will need."""
    plan.map(map_kernel_for, passes, None)


def run(plan: Plan, passes: int, shared: tuple[Number, ...]) -> None:
    """Applies each entry's graph on the host. All kernels are compiled before the first of them writes."""
    plan.map(map_kernel_for, passes, shared)
    counts["cpu kernel"] += plan.host_count


def norm(plan: Plan, order: float) -> float | None:
    """Returns the norm of the host's gradients, or None if its sum of powers leaves float64's range."""
    total = plan.reduce(_NORM_KERNELS.get(order) or _NORM_KERNELS[None], order)
    may_leave_range = 2 < order < math.inf or (order != math.inf and plan.gradient_dtypes & HAS_FLOAT64)
    if may_leave_range and (total < _SMALLEST_SAFE_SUM or total == math.inf):
        return None
    counts["cpu kernel norm"] += plan.measured_host_count
    try:
        return math.sqrt(total) if order == 2 else total if order == math.inf else math.pow(total, 1 / order)
    except OverflowError:
        return math.inf


@lru_cache(CACHE_SIZE)
def map_kernel_for(
    graph: Graph, passes: int, codes: bytes, on_rows: bool, loops: Loops | None = None
) -> tuple[Any, ...]:
    """Returns the kernel of a flat graph, or of one for rows, as `Plan.map` asks for it. A stage has `loops`."""
    graph = with_passes(graph, passes)
    module = map_kernel.build(graph, real_dtypes(codes), jit.host(), on_rows, loops)
    library = jit.load(module, "scalar_stage", "element_stage")
    return library["scalar_stage"], library["element_stage"], map_kernel.result_count(graph, on_rows), library


@cache
def _norm_kernel(order: float | None, code: int) -> tuple[Any, ...]:
    library = jit.load(norm_kernel.build(order, DTYPES[code].to_real(), jit.host()), "reduce")
    return library["reduce"], library


_NORM_KERNELS = {order: partial(_norm_kernel, order) for order in (1.0, 2.0, math.inf, None)}
