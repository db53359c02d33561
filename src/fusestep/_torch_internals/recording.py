"""What it takes to run another package's `step` on tensors without memory, and to name the calls that it makes."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from types import MethodWrapperType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_Placeholder = TypeVar("_Placeholder", bound="Placeholder")
_optimizer_module = import_module("torch.optim.optimizer")
_IN_PLACE_OPERATORS = frozenset({"iadd", "isub", "imul", "idiv", "itruediv", "ipow", "iand", "ior", "ixor"})
_OTHER_NAMES = {"rtruediv": "rdiv", "idiv": "div", "bool": "bool()", "float": "float()", "int": "int()"}
_MODULES = "torch", "torch._tensor", "torch.functional", "torch.nn.functional"

WITHOUT_HOOKS: dict[str, Any] = {
    "_optimizer_step_pre_hooks": {},
    "_optimizer_step_post_hooks": {},
    "_optimizer_step_code": tuple,
}
"""The attributes that keep an optimizer's own hooks from running, should its step call a base class's."""


class Placeholder(Tensor):
    """A tensor with a shape, a dtype and a device, but no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init_subclass__(cls) -> None:
        """Optimizers choose their foreach path for these as they do for plain tensors."""
        for module in (_optimizer_module, import_module("torch.utils._foreach_utils")):
            module._foreach_supported_types.append(cls)

    @classmethod
    def of(cls: type[_Placeholder], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> _Placeholder:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def reshape_to(self, shape: Sequence[int]) -> None:
        """Gives this very object another shape."""
        torch._C._swap_tensor_impl(self, self.of(shape, self.dtype, self.device))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"


class Name(NamedTuple):
    """What a function that a `TorchFunctionMode` gets is a form of. A property's setter ends in "="."""

    operation: str
    writes: bool = False  # to its first argument
    is_foreach: bool = False


def name_of(function: Any) -> Name:
    if isinstance(function, MethodWrapperType):
        return Name(function.__self__.__name__ + "=" * (function.__name__ == "__set__"))  # type: ignore[attr-defined]
    return _name_of(function)


@lru_cache(1024)
def _name_of(function: Any) -> Name:
    name, module = getattr(function, "__name__", repr(function)), getattr(function, "__module__", None) or "torch"
    if module not in _MODULES and not module.startswith("torch._C"):
        return Name(f"{module}.{name}")
    if function is Tensor.where:  # whose arguments are in another order than `torch.where`'s
        return Name("Tensor.where")
    if name.startswith("__"):
        name = name.strip("_")
        writes = name in _IN_PLACE_OPERATORS
        return Name(_OTHER_NAMES.get(name, name[writes:]), writes)
    bare = name.removeprefix("_foreach_").removeprefix("special_").removesuffix("_")
    return Name(bare, name.endswith("_"), name.startswith("_foreach_"))


def is_bookkeeping(function: Any) -> bool:
    """Returns whether a function that takes no tensors only sets autograd's mode, profiles, or names a type."""
    is_profilers = getattr(function, "__module__", None) == "torch._ops.profiler"
    return is_profilers or function in (torch._C._set_grad_enabled, torch.device, torch.promote_types)


def runs_global_hooks(args: Sequence[Any]) -> bool:
    """Returns whether a call begins a base class's step, around which the hooks of all optimizers would run."""
    has_hooks = _optimizer_module._global_optimizer_pre_hooks or _optimizer_module._global_optimizer_post_hooks
    return bool(has_hooks and args and isinstance(args[0], str) and args[0].startswith("Optimizer.step#"))


class NoRandomNumbers(TorchDispatchMode):
    """Inside it, an operation that would draw from a generator raises the given error instead."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.error = error

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in operation.tags:
            raise self.error
        return operation(*args, **kwargs or {})


class NotCompiling:
    """Makes functions under `torch.compile` run as they are written, for the length of a `with` block."""

    def __enter__(self) -> None:
        self._frames = frames = sys.modules.get("torch._dynamo.eval_frame")
        self._stance = frames and frames._set_stance(frames.DynamoStance("force_eager"))

    def __exit__(self, *_: object) -> None:
        if self._frames:
            self._frames._set_stance(self._stance)
