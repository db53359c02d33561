"""Keeps Ctrl-C from landing between two writes that belong together."""

from importlib import import_module
from signal import SIGINT
from types import FrameType
from typing import Any

_signal = import_module("_signal")  # `signal` wraps it in enums, which would add half to a small step's time


class Uninterrupted:
    """Holds a Ctrl-C back until the end of its `with` block. A second one goes through, in case the block hangs."""

    handler: Any = None  # the one that it has replaced
    is_pending = False

    def __enter__(self) -> None:
        handler = _signal.getsignal(SIGINT)
        if callable(handler) and not isinstance(handler, Uninterrupted):
            try:
                self.handler = handler
                _signal.signal(SIGINT, self)
            except ValueError:  # only the main thread is ever interrupted
                self.handler = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = not self.is_pending
        if not self.is_pending:
            self.handler(number, frame)

    def __exit__(self, *_: object) -> None:
        if self.handler:
            _signal.signal(SIGINT, self.handler)
            if self.is_pending:
                self.handler(SIGINT, None)
