"""Gradient clipping, with the signatures of `torch.nn.utils`."""

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module

from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import Graph
from fusestep._compiler.passes.scaling import TINY, clip_factor, multiply_in_two_parts
from fusestep._native import Number, Path
from fusestep._ops import compiled_clipping
from fusestep._ops.gradients import Parameters, Tensors, as_list, as_parameters, gradients_of, readable
from fusestep._runtime import records
from fusestep._runtime.arguments import read_norm, read_number, read_order, read_scalar
from fusestep._runtime.device_support import has_gpu_kernels, is_on_host
from fusestep._runtime.early import require_not_freed
from fusestep._runtime.norms import Norm, gradient_norm
from fusestep._runtime.tensor_list import CLAMP, SCALE, TensorList, trace_rewrite
from fusestep._torch_internals.modes import compiled_as


@compiled_as(compiled_clipping.clip_grad_norm_)
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients in place so that their total norm is at most `max_norm`.

    Args:
        parameters: a module, or the tensors whose `.grad` is clipped. One that is listed twice counts once.
        max_norm: the largest norm to allow.
        norm_type: the order of the norm; `inf` takes the largest magnitude.
        error_if_nonfinite: raise, and write nothing, if the norm that would be returned is NaN or infinite.
        foreach: False runs PyTorch operations on one tensor at a time, in place of kernels.

    Returns:
        The norm before clipping: float32, or float64 if a gradient is.
    """
    limit = _max_norm(max_norm)
    grads = _gradients(parameters, SCALE, foreach)
    norm = _measure(grads, norm_type, error_if_nonfinite)
    _scale(grads, limit, norm)
    return grads.presented(norm.as_tensor())


@compiled_as(compiled_clipping.get_total_norm)
def get_total_norm(
    tensors: Tensors,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The norm of all the tensors' elements together, in `dtype` if given. See `clip_grad_norm_` for the rest."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point dtype, but is {dtype!r}")
    if isinstance(tensors, Module) and not hasattr(tensors, "__iter__"):
        raise TypeError("tensors is a module, which could stand for its weights or its gradients: pass one of those")
    found = readable(as_list(tensors), _path(foreach))
    return found.presented(_measure(found, norm_type, error_if_nonfinite, dtype).as_tensor())


@compiled_as(compiled_clipping.clip_grads_with_norm_)
def clip_grads_with_norm_(
    parameters: Parameters, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scales the gradients as `clip_grad_norm_` would if their norm were `total_norm`."""
    limit = _max_norm(max_norm)
    norm = read_norm("total_norm", total_norm)
    _scale(_gradients(parameters, SCALE, foreach), limit, norm)


@compiled_as(compiled_clipping.clip_grad_value_)
def clip_grad_value_(parameters: Parameters, clip_value: float, foreach: bool | None = None) -> None:
    """Clamps every element of the gradients to `[-clip_value, clip_value]`, in place. NaN stays NaN."""
    clip_value = _limit("clip_value", clip_value)
    grads = _gradients(parameters, CLAMP, foreach)
    if grads.has_complex:
        raise RuntimeError("complex gradients have no order, so they cannot be clamped: use clip_grad_norm_")
    largest = gradient_norm(grads.plan, math.inf).value if grads.is_on_host else math.inf
    if not largest <= clip_value:
        grads.rewrite(clip_value)


def _gradients(parameters: Parameters, graph: Graph, foreach: bool | None) -> TensorList:
    params = as_parameters(parameters)
    if not params and isinstance(parameters, Iterator):
        # PyTorch's words, which users' filters match.
        warnings.warn("`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=4)
    path, first = _path(foreach), params[0] if params else None
    if graph is SCALE and path is Path.KERNEL and isinstance(first, Tensor) and has_gpu_kernels(first):
        graph = _CLIP
    grads = gradients_of(params, graph, path)
    if grads.plan.size < len(params):
        require_not_freed(params)
    if records.listeners:
        records.report(grads.plan)
    return grads


def _clipped(element: Value, max_norm: Value, norm: Value) -> Value:
    factor = clip_factor(max_norm, norm)
    return element.where(factor == 1, multiply_in_two_parts(element, factor))


# On a GPU the kernel itself works out the factor, and leaves at once if it is 1.
_CLIP = trace_rewrite(_clipped, "max_norm", "norm")


def _path(foreach: bool | None) -> Path:
    return Path.KERNEL if foreach or foreach is None else Path.LOOP


def _max_norm(value: float) -> Number:
    """Returns the limit as a checked float, or as a tensor on a device, which is left there unchecked."""
    if isinstance(value, Tensor) and not is_on_host(value):
        return read_scalar("max_norm", value)
    return _limit("max_norm", value)


def _limit(name: str, value: float) -> float:
    limit = read_number(name, value)
    if not limit >= 0:
        raise ValueError(f"{name} must not be negative or NaN, but is {value!r}")
    return limit


def _measure(
    tensors: TensorList, norm_type: float | str, error_if_nonfinite: bool, dtype: torch.dtype | None = None
) -> Norm:
    order = read_order(norm_type)
    norm = tensors.total_norm(order)
    if dtype is not None:
        norm = norm._replace(dtype=dtype)
    if error_if_nonfinite and not norm.as_tensor().isfinite():
        raise RuntimeError(
            f"The total norm of order {order} for gradients from `parameters` is non-finite, so it cannot be "
            "clipped. Nothing was changed; with `error_if_nonfinite=False` they are scaled all the same."
        )
    return norm


def _scale(grads: TensorList, max_norm: Number, norm: Norm) -> None:
    if grads.graph is _CLIP:
        grads.rewrite(max_norm, norm.value)
        return
    factor = clip_factor(max_norm, norm.value)
    if isinstance(factor, float) and 0 < factor < TINY:
        grads.rewrite(TINY)
        factor /= TINY
    if isinstance(factor, Tensor) or factor != 1:
        grads.rewrite(factor)
