"""Finds the code that is calling an optimizer, where PyTorch or an engine passes nothing that would tell."""

import inspect
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[FrameType]:
    """Yields the frames on this thread's stack, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
