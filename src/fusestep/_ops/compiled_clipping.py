"""The clipping functions in PyTorch's operations, for `torch.compile` to trace and fuse with the rest of its graph.

Each takes the usual function first. It calls that, which breaks the graph, for what it cannot trace and for bad input.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.dtypes import working_dtype
from fusestep._compiler.passes.scaling import clip_factor
from fusestep._ops.gradients import Parameters, Tensors, as_list, as_parameters
from fusestep._runtime.distributed.shards import have_one_mesh_and_no_sums
from fusestep._runtime.early import has_unconfirmed_steps
from fusestep._torch_internals.tensors import assert_on_device, foreach_operation

Usual = Callable[..., Any]
_norms, _mul_, _clamp_min_, _clamp_max_ = map(foreach_operation, ("norm", "mul_", "clamp_min_", "clamp_max_"))


def clip_grad_norm_(
    usual: Usual,
    parameters: Parameters,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    params = as_parameters(parameters)
    grads = _gradients(params, max_norm)
    if grads is None or error_if_nonfinite:
        return usual(params, max_norm, norm_type, error_if_nonfinite, foreach)
    norm = _total_norm(grads, float(norm_type))
    _scale(grads, max_norm, norm)
    return norm.to(working_dtype([grad.dtype for grad in grads]))


def get_total_norm(
    usual: Usual,
    tensors: Tensors,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    tensors = as_list(tensors)
    if not _can_trace(tensors) or error_if_nonfinite or not (dtype is None or dtype.is_floating_point):
        return usual(tensors, norm_type, error_if_nonfinite, foreach, dtype)
    return _total_norm(tensors, float(norm_type)).to(dtype or working_dtype([tensor.dtype for tensor in tensors]))


def clip_grads_with_norm_(
    usual: Usual, parameters: Parameters, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    params = as_parameters(parameters)
    grads = _gradients(params, max_norm)
    if grads is None or not isinstance(total_norm, Tensor):
        usual(params, max_norm, total_norm, foreach)
    else:
        _scale(grads, max_norm, total_norm)


def clip_grad_value_(usual: Usual, parameters: Parameters, clip_value: Any, foreach: bool | None = None) -> None:
    params = as_parameters(parameters)
    grads = _gradients(params, clip_value)
    if grads is None or any(grad.is_complex() for grad in grads):
        usual(params, clip_value, foreach)
        return
    with torch.no_grad():
        for alike in _by_device_and_dtype(grads):
            if isinstance(clip_value, Tensor):  # which a foreach operation would have to read
                for grad in alike:
                    grad.clamp_(-clip_value, clip_value)
            else:
                _clamp_min_(alike, -clip_value)
                _clamp_max_(alike, clip_value)


def _gradients(params: list[Tensor], limit: Any) -> list[Tensor] | None:
    """Returns the gradients, each once, or None if the usual function must take this call."""
    if isinstance(limit, Tensor):
        assert_on_device(limit >= 0, "the limit to clip to must not be negative or NaN")
    elif not (isinstance(limit, int | float) and limit >= 0):
        return None
    if not all(isinstance(param, Tensor) for param in params):
        return None
    grads = [param.grad for param in dict.fromkeys(params) if param.grad is not None]
    if len(grads) < len(params) and has_unconfirmed_steps():
        return None
    return grads if _can_trace(grads) and not any(map(_is_expanded, grads)) else None


def _is_expanded(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor:  # Dynamo fails on the strides of some subclasses
        return False
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _can_trace(tensors: list[Tensor]) -> bool:
    """Returns whether all are dense, and need no summing over ranks."""
    are_dense = all(isinstance(tensor, Tensor) and tensor.layout is torch.strided for tensor in tensors)
    return are_dense and have_one_mesh_and_no_sums(tensors)


def _by_device_and_dtype(tensors: list[Tensor]) -> list[list[Tensor]]:
    groups: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return list(groups.values())


@torch.no_grad()
def _total_norm(tensors: list[Tensor], order: float) -> Tensor:
    """On a CPU the sum is in float64, which other devices are slow at or lack."""
    norms: list[Tensor] = []
    for alike in _by_device_and_dtype(tensors):
        dtype = torch.promote_types(alike[0].dtype, torch.float64 if alike[0].is_cpu else torch.float32)
        if type(alike[0]) is Tensor:
            norms += _norms(alike, order, dtype=dtype)
        else:  # in torch 2.14, a sharded tensor's foreach norm takes `dtype` for a dimension
            norms += [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in alike]
    if not norms:
        return torch.zeros(())
    total: Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), order)
    return total


@torch.no_grad()
def _scale(grads: list[Tensor], max_norm: float | Tensor, norm: Tensor) -> None:
    factor = clip_factor(max_norm, norm).reshape(())
    for alike in _by_device_and_dtype(grads):
        _mul_(alike, factor.to(alike[0].device, working_dtype([alike[0].dtype])))
