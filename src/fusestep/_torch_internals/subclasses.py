"""What it takes to write a tensor subclass that has no memory of its own, and to recognise one."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

_Wrapper = TypeVar("_Wrapper", bound=Tensor)


@torch.inference_mode(False)  # or it could not become a view of an ordinary tensor
def wrapper_like(kind: type[_Wrapper], like: Tensor, dtype: torch.dtype, device: torch.device) -> _Wrapper:
    """Returns an instance with another tensor's shape and strides. Its operations go to `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=device
    )


def written_by(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns the tensors that a call of an ATen operation writes to."""
    declared = operation._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | dict(kwargs)
    return tree_leaves([given.get(arg.name) for arg in declared if arg.alias_info and arg.alias_info.is_write])


def has_own_operations(tensor: Tensor) -> bool:
    """Whether its class gives ATen's operations another meaning. A fake tensor only leaves out their values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not isinstance(tensor, FakeTensor)
