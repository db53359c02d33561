"""Makes PyTorch's own names lead to fusestep.

The classes are not replaced, as code compares them, subclasses them and imported them long ago. Their constructors
convert what they have made.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer

from fusestep._compiler.passes.precision import Precision
from fusestep._compiler.passes.state_bits import StateBits
from fusestep._integrations.adopting import adopt, warn_if_not_recorded, why_no_kernels
from fusestep._integrations.foreign import class_name
from fusestep._integrations.notices import warn_left_alone, warn_once
from fusestep._integrations.recorded import Recorded
from fusestep._integrations.skipping import skip_along
from fusestep._integrations.wrappers import stepping_optimizers
from fusestep._ops import clipping, zeroing
from fusestep._runtime.options import Nonfinite, differing_options
from fusestep._torch_internals.modules import is_replica
from fusestep._torch_internals.optimizers import AFTER_STEP, calling_after_step
from fusestep.optim._base import Base

_FUNCTIONS = ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_")

_handles: dict["Patch", tuple[dict[str, Any], bool]] = {}  # each with its options, and whether it warns
_replaced: list[tuple[Any, str, Any]] = []


class Patch:
    """Holds until `undo()`, or the end of its `with` block. With several, the last one to end restores PyTorch."""

    def undo(self) -> None:
        """Ends this patch. Calling it again does nothing."""
        _handles.pop(self, None)
        while _replaced and not _handles:
            owner, name, value = _replaced.pop()
            if value is None:
                delattr(owner, name)
            else:
                setattr(owner, name, value)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch(
    *,
    nonfinite: Nonfinite = "propagate",
    precision: Precision = None,
    state_bits: StateBits = None,
    offload: bool = False,
) -> Patch:
    """From now on, optimizers are converted when they are made, and PyTorch clips and zeroes with fusestep.

    An optimizer that fusestep cannot speed up runs as before, and a warning says why. Call `undo()` on the result, or
    use it in a `with`. Optimizers that were made meanwhile stay fusestep's.

    Args:
        nonfinite: what a NaN or infinite gradient does: "propagate", "skip" or "raise".
        precision: how 16-bit parameters and their state are stored: "auto", "full" or "stochastic".
        state_bits: keeps the optimizers' state in 16 or 8 bits.
        offload: keeps the state of a GPU's parameters on the host. `fusestep.optim.Base` describes all four in full.
    """
    return patch_with({"nonfinite": nonfinite, "precision": precision, "state_bits": state_bits, "offload": offload})


def patch_with(options: dict[str, Any], on_other_step: Callable[[str, str], None] | None = None) -> Patch:
    """Patches. In place of a warning, each step of an optimizer that is left calls `on_other_step(class, reason)`."""
    handle, options = Patch(), differing_options(options)
    if not _handles:
        kinds = {id(kind): kind for kind in _with_subclasses(Optimizer)}  # in a set, a disguise would hide its original
        for kind in kinds.values():
            _convert_what_it_makes(kind)
        _replace(Optimizer, "__init_subclass__", classmethod(_on_new_class))
        for module in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in _FUNCTIONS:
                if hasattr(module, name):
                    _replace(module, name, getattr(clipping, name))
        _replace(Module, "zero_grad", _zeroing(Module.zero_grad))
        _replace(Optimizer, AFTER_STEP, calling_after_step(_watcher(on_other_step or warn_left_alone)))
    _handles[handle] = options, on_other_step is None
    return handle


def _replace(owner: Any, name: str, value: Any) -> None:
    _replaced.append((owner, name, vars(owner).get(name)))
    setattr(owner, name, value)


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def _on_new_class(kind: Any, /, **keywords: Any) -> None:
    super(Optimizer, kind).__init_subclass__(**keywords)
    _convert_what_it_makes(kind)


def _convert_what_it_makes(kind: type) -> None:
    """Wraps a class's constructor. Only when the outermost one ends is all known of an optimizer's settings."""
    construct = vars(kind).get("__init__")
    if issubclass(kind, Base) or not isinstance(construct, FunctionType):
        return

    @functools.wraps(construct)
    def __init__(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if type(self).__init__ is __init__ and _handles and not isinstance(self, Base):
            _adopt(self, *next(reversed(_handles.values())))

    # Factories pick their arguments with `inspect.getfullargspec`, which does not follow `__wrapped__`.
    __init__.__signature__ = inspect.signature(construct)  # type: ignore[attr-defined]
    _replace(kind, "__init__", __init__)


def _adopt(optimizer: Optimizer, options: dict[str, Any], warns: bool) -> None:
    """The script must run even where an option cannot be honoured: it may be meant for another optimizer."""
    if _is_wrapper(optimizer):  # those inside it have been adopted by themselves
        skip_along(optimizer)
        return
    try:
        adopt(optimizer, options, in_disguise=True)
    except ValueError as error:
        warn_once(f"fusestep goes on without an option for {class_name(optimizer)}: {error}")
        with suppress(ValueError):
            adopt(optimizer, {"nonfinite": options.get("nonfinite", "propagate")}, in_disguise=True)
    if warns and isinstance(optimizer, Recorded):
        warn_if_not_recorded(optimizer)


def _zeroing(theirs: Callable[[Module, bool], None]) -> Callable[..., None]:
    @functools.wraps(theirs)
    def zero_grad(self: Module, set_to_none: bool = True) -> None:
        if is_dynamo_compiling() or is_replica(self):  # PyTorch's own compiles whole, and warns of a replica
            theirs(self, set_to_none)
        else:
            zeroing.zero_grad(self, set_to_none)

    return zero_grad


def _watcher(on_other_step: Callable[[str, str], None]) -> Callable[[Optimizer], None]:
    """Returns the function to call after each step."""
    reasons: dict[int, str | None] = {}

    def watch(optimizer: Optimizer) -> None:
        if isinstance(optimizer, Base | Recorded):
            return
        if (key := id(optimizer)) not in reasons:
            reasons[key] = _reason_for_leaving(optimizer)
            weakref.finalize(optimizer, reasons.pop, key)
        if reason := reasons[key]:
            on_other_step(class_name(optimizer), reason)

    return watch


def _reason_for_leaving(optimizer: Optimizer) -> str | None:
    """Returns why an optimizer was not adopted, or None for a mere wrapper: those inside it are named by themselves."""
    return why_no_kernels(optimizer) if stepping_optimizers(optimizer)[0] is optimizer else None


def _is_wrapper(optimizer: Optimizer) -> bool:
    return any(inner is not optimizer for inner in stepping_optimizers(optimizer))
