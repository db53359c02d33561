"""Collects and validates gradients for the functions that work without an optimizer."""

from collections.abc import Iterable
from typing import NoReturn

import torch
from torch import Tensor

from fusestep._compiler import Graph
from fusestep._native import Obstacle, Path, gather
from fusestep._runtime import TensorList
from fusestep._runtime.checks import tensor_fault
from fusestep._runtime.distributed import shards
from fusestep._runtime.distributed.ranks import Ranks
from fusestep._runtime.distributed.sharding import misplaced
from fusestep._runtime.norms import READ
from fusestep._runtime.tensor_list import ShardedList

Tensors = Tensor | Iterable[Tensor]


def as_list(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def gradients_of(params: list[Tensor], graph: Graph, path: Path) -> TensorList:
    """The gradients that exist. A parameter that is listed twice counts once."""
    try:
        (owners, grads), _ = gather(params, (), None, 0)
    except AttributeError:
        require_tensors(params)
        raise
    is_sharded = shards.is_distributed() and shards.any_sharded(params)
    found = (
        _sharded_gradients(Ranks(params), graph, path, owners, grads) if is_sharded else TensorList(grads, graph, path)
    )
    if not found.table.leftovers:
        return found
    if fault := _first_fault(found):
        position = next(i for i, param in enumerate(params) if param is owners[fault[0]])
        raise RuntimeError(f"the gradient of parameter {position} {fault[1]}")
    if any(obstacles & Obstacle.OVERLAP for _, _, obstacles in found.table.leftovers):
        unique = list({id(param): param for param in params}.values())
        return gradients_of(unique, graph, path) if len(unique) < len(params) else found
    return found


def _sharded_gradients(ranks: Ranks, graph: Graph, path: Path, owners: list[Tensor], grads: list[Tensor]) -> TensorList:
    """A gradient in another layout than its parameter's is replaced, so that a step need not redistribute it again."""

    def refuse(row: int, fault: str) -> NoReturn:
        position = next(i for i, param in enumerate(ranks.tensors) if param is owners[row])
        raise RuntimeError(f"for parameter {position}, {fault}")

    if graph is not TensorList.ZERO:
        _check_placements(ranks, "parameter", may_be_partial=False)
        wanted = ranks.layouts if len(owners) == len(ranks.tensors) else shards.layouts_of(owners)
        for row in misplaced(grads, wanted, refuse):
            owners[row].grad = grads[row] = shards.redistributed(grads[row], owners[row].placements)  # type: ignore[attr-defined]
    return ShardedList(grads, graph, path, owners, ranks)


def _check_placements(ranks: Ranks, noun: str, may_be_partial: bool) -> None:
    if found := ranks.placement_fault(may_be_partial):
        raise RuntimeError(f"{noun} {found[0]} {found[1]}")


def readable(tensors: list[Tensor], path: Path) -> TensorList:
    if shards.is_distributed() and shards.any_sharded(tensors):
        ranks = Ranks(tensors)
        _check_placements(ranks, "tensor", may_be_partial=True)
        tensors = list(map(shards.summed, tensors, ranks.layouts))
        found: TensorList = ShardedList(tensors, READ, path, tensors, Ranks(tensors))
    else:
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
