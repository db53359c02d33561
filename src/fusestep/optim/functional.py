"""One step on lists of tensors, with the arguments of PyTorch's `torch.optim.sgd.sgd` and its like.

`has_sparse_grad` and `has_complex` are accepted and ignored: both are found for each tensor. With `grad_scale`,
gradients are divided by it and left so. If `found_inf` is not zero, nothing changes.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad as pytorch_adagrad
from torch.optim.adam import adam as pytorch_adam
from torch.optim.adamw import adamw as pytorch_adamw
from torch.optim.sgd import sgd as pytorch_sgd

from fusestep._compiler.frontend.rule import Rule
from fusestep._runtime.options import read_options
from fusestep._runtime.planning import plan_lists, settings_of
from fusestep._runtime.state.store import States
from fusestep._runtime.step import step
from fusestep._torch_internals.modes import uncompiled
from fusestep.optim._adagrad import Adagrad
from fusestep.optim._adam import Adam
from fusestep.optim._sgd import SGD

__all__ = ["adagrad", "adam", "adamw", "sgd"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Arguments = dict[str, Any]

if not TYPE_CHECKING and hasattr(torch.optim, "functional"):  # newer versions have it, with more optimizers
    _others = [name for name in torch.optim.functional.__all__ if name not in __all__]
    globals().update({name: getattr(torch.optim.functional, name) for name in _others})
    __all__ += _others


def _with_signature_of(theirs: _Function) -> Callable[[Callable[[_Arguments], None]], _Function]:
    """Returns a decorator for a function that takes all arguments of PyTorch's function as one dict."""
    signature = inspect.signature(theirs)
    parameters = signature.parameters
    positional = [name for name, parameter in parameters.items() if parameter.kind is not parameter.KEYWORD_ONLY]
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    def decorate(function: Callable[[_Arguments], None]) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> None:
            given = dict(zip(positional, args, strict=False), **kwargs)
            if len(given) != len(args) + len(kwargs) or (arguments := defaults | given).keys() != parameters.keys():
                signature.bind(*args, **kwargs)  # for its error; it is too slow for every step
            function(arguments)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return cast(_Function, call)

    return decorate


@_with_signature_of(pytorch_sgd)
def sgd(arguments: _Arguments) -> None:
    """A step of `SGD`. A None in `momentum_buffer_list` is replaced by that parameter's new buffer."""
    # There is no flag for it here: PyTorch's form is differentiable wherever autograd would record it.
    numbers = [arguments[name] for name in ("lr", "weight_decay", "momentum", "dampening")]
    inputs = [*arguments["d_p_list"], *arguments["momentum_buffer_list"], *numbers]
    arguments["differentiable"] = not arguments["fused"] and _is_recorded(arguments["params"], inputs)
    _step(SGD._rule, arguments, "d_p_list", momentum_buffer="momentum_buffer_list")


@_with_signature_of(pytorch_adagrad)
def adagrad(arguments: _Arguments) -> None:
    """A step of `Adagrad`."""
    _step(Adagrad._rule, arguments, "grads", sum="state_sums", step="state_steps")


@_with_signature_of(pytorch_adam)
def adam(arguments: _Arguments) -> None:
    """A step of `Adam`. `max_exp_avg_sqs` is read only with `amsgrad`."""
    lists = {key: f"{key}s" for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")}
    arguments["betas"] = arguments["beta1"], arguments["beta2"]
    _step(Adam._rule, arguments, "grads", **lists, step="state_steps")


@_with_signature_of(pytorch_adamw)
def adamw(arguments: _Arguments) -> None:
    """A step of `AdamW`."""
    adam(**arguments, decoupled_weight_decay=True)


@uncompiled
def _step(rule: Rule, group: _Arguments, grads: str, **state: str) -> None:
    """Takes a step, with the caller's arguments as the group. `grads` and `state` name the lists."""
    scalars, path, signature_for = settings_of(rule, group)
    options = read_options(grad_scale=group["grad_scale"], found_inf=group["found_inf"])
    signature = signature_for(None)  # without a precision, it is the same for all parameters
    keys = list(signature.specialization.slots)
    names = ["params", grads, *(state[key] for key in keys)]
    lists = [list(group[name]) for name in names]
    group["params"] = lists[0]
    for name, tensors in zip(names, lists, strict=True):
        if len(tensors) != len(lists[0]):
            raise ValueError(f"{name} has {len(tensors)} entries, but params has {len(lists[0])}")
        if not isinstance(group[name], list) and any(tensor is None for tensor in tensors):
            raise TypeError(f"{name} holds None, so it must be a list: a new tensor will be put there")
    made: States = {}
    step(plan_lists(signature, lists, scalars, path, options.passes), options, [group], made, {})
    for key, tensors in zip(keys, lists[2:], strict=True) if made else ():
        for position, tensor in enumerate(tensors):
            if tensor is None:
                group[state[key]][position] = made[lists[0][position]][key]


def _is_recorded(params: Sequence[Any], others: Sequence[Any]) -> bool:
    if not torch.is_grad_enabled() or any(_requires_grad(param) and param.is_leaf for param in params):
        return False
    return any(map(_requires_grad, [*params, *others]))


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
