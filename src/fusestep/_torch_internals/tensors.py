"""Facts about tensors, DTensors included."""

import functools
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any, cast

import torch
from torch._subclasses.fake_tensor import is_fake

assert_on_device: Callable[[torch.Tensor, str], None] = torch._assert_async
increment_versions: Callable[[list[torch.Tensor]], None] = torch._C._increment_version
is_transformed: Callable[[torch.Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
layout_of: Callable[[torch.Tensor], tuple[Any, tuple[Any, ...]]] = attrgetter("_spec.mesh", "_spec.placements")
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
local_of: Callable[[torch.Tensor], torch.Tensor] = attrgetter("_local_tensor")  # `to_local()` costs microseconds
# `is_initialized()` reads this through three Python calls.
default_process_group: Callable[[], Any] = type(None)
if torch.distributed.is_available():
    default_process_group = functools.partial(getattr, torch.distributed.distributed_c10d._world, "_default_pg")


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def sharded_like(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor with another local tensor. `DTensor.from_local` would copy that to the mesh's device."""
    spec = dtensor._spec
    if local.dtype is not dtensor.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype))
    kind: type[torch.Tensor] = type(dtensor)
    return kind(local, spec, requires_grad=False)  # type: ignore[call-overload, no-any-return]


def shares_storage(tensor: torch.Tensor) -> bool:
    """Whether another tensor holds any of the same storage."""
    holders = 2  # the tensor, and the object for its storage
    return tensor.layout is torch.strided and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > holders


def remove_accumulation_hooks(params: list[torch.Tensor], hook: object) -> None:
    """Removes a post-accumulate hook from some parameters. It needs no handles, which an interrupt could lose."""
    for hooks in filter(None, (param._post_accumulate_grad_hooks for param in params)):
        for key in [key for key, found in hooks.items() if found == hook]:
            del hooks[key]


def is_in_backward() -> bool:
    """Whether autograd's engine has called this code."""
    return torch._C._current_graph_task_id() != -1


def is_immutable_zero(tensor: torch.Tensor) -> bool:
    """Whether it is one of autograd's zero tensors, which have no memory and cannot be written."""
    return tensor._is_zerotensor()


def has_no_values(tensor: torch.Tensor) -> bool:
    """Whether it is a meta or a fake tensor."""
    return tensor.is_meta or (type(tensor) is not torch.Tensor and is_fake(tensor))


def foreach_operation(name: str) -> Callable[..., Any]:
    """Returns `torch._foreach_<name>`."""
    return cast(Callable[..., Any], getattr(torch, f"_foreach_{name}"))


def stored_indices(sparse: torch.Tensor) -> torch.Tensor:
    """The indices of a COO tensor, whether or not they repeat."""
    return sparse._indices()


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """The values of a sparse tensor, in place, whether or not its indices repeat."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def is_flattened_by_fsdp(param: torch.Tensor) -> bool:
    """Whether it is a shard of the older FSDP, though it looks like a plain parameter."""
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


@functools.cache
def sharding_placements() -> tuple[type, ...]:
    """Returns the classes of placement under which each rank of a mesh's dimension holds another part."""
    module = import_module("torch.distributed.tensor.placement_types")
    return module.Shard, module._StridedShard


def sharded_along(placement: Any, dim: int) -> Any:
    """Returns the same kind of sharding along another dimension."""
    is_strided = hasattr(placement, "split_factor")
    return type(placement)(dim, split_factor=placement.split_factor) if is_strided else type(placement)(dim)


def narrows_float32_products() -> bool:
    """Whether `set_float32_matmul_precision` or its like lets a CPU multiply float32 matrices in fewer bits."""
    return torch.backends.mkldnn.matmul.fp32_precision in ("bf16", "tf32")  # type: ignore[attr-defined]
