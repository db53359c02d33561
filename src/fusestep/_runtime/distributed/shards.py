"""DTensors: which ranks share a tensor, and the plain tensor that holds this rank's part."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._torch_internals.tensors import (
    default_process_group,
    layout_of,
    local_of,
    sharded_like,
    sharding_placements,
)

Layout = tuple[Any, tuple[Any, ...]] | None  # a mesh, and a placement for each of its dimensions; None if plain


def is_distributed() -> bool:
    """Returns whether a process group is running."""
    return default_process_group() is not None


def any_sharded(tensors: Iterable[Any]) -> bool:
    """Returns whether any is a DTensor."""
    sharded = _dtensor_type()
    return bool(sharded) and any(issubclass(kind, sharded) for kind in set(map(type, tensors)))


def is_split_over_ranks(tensors: Iterable[Any]) -> bool:
    """Returns whether other ranks may hold values of these tensors that this one cannot see."""
    return is_distributed() and any_sharded(tensors)


def as_plain_tensor(tensor: Tensor) -> Tensor:
    """Returns all of a tensor's values. For a DTensor, all of its ranks must call this."""
    return tensor.full_tensor() if any_sharded([tensor]) else tensor  # type: ignore[attr-defined]


def _dtensor_type() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())  # there are none before it is imported


def layouts_of(tensors: Sequence[Any]) -> list[Layout]:
    """Returns each tensor's mesh and placements, or None for a plain one."""
    kind = _dtensor_type()
    return [layout_of(tensor) if isinstance(tensor, kind) else None for tensor in tensors]


def locals_of(tensors: Sequence[Any]) -> list[Any]:
    """Returns this rank's part of each DTensor, and anything else as it is."""
    kind = _dtensor_type()
    return [local_of(tensor) if isinstance(tensor, kind) else tensor for tensor in tensors]


def local_part(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a DTensor, or a plain tensor as it is."""
    return local_of(tensor) if isinstance(tensor, _dtensor_type()) else tensor


def with_local_part(like: Tensor, local: Tensor) -> Tensor:
    """Returns the tensor that is sharded as `like` is, and of which this rank holds `local`, wherever that lies."""
    return sharded_like(like, local) if isinstance(like, _dtensor_type()) else local


def are_sharded_alike(first: Tensor, second: Tensor) -> bool:
    """Returns whether each rank holds the same part of both, as it does of two plain tensors."""
    layouts = layouts_of([first, second])
    return layouts[0] == layouts[1]


def pairing_error(first: Tensor, second: Tensor) -> str | None:
    """Returns what is wrong with two tensors of which only one is spread over ranks."""
    return "must both be DTensors, or neither" if any_sharded([first]) != any_sharded([second]) else None


def have_one_mesh_and_no_sums(tensors: list[Tensor]) -> bool:
    """Returns whether all are plain, or DTensors of one mesh with no `Partial` placement. Dynamo can trace this."""
    mesh = getattr(tensors[0], "device_mesh", None) if tensors else None
    return all(
        getattr(tensor, "device_mesh", None) is mesh
        and not any(placement.is_partial() for placement in getattr(tensor, "placements", ()))
        for tensor in tensors
    )


def placement_error(layout: Layout, may_be_partial: bool = False) -> str | None:
    for placement in layout[1] if layout else ():
        is_known = type(placement) in (*sharding_placements(), torch.distributed.tensor.Replicate)
        if not (is_known or (may_be_partial and isinstance(placement, torch.distributed.tensor.Partial))):
            return f"has the placement {placement!r}; supported are Shard and Replicate, and Partial for a gradient"
    return None


def gradient_error(layout: Layout, wanted: Layout) -> str | None:
    """Returns why a gradient cannot be brought into its parameter's layout."""
    if layout is None or wanted is None or layout[0] != wanted[0]:
        return f"is {describe(layout)}, but the parameter is {describe(wanted)}"
    return placement_error(layout, may_be_partial=True)


def describe(layout: Layout) -> str:
    return "a plain tensor" if layout is None else f"a DTensor with placements {layout[1]} on {layout[0]}"


def wrap_as_dtensor(local: Tensor, layout: Any, shape: Sequence[int]) -> Tensor:
    """Returns the contiguous DTensor of which this is one rank's part, on the part's own device."""
    whole = torch.empty(shape, device="meta")
    tensor = torch.distributed.tensor.DTensor.from_local(local, *layout, shape=whole.shape, stride=whole.stride())
    return tensor.to(local.device)  # `from_local` takes an offloaded part to the mesh's device


@torch.no_grad()
def redistributed(tensor: Tensor, placements: Sequence[Any]) -> Tensor:
    """Returns a DTensor in other placements. All ranks of its mesh must call this together."""
    on_mesh: Any = tensor.to(layout_of(tensor)[0].device_type)  # it may be offloaded
    result: Tensor = on_mesh.redistribute(placements=placements).to(tensor.device)
    return result


def laid_out_like(param: Tensor, grad: Tensor) -> Tensor:
    """Returns a gradient in its parameter's placements."""
    return redistributed(grad, layout_of(param)[1])


def summed(tensor: Tensor, layout: Layout) -> Tensor:
    """Returns the tensor with its `Partial` placements reduced."""
    if layout is None or not any(placement.is_partial() for placement in layout[1]):
        return tensor
    return redistributed(tensor, [torch.distributed.tensor.Replicate() if p.is_partial() else p for p in layout[1]])
