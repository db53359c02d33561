"""Speeds up what can be sped up, and says once what was left as it is."""

import warnings
from typing import Any

from torch.optim import Optimizer

from fusestep._integrations.adopting import convert, reason_for_leaving
from fusestep._integrations.converting import changes_format, put_on_rule
from fusestep._integrations.counterparts import counterpart_of
from fusestep._integrations.foreign import class_name
from fusestep._integrations.wrappers import innermost, stepping_optimizers
from fusestep.optim._base import Base

_warned: set[str] = set()


def warn_left_alone(subject: str, reason: str) -> None:
    """Warns that `subject` is not sped up."""
    warn_once(f"fusestep leaves {subject} as it is: {reason}")


def warn_once(message: str) -> None:
    """Warns, unless this process has given the same warning."""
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
        if changes_format(type(inner := innermost(optimizer))) and (
            reason := reason_for_leaving(inner, options, False)
        ):
            raise TypeError(f"cannot convert {class_name(inner)}: {reason}")
        convert(optimizer, **options)
        return
    for inner in stepping_optimizers(optimizer):
        if isinstance(inner, Base) and keep_type:
            continue
        is_known = isinstance(inner, Optimizer)
        if reason := reason_for_leaving(inner, {}, False) if is_known else "it is no torch.optim.Optimizer":
            if not isinstance(inner, Base):
                warn_left_alone(class_name(inner), reason)
        elif keep_type and counterpart_of(type(inner)):
            put_on_rule(inner, {}, in_disguise=True)
        else:
            convert(optimizer if inner is innermost(optimizer) else inner)
