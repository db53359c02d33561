"""Routes the entries that no kernel takes, each by itself, so that one costs its neighbours nothing."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from fusestep._backends.aten import foreach, interpreter
from fusestep._backends.aten.lowering import can_lower
from fusestep._compiler.ir import Domain, Graph
from fusestep._compiler.passes.scaling import Pass, with_passes
from fusestep._native import Entry, Number, Path, Plan, Reason
from fusestep._runtime import sparse, staged
from fusestep._runtime.device_support import is_on_host, suits_foreach
from fusestep._runtime.planning import plan_alone

Write = Callable[[], None]
Prepare = Callable[[Plan, int, tuple[Number, ...]], list[Write]]
Route = Literal["alone", "sparse", "interpreter", "loop", "foreach"]


def route_of(entry: Entry, graph: Graph, scalars: tuple[Number, ...], has_neighbours: bool) -> Route:
    """Returns where a fallback entry goes. "alone" is a plan of its own, in which a kernel may take it."""
    reasons, tensors = entry.reasons, [x for x in entry.tensors if x is not ...] if entry.reasons else []
    if staged.takes(entry):
        return "interpreter"
    if reasons & Reason.OVERLAP and has_neighbours:
        return "alone"
    if reasons & Reason.OPAQUE and any(tensor.is_sparse for tensor in tensors):
        return "sparse"
    counts = [entry.tensors[position] for position in graph.operands_in(Domain.TENSOR)] if reasons else []
    if (
        entry.path is Path.DIFFERENTIABLE
        or reasons & Reason.OVERLAP
        or graph.has_blocks
        or not all(count is ... or is_on_host(count) for count in counts)
        or not can_lower(graph, tuple([isinstance(scalar, Tensor) for scalar in scalars]))
    ):
        return "interpreter"
    return "loop" if entry.path is Path.LOOP or not all(map(suits_foreach, tensors)) else "foreach"


def prepare(
    plan: Plan, entries: list[Entry], passes: int, shared: tuple[Number, ...], prepare_plan: Prepare
) -> list[Write]:
    """Returns the calls that update some of a plan's fallback entries. The kernels among them are compiled by now.

    These calls leave gradients scaled, since here one gradient may serve several entries.
    """
    writes: list[Write] = []
    passes &= ~Pass.STORE_UNSCALED
    batches: dict[tuple[Route, Graph, int, Path], list[Entry]] = {}
    previous = None
    for entry in entries:
        # An entry that is here only for its group's flags goes where its neighbour went.
        if entry.reasons or (entry.graph, id(entry.scalars), entry.path) != previous:
            graph = with_passes(entry.graph, passes)
            route = route_of(entry, graph, shared + entry.scalars, plan.fallback_count > 1)
            previous = None if entry.reasons else (entry.graph, id(entry.scalars), entry.path)
        if route == "alone":  # in the plan's order, which matters where entries share memory
            writes += prepare_plan(plan_alone(entry, entry.tensors), passes, shared)
        elif route == "sparse":
            writes += sparse.prepare(entry, passes, shared, prepare_plan)
        else:
            batches.setdefault((route, graph, id(entry.scalars), entry.path), []).append(entry)
    return writes + [partial(_run, route, graph, shared, entries) for (route, graph, _, _), entries in batches.items()]


def _run(route: Route, graph: Graph, shared: tuple[Number, ...], entries: list[Entry]) -> None:
    scalars, path = shared + entries[0].scalars, entries[0].path
    with torch.set_grad_enabled(path is Path.DIFFERENTIABLE):
        if route == "interpreter":
            for entry in entries:
                interpreter.run(graph, scalars, entry.tensors)
        else:
            lists = [list(tensors) for tensors in zip(*[entry.tensors for entry in entries], strict=True)]
            foreach.run(graph, scalars, lists, multi_tensor=route == "foreach", widen=path is Path.KERNEL)
