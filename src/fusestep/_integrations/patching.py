"""Makes PyTorch's own names lead to fusestep.

The classes are not replaced, as code compares them, subclasses them and imported them long ago. Their constructors
convert what they have made.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer

from fusestep._integrations.converting import COUNTERPARTS, convert_in_disguise, counterpart_of, unsupported_reason
from fusestep._integrations.degrading import warn_left_alone
from fusestep._integrations.foreign import class_name
from fusestep._integrations.wrappers import stepping_optimizers
from fusestep._ops import clipping, zeroing
from fusestep._torch_internals.modules import is_replica
from fusestep._torch_internals.optimizers import AFTER_STEP, calling_after_step
from fusestep.optim._base import Base

_FUNCTIONS = ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_")

_handles: list["Patch"] = []
_replaced: list[tuple[Any, str, Any]] = []


class Patch:
    """Holds until `undo()`, or the end of its `with` block. With several, the last one to end restores PyTorch."""

    def undo(self) -> None:
        """Ends this patch. Calling it again does nothing."""
        if self in _handles:
            _handles.remove(self)
        while _replaced and not _handles:
            setattr(*_replaced.pop())

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch() -> Patch:
    """From now on, `torch.optim`'s classes make fusestep's optimizers, and PyTorch clips and zeroes with fusestep.

    transformers' `Adafactor` counts as one of those classes. An optimizer that fusestep cannot take is left as it is,
    and a warning at its first step says why.
    Call `undo()` on the result, or use it in a `with`. Optimizers that were made meanwhile stay fusestep's.
    """
    return patch_with(warn_left_alone)


def patch_with(on_other_step: Callable[[str, str], None]) -> Patch:
    """Patches. Each step of an optimizer that is left as it is calls `on_other_step(class name, reason)`."""
    if not _handles:
        for theirs in (*COUNTERPARTS, Optimizer):
            _replace(theirs, "__init__", _converting(theirs))
        for module in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in _FUNCTIONS:
                if hasattr(module, name):
                    _replace(module, name, getattr(clipping, name))
        _replace(Module, "zero_grad", _zeroing(Module.zero_grad))
        _replace(Optimizer, AFTER_STEP, calling_after_step(_watcher(on_other_step)))
    _handles.append(Patch())
    return _handles[-1]


def _replace(owner: Any, name: str, value: Any) -> None:
    _replaced.append((owner, name, getattr(owner, name)))
    setattr(owner, name, value)


def _converting(theirs: type[Optimizer]) -> Callable[..., None]:
    """Returns a constructor that converts its result. `Optimizer`'s does so for the classes of other packages."""
    construct = theirs.__init__

    @functools.wraps(construct)
    def __init__(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        kind = type(self)
        is_complete = kind is theirs or (theirs is Optimizer and kind not in COUNTERPARTS)
        # A subclass has no counterpart: it may rely on the internals of its base.
        if is_complete and counterpart_of(kind) and not isinstance(self, Base) and not unsupported_reason(self):
            convert_in_disguise(self)

    # Factories pick their arguments with `inspect.getfullargspec`, which does not follow `__wrapped__`.
    __init__.__signature__ = inspect.signature(construct)  # type: ignore[attr-defined]
    return __init__


def _zeroing(theirs: Callable[[Module, bool], None]) -> Callable[..., None]:
    @functools.wraps(theirs)
    def zero_grad(self: Module, set_to_none: bool = True) -> None:
        if is_dynamo_compiling() or is_replica(self):  # PyTorch's own compiles whole, and warns of a replica
            theirs(self, set_to_none)
        else:
            zeroing.zero_grad(self, set_to_none)

    return zero_grad


def _watcher(on_other_step: Callable[[str, str], None]) -> Callable[[Optimizer], None]:
    """Returns the function to call after each step. A constructor is too early to tell an optimizer from a wrapper."""
    reasons: dict[int, str | None] = {}

    def watch(optimizer: Optimizer) -> None:
        if isinstance(optimizer, Base):
            return
        if (key := id(optimizer)) not in reasons:
            reasons[key] = _reason_for_leaving(optimizer)
            weakref.finalize(optimizer, reasons.pop, key)
        if reason := reasons[key]:
            on_other_step(class_name(optimizer), reason)

    return watch


def _reason_for_leaving(optimizer: Optimizer) -> str | None:
    """Returns why an optimizer was not converted, or None for a wrapper: those inside it are named by themselves."""
    if stepping_optimizers(optimizer)[0] is not optimizer:
        return None
    origin = "was not constructed under the patch" if counterpart_of(type(optimizer)) else "is a subclass"
    return unsupported_reason(optimizer) or f"it {origin}. Pass it to fusestep.convert"
