"""The CPU back end: vector code from LLVM, run on PyTorch's threads.

LLVM is imported with fusestep. Were it imported by the first step, a fork or a signal could catch that half done.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

from fusestep._backends.counters import counts
from fusestep._backends.llvm import jit, map_kernel
from fusestep._backends.llvm.loops import Loops, sum_of_powers
from fusestep._compiler.ir import CACHE_SIZE, Graph
from fusestep._compiler.passes.scaling import with_passes
from fusestep._native import DTYPES, Number, Plan, real_dtypes
from fusestep._native._C import HostStage


def prepare(plan: Plan, host: int, passes: int, shared: tuple[Number, ...], admit: object) -> Callable[[], None]:
    """Compiles the host's kernels, and returns the function that runs them. None of them needs to be admitted."""
    plan.run(((HostStage.COMPILE, map_kernel_for, passes),), ())
    return partial(run, plan, passes, shared)


def run(plan: Plan, passes: int, shared: tuple[Number, ...]) -> None:
    """Applies each entry's graph on the host. All kernels are compiled before the first of them writes."""
    plan.run(((HostStage.MAP, map_kernel_for, passes),), shared)
    counts["cpu kernel"] += plan.host_count


def norm(plan: Plan, host: int, order: float) -> tuple[float, None, None] | None:
    """Returns the norm of the host's gradients, or None if its sum of powers leaves float64's range."""
    if (value := plan.run(((HostStage.NORM, norm_kernels(order), order, math.inf),), ())) is None:
        return None
    counts["cpu kernel norm"] += plan.measured_host_count
    return value, None, None


@lru_cache(CACHE_SIZE)
def map_kernel_for(
    graph: Graph, passes: int, codes: bytes, on_rows: bool, loops: Loops | None = None
) -> tuple[Any, ...]:
    """Returns the kernel of a flat graph, or of one for rows, as `Plan.run` asks for it. A sweep has `loops`."""
    graph = with_passes(graph, passes)
    module = map_kernel.build(graph, real_dtypes(codes), jit.host(), on_rows, loops)
    library = jit.load(module, "prologue", "element_loop")
    return library["prologue"], library["element_loop"], map_kernel.result_count(graph, on_rows), library


@cache
def _norm_kernel(order: float | None, code: int) -> tuple[Any, ...]:
    graph, loops = sum_of_powers(order)
    library = jit.load(map_kernel.build(graph, [DTYPES[code].to_real()], jit.host(), False, loops), "element_loop")
    return library["element_loop"], library


@lru_cache
def norm_kernels(order: float) -> Callable[[int], Any]:
    """Returns the function from a dtype's code to its kernel. The rarer orders share one, and are read as it runs."""
    return partial(_norm_kernel, order if order in (1, 2, math.inf) else None)
