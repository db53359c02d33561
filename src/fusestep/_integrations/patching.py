"""Makes PyTorch's own names lead to fusestep.

The classes are not replaced, as code compares them, subclasses them and imported them long ago. Their constructors
convert what they have made.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from fusestep._integrations.converting import COUNTERPARTS, become, disguised
from fusestep._ops import clipping
from fusestep._runtime.request import EXTRAS

_FUNCTIONS = ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_")

_handles: list["Patch"] = []
_replaced: list[tuple[Any, str, Any]] = []


class Patch:
    """Holds until `undo()`, or the end of its `with` block. With several, the last one to end restores PyTorch."""

    def undo(self) -> None:
        if self in _handles:
            _handles.remove(self)
        while _replaced and not _handles:
            setattr(*_replaced.pop())

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch() -> Patch:
    """From now on, `torch.optim`'s classes make fusestep's optimizers, and `torch.nn.utils` clips with fusestep.

    Call `undo()` on the result, or use it in a `with`. Optimizers that were made meanwhile stay fusestep's.
    """
    if not _handles:
        for theirs in COUNTERPARTS:
            _replace(theirs, "__init__", _converting(theirs))
        for module in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in _FUNCTIONS:
                if hasattr(module, name):
                    _replace(module, name, getattr(clipping, name))
    _handles.append(Patch())
    return _handles[-1]


def _replace(owner: Any, name: str, value: Any) -> None:
    _replaced.append((owner, name, getattr(owner, name)))
    setattr(owner, name, value)


def _converting(theirs: type[Optimizer]) -> Callable[..., None]:
    construct = theirs.__init__

    @functools.wraps(construct)
    def __init__(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if type(self) is theirs:  # a subclass has its own ideas
            become(self, disguised(theirs, COUNTERPARTS[theirs]), EXTRAS)

    return __init__
