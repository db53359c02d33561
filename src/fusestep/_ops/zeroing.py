"""Freeing or zeroing gradients."""

from collections.abc import Callable
from operator import attrgetter

from torch import Tensor
from torch.nn import Module

from fusestep._native import Path, free_gradients
from fusestep._ops.gradients import Parameters, Tensors, as_list, gradients_of, require_tensors
from fusestep._ops.modules import parameters_of
from fusestep._runtime.tensor_list import ZERO
from fusestep._torch_internals.modes import compiled_as
from fusestep._torch_internals.tensors import base_of

_requires_grad = attrgetter("requires_grad")


def _traced_zero_grad(usual: Callable[..., None], module_or_params: Parameters, set_to_none: bool = True) -> None:
    params = parameters_of(module_or_params) if isinstance(module_or_params, Module) else as_list(module_or_params)
    if not (set_to_none and all(isinstance(param, Tensor) for param in params)):
        usual(params, set_to_none)
        return
    for param in params:
        param.grad = None


@compiled_as(_traced_zero_grad)
def zero_grad(module_or_params: Module | Tensors, set_to_none: bool = True) -> None:
    """Resets the gradients of a module, a tensor or an iterable of tensors.

    Args:
        module_or_params: whose gradients to reset.
        set_to_none: True frees them at once. False keeps their memory, cuts them from any graph and fills
            them with zeros, in one threaded call.
    """
    if isinstance(module_or_params, Module):
        params = parameters_of(module_or_params)
    else:
        require_tensors(params := as_list(module_or_params))
    reset(params, set_to_none)


def reset(params: list[Tensor], set_to_none: bool) -> None:
    """Frees the gradients of a list of tensors, or zeroes them in place."""
    if set_to_none:
        free_gradients(params)
        return
    grads = gradients_of(params, ZERO, Path.KERNEL)
    if grads.ranks or any(map(_requires_grad, grads.tensors)):
        for param in params:
            if (grad := param.grad) is not None and grad.requires_grad:
                param.grad = grad.detach_() if base_of(grad) is grad and type(grad) is Tensor else grad.detach()
        grads = gradients_of(params, ZERO, Path.KERNEL)
    grads.zero()
