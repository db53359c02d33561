"""Collects and validates gradients for the functions that work without an optimizer."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fusestep._expressions import Graph
from fusestep._host import Obstacle, Path, gather
from fusestep._routing import TensorList
from fusestep._routing.norms import READ
from fusestep._step.checks import tensor_fault

Tensors = Tensor | Iterable[Tensor]

freeing_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those that have stepped inside `backward()`."""


def require_not_freed(params: list[Tensor]) -> None:
    """Clipping would quietly do nothing, long after the unclipped gradients were applied."""
    for optimizer in freeing_optimizers:
        own = {id(param) for group in optimizer.param_groups for param in group["params"]}
        grads = [param.grad for param in params if id(param) in own and param.requires_grad]
        if grads and all(grad is None for grad in grads):
            raise RuntimeError("step_in_backward has applied and freed these gradients, so they cannot be clipped")


def as_list(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def gradients_of(params: list[Tensor], graph: Graph, path: Path) -> TensorList:
    """The gradients that exist. A parameter that is listed twice counts once."""
    try:
        (owners, grads), _ = gather(params, (), None, 0)
    except AttributeError:
        require_tensors(params)
        raise
    found = TensorList(grads, graph, path)
    if not found.table.leftovers:
        return found
    if fault := _first_fault(found):
        position = next(i for i, param in enumerate(params) if param is owners[fault[0]])
        raise RuntimeError(f"the gradient of parameter {position} {fault[1]}")
    if any(obstacles & Obstacle.OVERLAP for _, _, obstacles in found.table.leftovers):
        return TensorList(list(dict(zip(map(id, owners), grads, strict=True)).values()), graph, path)
    return found


def readable(tensors: list[Tensor], path: Path) -> TensorList:
    found = TensorList(tensors, READ, path)
    if fault := _first_fault(found):
        raise RuntimeError(f"tensor {fault[0]} {fault[1]}")
    return found


def require_tensors(params: list[Tensor]) -> None:
    for position, param in enumerate(params):
        if not isinstance(param, Tensor):
            raise TypeError(f"parameter {position} must be a tensor, but is {torch.typename(param)}") from None


def _first_fault(found: TensorList) -> tuple[int, str] | None:
    for _, row, obstacles in found.table.leftovers:
        zeroes_itself = found.graph is TensorList.ZERO and obstacles & Obstacle.OPAQUE
        if obstacles and not zeroes_itself and (fault := tensor_fault(found.tensors[row], obstacles)):
            return row, fault
    return None
