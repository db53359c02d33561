"""The kinds of state that a rule may declare. Each knows how to start, check and adopt its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import as_real
from fusestep._native import PLAIN_TYPES, Number
from fusestep._runtime.options import FINITE, stays_on_device


@dataclass(frozen=True)
class PerElement:
    """A tensor like the parameter.

    It starts at `first`: a number, or the name of a hyperparameter. With None, the rule sees None on a
    parameter's first step and supplies the value itself, from the gradient: so it is as wide and as sparse as that.
    """

    first: float | str | None = 0.0

    def dtype_for(self, param: Tensor, grad_dtype: torch.dtype | None) -> torch.dtype:
        return torch.promote_types(param.dtype, grad_dtype) if self.first is None and grad_dtype else param.dtype

    def start(self, param: Tensor, grad: Tensor | None, group: Mapping[str, Any]) -> Tensor:
        dtype = self.dtype_for(param, None if grad is None else grad.dtype)
        if self.first is None and grad is not None and grad.is_sparse:
            return torch.zeros_like(grad, dtype=dtype)
        state = torch.zeros_like(param, dtype=dtype)
        first = _first_value(self.first, group)
        if isinstance(first, Tensor) or first:
            as_real(state).fill_(first)
        return state

    def fault(self, tensor: Tensor, param: Tensor, role: str = "the parameter") -> str | None:
        if tensor.shape != param.shape:
            return f"has shape {tuple(tensor.shape)}, but {role} has {tuple(param.shape)}"
        if tensor.is_complex() != param.is_complex():
            return f"is {tensor.dtype}, but {role} is {param.dtype}"
        return None

    def adopt(self, tensor: Tensor, param: Tensor, group: Mapping[str, Any]) -> Tensor:
        """A copy of a loaded tensor, with the parameter's device, dtype and order of elements."""
        dtype = self.dtype_for(param, (param.grad_dtype or tensor.dtype) if param.is_leaf else None)
        if type(tensor) is not Tensor or type(param) not in PLAIN_TYPES or tensor.is_sparse or param.is_sparse:
            return tensor.to(param.device, dtype, copy=True)
        return torch.empty_like(param, dtype=dtype).copy_(tensor)


@dataclass(frozen=True)
class Scalar:
    """One number for the parameter, such as a step count. It is on the CPU unless a GPU has to read it.

    `first` is as for `PerElement`.
    """

    first: float | str | None = 0.0

    def start(self, param: Tensor, grad: Tensor | None, group: Mapping[str, Any]) -> Tensor:
        is_wide = torch.get_default_dtype() is torch.float64 and not group.get("fused")
        dtype = torch.float64 if is_wide else torch.float32
        return torch.empty((), dtype=dtype, device=self._device(param, group)).fill_(_first_value(self.first, group))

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


def _first_value(first: float | str | None, group: Mapping[str, Any]) -> Number:
    if not isinstance(first, str):
        return first or 0.0
    value = FINITE.read(first, group.get(first), group)
    return value.reshape(()) if isinstance(value, Tensor) else value
