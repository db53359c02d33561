"""Speeds up what can be sped up, and says once what was left as it is."""

import warnings
from typing import Any

from torch.optim import Optimizer

from fusestep._integrations.converting import convert, convert_in_disguise, counterpart_of, unsupported_reason
from fusestep._integrations.foreign import class_name
from fusestep._integrations.wrappers import innermost, stepping_optimizers
from fusestep.optim._base import Base

_warned: set[str] = set()


def warn_left_alone(subject: str, reason: str) -> None:
    """Warns, once in a process, that `subject` is not sped up."""
    message = f"fusestep leaves {subject} as it is: {reason}"
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=2)


def leave_clipping_to(engine: str, options: dict[str, Any]) -> None:
    """Warns that an engine such as DeepSpeed keeps the clipping. Refuses step options, which need whole tensors."""
    reason = "it splits the gradients and clips in its own way"
    if options:
        raise RuntimeError(f"cannot take over under {engine} with {min(options)}=: {reason}")
    warn_left_alone(f"clipping under {engine}", reason)


def convert_if_supported(optimizer: Any, options: dict[str, Any], keep_type: bool = False) -> None:
    """Converts an optimizer, or those inside a wrapper, and warns of each that cannot be.

    Args:
        optimizer: whatever a framework uses as one.
        options: what the user asked for. It must not be ignored, so with any the refusals of `convert` are raised.
        keep_type: convert as `patch()` does, for a framework that looks the optimizer's type up.
    """
    if options:
        convert(optimizer, **options)
        return
    for inner in stepping_optimizers(optimizer):
        if isinstance(inner, Base) and keep_type:
            continue
        if reason := unsupported_reason(inner) if isinstance(inner, Optimizer) else "it is no torch.optim.Optimizer":
            if not isinstance(inner, Base):
                warn_left_alone(class_name(inner), reason)
        elif keep_type and counterpart_of(type(inner)):
            convert_in_disguise(inner)
        else:
            convert(optimizer if inner is innermost(optimizer) else inner)
