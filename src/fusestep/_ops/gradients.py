"""Collects and validates tensors for the functions that work without an optimizer."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module

from fusestep._compiler.ir import Graph
from fusestep._native import Entry, Path, Plan, Reason
from fusestep._ops.modules import parameters_of
from fusestep._runtime.distributed import shards
from fusestep._runtime.distributed.ranks import Ranks
from fusestep._runtime.norms import READ
from fusestep._runtime.planning import plan_gradients, revise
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
    ranks = Ranks(params) if shards.is_distributed() and shards.any_sharded(params) else None
    if ranks:
        _localize_gradients(plan, ranks, aligns=graph is not ZERO)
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
    is_sharded = shards.is_distributed() and shards.any_sharded(tensors)
    if is_sharded:
        _check_placements(ranks := Ranks(tensors), "tensor", may_be_partial=True)
        tensors = list(map(shards.summed, tensors, ranks.layouts))
    found = TensorList.of(tensors, READ, path)
    if is_sharded:
        found.ranks = Ranks(tensors)
        revise(found.plan, [(position, [local], None) for position, local in enumerate(shards.locals_of(tensors))])
    if error := _first_error(found.plan, READ):
        raise RuntimeError(f"tensor {error[0].position} {error[1]}")
    return found


def require_tensors(params: list[Tensor]) -> None:
    """Raises for the first that is no tensor."""
    for position, param in enumerate(params):
        if not isinstance(param, Tensor):
            raise TypeError(f"parameter {position} must be a tensor, but is {torch.typename(param)}") from None


def _localize_gradients(plan: Plan, ranks: Ranks, aligns: bool) -> None:
    """Puts this rank's parts of the gradients into the plan.

    With `aligns`, one in another layout than its parameter's is first replaced, so that a step need not do so again.
    """
    owners, grads = plan.params_and_gradients()
    if aligns:
        _check_placements(ranks, "parameter", may_be_partial=False)
        layouts = enumerate(zip(shards.layouts_of(grads), shards.layouts_of(owners), strict=True))
        errors = {position: shards.gradient_error(*pair) for position, pair in layouts if pair[0] != pair[1]}
        for position, error in errors.items():
            if error:
                raise RuntimeError(f"for parameter {plan.entries()[position].group}, its gradient {error}")
        for position in errors:
            placements = owners[position].placements  # type: ignore[attr-defined]
            owners[position].grad = grads[position] = shards.redistributed(grads[position], placements)
    revise(plan, [(position, [local], None) for position, local in enumerate(shards.locals_of(grads))])


def _check_placements(ranks: Ranks, noun: str, may_be_partial: bool) -> None:
    if found := ranks.placement_error(may_be_partial):
        raise RuntimeError(f"{noun} {found[0]} {found[1]}")


def _first_error(plan: Plan, graph: Graph) -> tuple[Entry, str] | None:
    for entry in plan.flagged():
        zeroes_itself = graph is ZERO and entry.reasons & Reason.OPAQUE
        if entry.reasons and not zeroes_itself and (error := tensor_error(entry.local, entry.reasons)):
            return entry, error
    return None
