"""Tracers, compilers and transforms that may be following along."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

import torch
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_P = ParamSpec("_P")
_R = TypeVar("_R")
_dispatch_mode, _PROXY = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.PROXY
_are_transforms_active = torch._C._are_functorch_transforms_active
_mode_count = torch._C._len_torch_dispatch_stack  # which is much cheaper to ask
frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
without_subclass_handlers: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
_pytree = import_module("torch.utils._pytree")
flattened: Callable[[Any], list[Any]] = _pytree.tree_leaves
mapped_over_tensors: Callable[..., Any] = functools.partial(_pytree.tree_map_only, torch.Tensor)


def is_recording() -> bool:
    """Whether a tracer or forward-mode autograd is following operations. A kernel would go unseen."""
    return forward_ad._current_level >= 0 or (_mode_count() > 0 and _dispatch_mode(_PROXY) is not None)


def remove_function_mode(mode: object) -> None:
    """Takes a mode off this thread's stack, wherever it is, if it is there at all."""
    stack = [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]
    if mode in stack:
        for _ in stack[stack.index(mode) :]:
            torch._C._pop_torch_function_stack()
        for other in stack[stack.index(mode) + 1 :]:
            torch._C._push_on_torch_function_stack(other)


def uncompiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keeps `torch.compile` out of a function. Outside compiled code, Dynamo is neither entered nor imported."""
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_dynamo_compiling() or frame_callback():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def compiled_as(traced: Callable[..., Any]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Like `uncompiled`, but `torch.compile` traces `traced(uncompiled_function, *args, **kwargs)` in its place."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        disabled = _disable_dynamo(function)

        @functools.wraps(function)
        def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            if is_dynamo_compiling():
                return traced(disabled, *args, **kwargs)
            return (disabled if frame_callback() else function)(*args, **kwargs)

        return wrapper

    return decorate


def untransformed(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Hides a function from `torch.func`'s transforms, inside which a new tensor would be a wrapper with no memory."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not _are_transforms_active():
            return function(*args, **kwargs)
        with torch._C._DisableFuncTorch():
            return function(*args, **kwargs)

    return wrapper


@contextmanager
def in_default_modes(device: torch.device) -> Iterator[None]:
    """Hides a block from the user's modes, transforms and default device, and lets it wait for `device`."""
    waiting = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    with (
        torch._C._DisableFuncTorch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        try:
            if waiting:
                torch.cuda.set_sync_debug_mode(0)
            yield
        finally:
            if waiting:
                torch.cuda.set_sync_debug_mode(waiting)


def current_stream(device: torch.device) -> int:
    """Returns the handle of a GPU's current stream, or 0 for the CPU. `torch.cuda.current_stream` is far slower."""
    return 0 if (index := device.index) is None else torch._C._cuda_getCurrentRawStream(index)
