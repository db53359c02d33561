"""The kinds of state that a rule may declare. Each knows how to start, check and adopt its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep._host import PLAIN_TYPES
from fusestep._step.options import NON_NEGATIVE, stays_on_device


@dataclass(frozen=True)
class PerElement:
    """A tensor like the parameter.

    It starts at `first`: a number, or the name of a hyperparameter. With None, the rule sees None on a
    parameter's first step and supplies the value itself, from the gradient: so it is as wide and as sparse as that.
    """

    first: float | str | None = 0.0

    def start(self, param: Tensor, grad: Tensor | None, group: Mapping[str, Any]) -> Tensor:
        if self.first is None and grad is not None:
            dtype = torch.promote_types(param.dtype, grad.dtype)
            return torch.zeros_like(grad if grad.is_sparse else param, dtype=dtype)
        first = self.first or 0.0
        if isinstance(first, str):
            first = float(NON_NEGATIVE.read(first, group.get(first), {}))
        if not first:
            return torch.zeros_like(param)
        return torch.full_like(param, complex(first, first) if param.is_complex() else first)

    def fault(self, tensor: Tensor, param: Tensor) -> str | None:
        if tensor.shape != param.shape:
            return f"has shape {tuple(tensor.shape)}, but the parameter has {tuple(param.shape)}"
        if tensor.is_complex() != param.is_complex():
            return f"is {tensor.dtype}, but the parameter is {param.dtype}"
        return None

    def adopt(self, tensor: Tensor, param: Tensor, group: Mapping[str, Any]) -> Tensor:
        """A copy of a loaded tensor, with the parameter's device, dtype and order of elements."""
        dtype = param.dtype
        if self.first is None and param.is_leaf:
            dtype = torch.promote_types(dtype, param.grad_dtype or tensor.dtype)
        if type(tensor) is not Tensor or type(param) not in PLAIN_TYPES or tensor.is_sparse or param.is_sparse:
            return tensor.to(param.device, dtype, copy=True)
        return torch.empty_like(param, dtype=dtype).copy_(tensor)


@dataclass(frozen=True)
class Scalar:
    """One number for the parameter, such as a step count. It is on the CPU unless a GPU has to read it."""

    first: float = 0.0

    def start(self, param: Tensor, grad: Tensor | None, group: Mapping[str, Any]) -> Tensor:
        is_wide = torch.get_default_dtype() is torch.float64 and not group.get("fused")
        dtype = torch.float64 if is_wide else torch.float32
        return torch.scalar_tensor(self.first, dtype=dtype, device=self._device(param, group))

    def fault(self, tensor: Tensor, param: Tensor) -> str | None:
        if tensor.numel() != 1 or tensor.is_complex() or tensor.layout is not torch.strided:
            return f"must be one real number, but is {tensor.dtype} of shape {tuple(tensor.shape)}"
        return None

    def adopt(self, tensor: Tensor, param: Tensor, group: Mapping[str, Any]) -> Tensor:
        dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
        return tensor.to(tensor.device if tensor.is_meta else self._device(param, group), dtype, copy=True)

    @staticmethod
    def _device(param: Tensor, group: Mapping[str, Any]) -> torch.device:
        return param.device if stays_on_device(param, group) else torch.device("cpu")


Slot = PerElement | Scalar
