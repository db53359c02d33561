"""Decides where each entry of a plan goes. C has chosen those that kernels take, and `route_of` places the others."""

from enum import IntEnum, auto

from torch import Tensor

from fusestep._backends.aten.lowering import can_lower
from fusestep._compiler.ir import Domain
from fusestep._compiler.passes.scaling import Pass, with_passes
from fusestep._native import Entry, Path, Plan, Reason
from fusestep._runtime import pytorch_step
from fusestep._runtime.device_support import is_on_host, suits_foreach
from fusestep._runtime.program import Arguments, grouped


class Route(IntEnum):
    """A way to update entries. They run in this order."""

    TOTALS = auto()  # sums over the entries of REDUCTIONS, before anything is written
    MATRICES = auto()  # two plans around a function of matrices. They write first, since that may raise
    KERNEL = auto()  # one pass over the elements, on the CPU or a GPU
    REDUCTIONS = auto()  # several passes: on kernels for the entries that C chose, and else as PyTorch operations
    PYTORCH = auto()  # PyTorch's own step
    ALONE = auto()  # a plan of its own, since it shares memory with another entry
    SPARSE = auto()  # a plan over the rows that its sparse tensors store, or over dense copies
    INTERPRETER = auto()  # PyTorch operations, out of place
    LOOP = auto()  # PyTorch operations in place, for one tensor at a time
    FOREACH = auto()  # the same, for many at once


def route_of(entry: Entry, arguments: Arguments, has_neighbours: bool = True) -> Route:
    """Returns where an entry goes that C has not given to a kernel. Each goes by itself, at no cost to the others."""
    reasons, graph = entry.reasons, entry.graph
    if arguments.groups and pytorch_step.takes(entry, arguments.groups[entry.group], arguments.passes):
        return Route.PYTORCH
    if graph.matrix_calls:
        return Route.MATRICES
    tensors = [x for x in entry.tensors if x is not ...] if reasons else []
    is_sparse = bool(reasons & Reason.OPAQUE) and any(isinstance(x, Tensor) and x.is_sparse for x in tensors)
    if graph.needs_schedule and (graph.totals or not is_sparse):  # a dense copy would come too late for a total
        return Route.REDUCTIONS
    if reasons & Reason.OVERLAP and has_neighbours:
        return Route.ALONE
    if is_sparse:
        return Route.SPARSE
    graph = with_passes(graph, arguments.passes & ~Pass.STORE_UNSCALED)
    counts = [entry.tensors[position] for position in graph.operands_in(Domain.TENSOR)] if reasons else []
    if (
        entry.path is Path.DIFFERENTIABLE
        or reasons & Reason.OVERLAP
        or graph.has_blocks
        or not all(count is ... or is_on_host(count) for count in counts)
        or not can_lower(graph, tuple([isinstance(x, Tensor) for x in arguments.shared + entry.scalars]))
    ):
        return Route.INTERPRETER
    return Route.LOOP if entry.path is Path.LOOP or not all(map(suits_foreach, tensors)) else Route.FOREACH


def route(plan: Plan, arguments: Arguments) -> dict[Route, list[Entry]]:
    """Returns the entries on each route, in the plan's order. It leaves out those that C holds for its kernels."""
    entries = plan.flagged()
    if plan.matrix_count:
        others = {entry.position for entry in entries}
        entries = [entry for entry in plan.entries() if entry.graph.matrix_calls or entry.position in others]
    return grouped(entries, lambda entry: route_of(entry, arguments, plan.flagged_count > 1))
