"""Optimizers' hooks, schedulers' wrappers and scalers' records."""

import functools
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from inspect import getattr_static
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from fusestep._torch_internals.modes import frame_callback, uncompiled

_Step = TypeVar("_Step", bound=Callable[..., Any])
_optimizer_module = import_module("torch.optim.optimizer")
_global_pre_hooks = _optimizer_module._global_optimizer_pre_hooks
_global_post_hooks = _optimizer_module._global_optimizer_post_hooks
is_profiling: Callable[[], bool] = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
# `clip_grad_norm_` ends in the first.
_CLIPPING_FUNCTIONS = torch.nn.utils.clip_grad._clip_grads_with_norm_, torch.nn.utils.clip_grad.clip_grad_value_
_HOOKS_CODE = Optimizer.profile_hook_step(lambda: None).__code__
_ON_DEMAND = "on demand"
_SCALAR_NODES = ("Mul", "Div", "Add", "Sub", "Neg", "Sum", "Mean", "ToCopy")


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook runs before or after this optimizer's step."""
    return bool(has_instance_hooks(optimizer) or _global_pre_hooks or _global_post_hooks)


def has_instance_hooks(optimizer: Optimizer) -> bool:
    """Whether such a hook was registered on this optimizer itself."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_checkpoint_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook runs before or after this optimizer's `state_dict` or `load_state_dict`."""
    saving = optimizer._optimizer_state_dict_pre_hooks or optimizer._optimizer_state_dict_post_hooks
    loading = optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks
    return bool(saving or loading)


def has_hook_tables(optimizer: Optimizer) -> bool:
    """Whether `Optimizer`'s constructor has run on it, which some subclasses leave out."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook runs before it."""
    return bool(optimizer._optimizer_step_pre_hooks or _global_pre_hooks)


def note_step_for_schedulers(optimizer: Optimizer) -> None:
    """Marks the optimizer as stepped, or its schedulers would warn that they were stepped first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def hooked_on_demand(step: _Step) -> _Step:
    """Enters PyTorch's wrapper for hooks and profiling only when needed: it costs as much as a small step.

    The result is `uncompiled` too.
    """
    hooked = Optimizer.profile_hook_step(step)

    @uncompiled
    def watched(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # PyTorch wraps a subclass's own `step` and marks it True. The hooks have then run already.
        if (has_step_hooks(self) or is_profiling()) and getattr(type(self).step, "hooked", None) is not True:
            return hooked(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    @functools.wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks  # a call costs a microsecond
        has_hooks = has_hooks or _global_pre_hooks or _global_post_hooks
        if args or kwargs or is_dynamo_compiling() or frame_callback() or has_hooks or is_profiling():
            return watched(self, *args, **kwargs)
        return step(self)

    wrapper.hooked = _ON_DEMAND  # type: ignore[attr-defined]
    return cast(_Step, wrapper)


AFTER_STEP = "_optimizer_step_code"
"""An empty method of `Optimizer` that PyTorch calls after each step. A global hook would slow fusestep's own steps."""


def calling_after_step(function: Callable[[Optimizer], None]) -> Callable[[Optimizer], None]:
    """Returns a replacement for that method which also calls `function`, except in a compiled graph."""
    original = getattr(Optimizer, AFTER_STEP)

    def after_step(self: Optimizer) -> None:
        original(self)
        if not is_dynamo_compiling():
            function(self)

    return after_step


def unwrapped_step(optimizer: Optimizer) -> Any:
    """The function that `optimizer.step` calls, seen through a scheduler's wrapper, which only notes the call."""
    step = vars(optimizer).get("step", type(optimizer).step)
    if getattr(step, "__self__", None) is optimizer:  # put back by code that had replaced it for a while
        return step.__func__
    # `functools.wraps` copies the mark to a wrapper around that one, so look exactly one level down.
    return step.__wrapped__ if hasattr(step, "_wrapped_by_lr_sched") and hasattr(step, "__wrapped__") else step


def renew_step_wrapper(optimizer: Optimizer) -> None:
    """Makes a scheduler's wrapper call the step of the optimizer's new class. It had kept the old one's."""
    old, reference = vars(optimizer).pop("step", None), weakref.ref(optimizer)
    if hasattr(old, "_wrapped_by_lr_sched"):
        function = type(optimizer).step

        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            owner = cast(Optimizer, reference())
            note_step_for_schedulers(owner)
            return function(owner, *args, **kwargs)

        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        vars(optimizer)["step"] = step


def step_without_hooks(kind: type[Optimizer]) -> Any:
    """Returns a class's `step`, less the wrapper for hooks that PyTorch gives it."""
    step: Any = kind.step
    return step.__wrapped__ if getattr(step, "__code__", None) is _HOOKS_CODE else step


def redirect_kept_steps(original: type[Optimizer]) -> None:
    """Makes a `step` that was bound before an optimizer of this class was adopted lead to its new one.

    Such a method holds PyTorch's wrapper for hooks, so what that calls is replaced. Other instances step as before.
    """
    wrapper, bare = original.step, step_without_hooks(original)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        kind = type(self)
        is_adopted = getattr(kind.step, "hooked", None) == _ON_DEMAND and hasattr(kind, "original")
        if is_adopted and kind.original.step is wrapper:
            return uncompiled(kind.step.__wrapped__)(self, *args, **kwargs)
        return bare(self, *args, **kwargs)

    for cell in _cells_of_wrapped(wrapper) if bare is not wrapper else ():
        cell.cell_contents = step


def _cells_of_wrapped(wrapper: Any) -> list[Any]:
    """Returns the cells in which a decorator's wrapper holds its function, unless that has been replaced."""
    cells = getattr(wrapper, "__closure__", None) or ()
    return [cell for cell in cells if cell.cell_contents is getattr(wrapper, "__wrapped__", cell)]


def has_own_step(kind: type[Optimizer], base: type[Optimizer]) -> bool:
    """Whether a subclass overrides its base's `step`, or one of the private methods that do that step's work."""
    helpers = [name for name in set(dir(base)) - set(dir(Optimizer)) if name[0] == "_" and name[1] != "_"]
    has_own_helper = any(getattr_static(kind, name) is not getattr_static(base, name) for name in helpers)
    return has_own_helper or step_without_hooks(kind) is not step_without_hooks(base)


def loss_scale(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """Returns the scaler's tensor, or None until it has scaled a loss."""
    return scaler._scale


def scalar_factors(loss: torch.Tensor, depth: int = 6) -> list[torch.Tensor]:
    """The 0-dim tensors by which a loss was multiplied in its last few operations."""
    factors = []
    nodes: list[Any] = [loss.grad_fn]
    for _ in range(depth):
        nodes = [node for node in nodes if node is not None and node.name().startswith(_SCALAR_NODES)]
        for node in nodes:
            saved = getattr(node, "_raw_saved_other", None) if node.name() == "MulBackward0" else None
            # A hook would unpack a copy, or start a recomputation.
            factor = node._saved_other if saved is not None and saved.unpack_hook is None else None
            if factor is not None and factor.dim() == 0 and factor.dtype is torch.float32 and not factor.requires_grad:
                factors.append(factor)
        nodes = [following for node in nodes for following, _ in node.next_functions]
    return factors


def scaler_record(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> dict[str, Any]:
    """This iteration's `stage` and `found_inf_per_device`, which `scaler.update()` reads."""
    return scaler._per_optimizer_states[id(optimizer)]


def is_called_on_overflow(optimizer: Optimizer) -> bool:
    """Whether PyTorch's scaler leaves skipping to the optimizer, as it does for `fused=True`."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def leave_overflows_to(optimizer: Optimizer) -> None:
    """Makes PyTorch's scaler leave unscaling and skipping to the optimizer."""
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]


class ScalerStepListener:
    """Lets a class of optimizers hear of `torch.amp.GradScaler.step`, which does not call them on an overflow.

    It stands in for the flag that `is_called_on_overflow` reads, as the scaler does just before it decides. The flag
    still seems to be missing, unless it is set on the object. `listen` gets the optimizer and its `scaler_record`.
    """

    def __init__(self, listen: Callable[[Any, dict[str, Any]], None]) -> None:
        self.listen = listen

    @uncompiled
    def __get__(self, optimizer: Any, owner: type) -> NoReturn:
        frame: Any = sys._getframe(1)
        while frame.f_back and _passes_on(frame):
            frame = frame.f_back
        if frame.f_globals.get("__name__") == torch.amp.GradScaler.__module__ and "optimizer_state" in frame.f_locals:
            self.listen(optimizer, frame.f_locals["optimizer_state"])
        raise AttributeError("_step_supports_amp_scaling")


def _passes_on(frame: Any) -> bool:
    """Whether a frame is a wrapper's `__getattr__`, or one of those that `uncompiled` adds."""
    return frame.f_code.co_name == "__getattr__" or frame.f_globals.get("__name__") in _UNCOMPILING_MODULES


_UNCOMPILING_MODULES = uncompiled.__module__, "torch._compile", "torch._dynamo.eval_frame"


def check_before_clipping(check: Callable[[list[torch.Tensor]], None]) -> Callable[[], None]:
    """Makes PyTorch's functions that clip call `check` with their parameters first. Returns what undoes that.

    Each is a wrapper that turns autograd off. What it wraps is replaced, so earlier imports get the check too.
    """
    wrapped = [(cell, cell.cell_contents) for function in _CLIPPING_FUNCTIONS for cell in _cells_of_wrapped(function)]
    for cell, clip in wrapped:
        cell.cell_contents = _checking_first(check, clip)

    def undo() -> None:
        for cell, clip in wrapped:
            cell.cell_contents = clip

    return undo


def _checking_first(check: Callable[[list[torch.Tensor]], None], clip: Callable[..., None]) -> Callable[..., None]:
    def checked(parameters: Any, *args: Any, **kwargs: Any) -> None:
        if not is_dynamo_compiling():
            check(parameters := [parameters] if isinstance(parameters, torch.Tensor) else list(parameters))
        clip(parameters, *args, **kwargs)

    return checked
