"""Gradient clipping, with the signatures of `torch.nn.utils`."""

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from fusestep._expressions import Graph
from fusestep._host import Number, Path
from fusestep._routing import TensorList
from fusestep._routing.route import is_on_host
from fusestep._step.gradients import Tensors, as_list, gradients_of, readable
from fusestep._torch_internals import uncompiled

_NORM_EPSILON = 1e-6  # PyTorch's, so that both clip alike


@uncompiled
def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients in place so that their total norm is at most `max_norm`.

    Args:
        parameters: tensors whose `.grad` is clipped. One that is listed twice counts once.
        max_norm: the largest norm to allow.
        norm_type: the order of the norm; `inf` takes the largest magnitude.
        error_if_nonfinite: raise, and write nothing, if the norm is NaN or infinite.
        foreach: False runs PyTorch operations on one tensor at a time, in place of kernels.

    Returns:
        The norm before clipping: float32, or float64 if a gradient is.
    """
    max_norm = _limit("max_norm", max_norm)
    grads = _gradients(parameters, TensorList.SCALE, foreach)
    norm = _measure(grads, norm_type, error_if_nonfinite)
    _scale(grads, max_norm, norm)
    return grads.norm_as_tensor(norm)


@uncompiled
def get_total_norm(
    tensors: Tensors,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the tensors' elements together. The other arguments are those of `clip_grad_norm_`."""
    found = readable(as_list(tensors), _path(foreach))
    return found.norm_as_tensor(_measure(found, norm_type, error_if_nonfinite))


@uncompiled
def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scales the gradients as `clip_grad_norm_` would if their norm were `total_norm`."""
    max_norm = _limit("max_norm", max_norm)
    norm: Number = total_norm
    if isinstance(norm, Tensor):
        if norm.numel() != 1:
            raise ValueError(f"total_norm must have one element, but has shape {tuple(norm.shape)}")
        norm = norm.item() if is_on_host(norm) else norm.detach().reshape(())
    if not isinstance(norm, Tensor) and _number("total_norm", norm) < 0:
        raise ValueError(f"total_norm must not be negative, but is {norm}")
    _scale(_gradients(parameters, TensorList.SCALE, foreach), max_norm, norm)


@uncompiled
def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamps every element of the gradients to `[-clip_value, clip_value]`, in place. NaN stays NaN."""
    clip_value = _limit("clip_value", clip_value)
    grads = _gradients(parameters, TensorList.CLAMP, foreach)
    if grads.has_complex:
        raise RuntimeError("complex gradients have no order, so they cannot be clamped: use clip_grad_norm_")
    largest = grads.norm(math.inf) if grads.is_on_host else math.inf
    if not largest <= clip_value:
        grads.rewrite(clip_value)


def _gradients(parameters: Tensors, graph: Graph, foreach: bool | None) -> TensorList:
    params = as_list(parameters)
    if not params and isinstance(parameters, Iterator):
        message = "`parameters` is an empty generator, no gradient clipping will occur: was it already used up?"
        warnings.warn(message, stacklevel=4)
    return gradients_of(params, graph, _path(foreach))


def _path(foreach: bool | None) -> Path:
    return Path.KERNEL if foreach or foreach is None else Path.LOOP


def _number(name: str, value: float | str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, but is {value!r}") from None


def _limit(name: str, value: float) -> float:
    limit = _number(name, value)
    if not limit >= 0:
        raise ValueError(f"{name} must not be negative or NaN, but is {value!r}")
    return limit


def _measure(tensors: TensorList, norm_type: float | str, error_if_nonfinite: bool) -> Number:
    order = _number("norm_type", norm_type)
    if math.isnan(order):
        raise ValueError("norm_type must not be NaN")
    norm = tensors.norm(order)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(
            f"The total norm of order {order} for gradients from `parameters` is non-finite, so it cannot be "
            "clipped. Nothing was changed; with `error_if_nonfinite=False` they are scaled all the same."
        )
    return norm


def _scale(grads: TensorList, max_norm: float, norm: Number) -> None:
    factor = max_norm / (norm + _NORM_EPSILON)
    if isinstance(factor, Tensor):
        grads.rewrite(torch.clamp(factor, max=1.0))
    elif not factor >= 1:
        grads.rewrite(factor)
