"""Says once what was not sped up."""

import warnings
from typing import Any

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
