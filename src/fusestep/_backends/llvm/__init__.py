"""The CPU back end: vector code from LLVM, run on PyTorch's threads. LLVM is loaded for the first kernel."""

import math
from functools import cache, partial

from fusestep._compiler import Graph
from fusestep._native import HAS_FLOAT64, Number, Table, real_dtypes

# A sum of powers below this may have lost its terms to underflow.
_SMALLEST_SAFE_SUM = 1e-280


def run(table: Table, shared: tuple[Number, ...]) -> None:
    """Applies each batch's graph to the table's rows on the host."""
    table.map(_map_kernel, shared)


def norm(table: Table, column: int, order: float) -> float | None:
    """The norm of the host's part of a column, or None if its sum of powers leaves float64's range."""
    formats = table.formats(column)
    total = table.reduce(_NORM_KERNELS.get(order, _NORM_KERNELS[None]), column, order)
    if order == math.inf:
        return total
    if (order > 2 or formats & HAS_FLOAT64) and (total < _SMALLEST_SAFE_SUM or total == math.inf):
        return None
    try:
        return math.sqrt(total) if order == 2 else math.pow(total, 1 / order)
    except OverflowError:
        return math.inf


@cache
def _map_kernel(graph: Graph, formats: int) -> tuple[int, int, int]:
    from fusestep._backends.llvm import jit, map_kernel

    module = map_kernel.build(graph, real_dtypes(formats, graph.elements), jit.host())
    scalar_stage, element_stage = jit.load(module, "scalar_stage", "element_stage")
    return scalar_stage, element_stage, map_kernel.result_count(graph)


@cache
def _norm_kernel(order: float | None, formats: int) -> int:
    from fusestep._backends.llvm import jit, norm_kernel

    (dtype,) = real_dtypes(formats, 1)
    return jit.load(norm_kernel.build(order, dtype, jit.host()), "reduce")[0]


_NORM_KERNELS = {order: partial(_norm_kernel, order) for order in (1.0, 2.0, math.inf, None)}
