"""Collects and validates tensors for the functions that work without an optimizer."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module

from fusestep._compiler.ir import Graph
from fusestep._native import Entry, Path, Plan, Reason
from fusestep._ops.modules import parameters_of
from fusestep._runtime.distributed import lists
from fusestep._runtime.norms import READ
from fusestep._runtime.planning import plan_gradients
from fusestep._runtime.tensor_checks import tensor_error
from fusestep._runtime.tensor_list import ZERO, TensorList

Tensors = Tensor | Iterable[Tensor]
Parameters = Module | Tensors


def as_list(tensors: Tensors) -> list[Tensor]:
    """Returns one tensor, or an iterable of them, as a list."""
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def as_parameters(parameters: Parameters) -> list[Tensor]:
    """Returns tensors, or a module's parameters, as a list. A module that iterates over tensors gives those."""
    if not isinstance(parameters, Module):
        return [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if hasattr(type(parameters), "__iter__") and isinstance(next(iter(parameters), None), Tensor):  # type: ignore[call-overload]
        return list(parameters)  # type: ignore[call-overload, no-any-return]
    return parameters_of(parameters)


def gradients_of(params: list[Tensor], graph: Graph, path: Path) -> TensorList:
    """Returns the gradients that exist. A parameter that is listed twice counts once."""
    try:
        plan = plan_gradients(graph, params, path)
    except AttributeError:
        require_tensors(params)
        raise
    if ranks := lists.ranks_of(params):
        lists.localize(plan, ranks, aligns=graph is not ZERO)
    if plan.flagged_count:
        if found := _first_error(plan, graph):
            raise RuntimeError(f"the gradient of parameter {found[0].group} {found[1]}")
        if any(entry.reasons & Reason.OVERLAP for entry in plan.flagged()):
            unique = list({id(param): param for param in params}.values())
            if len(unique) < len(params):
                return gradients_of(unique, graph, path)
    return TensorList(plan, graph, path, ranks)


def readable(tensors: list[Tensor], path: Path) -> TensorList:
    """Returns tensors that are only to be measured."""
    if ranks := lists.ranks_of(tensors):
        tensors = list((ranks := lists.summed(ranks)).tensors)
    found = TensorList.of(tensors, READ, path)
    if ranks:
        found.ranks = ranks
        lists.localize(found.plan, ranks, aligns=False)
    if error := _first_error(found.plan, READ):
        raise RuntimeError(f"tensor {error[0].position} {error[1]}")
    return found


def require_tensors(params: list[Tensor]) -> None:
    """Raises for the first that is no tensor."""
    for position, param in enumerate(params):
        if not isinstance(param, Tensor):
            raise TypeError(f"parameter {position} must be a tensor, but is {torch.typename(param)}") from None


def _first_error(plan: Plan, graph: Graph) -> tuple[Entry, str] | None:
    for entry in plan.flagged():
        zeroes_itself = graph is ZERO and entry.reasons & Reason.OPAQUE
        if entry.reasons and not zeroes_itself and (error := tensor_error(entry.local, entry.reasons)):
            return entry, error
    return None
