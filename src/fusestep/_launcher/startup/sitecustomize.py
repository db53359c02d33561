"""Patches a process of `python -m fusestep run` once it has imported torch, and prints its report at exit.

Python imports this at start-up, in the script's process and in every Python process that inherits its environment.
Were only the first rank patched, replicas would round differently and drift apart.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys

TYPE_CHECKING = False  # `typing` is slow to import, and every child process would pay for it
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _PatchAfterImport:
    """An import hook. It waits for fusestep too, which cannot patch while it is itself importing torch."""

    def __init__(self) -> None:
        self.importing = 0
        self.pid = os.getpid()
        self.is_main = bool(os.environ.pop("FUSESTEP_RUN_MAIN", ""))
        self.options = os.environ.get("FUSESTEP_RUN_OPTIONS", "{}")
        self.report: Callable[[bool], list[str]] = lambda is_main: ["the script did not import torch"] * is_main

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "fusestep"):
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.origin and spec.origin.endswith("__init__.py"):  # whose loader serves this module alone
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        def exec_module(module: Any) -> None:
            del loader.exec_module
            self.importing += 1
            try:
                loader.exec_module(module)
            finally:
                self.importing -= 1
            if not self.importing and self in sys.meta_path:
                self._patch()

        loader.exec_module = exec_module

    def _patch(self) -> None:
        sys.meta_path.remove(self)
        try:
            import json

            from fusestep._integrations import running

            self.report = running.start(json.loads(self.options))
        except Exception as error:  # as in a child with another environment. The script must run all the same.
            message = f"this process was not patched: {error!r}"
            self.report = lambda is_main: [message]

    def print_report(self) -> None:
        if os.getpid() != self.pid:  # a fork, which would repeat its parent's counts
            return
        prefix = "fusestep" if self.is_main else f"fusestep (process {self.pid})"
        text = "".join(f"{prefix}: {line}\n" for line in self.report(self.is_main))
        with contextlib.suppress(OSError, ValueError):  # the script has closed it
            if stream := sys.__stderr__:
                stream.write(text)
                stream.flush()


_hook = _PatchAfterImport()
sys.meta_path.insert(0, _hook)
atexit.register(_hook.print_report)  # the first to register is the last to run

# Make way for the environment's own module. If there is none, Python expects the ImportError, and ignores it.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
del sys.modules[__name__]
__import__(__name__)
