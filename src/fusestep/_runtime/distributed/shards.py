"""DTensors: which ranks share a tensor, and the plain tensor that holds this rank's part."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._native import Batch
from fusestep._torch_internals import increment_versions, layout_of, local_of, sharding_placements

Layout = tuple[Any, tuple[Any, ...]] | None  # a mesh, and a placement for each of its dimensions; None if plain

is_distributed = torch.distributed.is_initialized if torch.distributed.is_available() else bool


def any_sharded(tensors: Iterable[Any]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # there can be none before it is imported
    return module is not None and any(issubclass(kind, module.DTensor) for kind in set(map(type, tensors)))


def layouts_of(tensors: Sequence[Any]) -> list[Layout]:
    try:
        return list(map(layout_of, tensors))
    except AttributeError:
        return [layout_of(tensor) if any_sharded([tensor]) else None for tensor in tensors]


def locals_of(tensors: Sequence[Any]) -> list[Any]:
    try:
        return list(map(local_of, tensors))
    except AttributeError:
        return [local_of(tensor) if any_sharded([tensor]) else tensor for tensor in tensors]


def localised(batches: list[Batch]) -> list[Batch]:
    """The same rows, of local tensors. Their layouts must be known to agree."""
    return [
        batch._replace(columns=[*map(locals_of, batch.columns[:split]), *batch.columns[split:]])
        for batch in batches
        for split in [batch.graph.elements]
    ]


def note_writes(batches: list[Batch], columns: int = 1) -> None:
    """Autograd watches a DTensor's own version, not its local tensor's. It matters for the first so many columns."""
    for batch in batches:
        for column in range(columns):
            if batch.graph.written >> column & 1:
                increment_versions(batch.columns[column])


def placement_fault(layout: Layout, may_be_partial: bool) -> str | None:
    for placement in layout[1] if layout else ():
        is_known = type(placement) in (*sharding_placements(), torch.distributed.tensor.Replicate)
        if not (is_known or (may_be_partial and isinstance(placement, torch.distributed.tensor.Partial))):
            return f"has the placement {placement!r}; supported are Shard and Replicate, and Partial for a gradient"
    return None


def gradient_fault(layout: Layout, wanted: Layout) -> str | None:
    """Why a gradient cannot be brought into its parameter's layout."""
    if layout is None or wanted is None or layout[0] != wanted[0]:
        return f"is {describe(layout)}, but the parameter is {describe(wanted)}"
    return placement_fault(layout, may_be_partial=True)


def describe(layout: Layout) -> str:
    return "a plain tensor" if layout is None else f"a DTensor with placements {layout[1]} on {layout[0]}"


@torch.no_grad()
def redistributed(tensor: Tensor, placements: Sequence[Any]) -> Tensor:
    """All ranks of its mesh must call this together."""
    result: Tensor = tensor.redistribute(placements=placements)  # type: ignore[attr-defined]
    return result


def summed(tensor: Tensor, layout: Layout) -> Tensor:
    """With its `Partial` placements reduced."""
    if layout is None or not any(placement.is_partial() for placement in layout[1]):
        return tensor
    return redistributed(tensor, [torch.distributed.tensor.Replicate() if p.is_partial() else p for p in layout[1]])
