"""Patches a process for `python -m fusestep run`, and reports what took kernels."""

from collections import Counter
from collections.abc import Callable

from fusestep._backends.counters import counts
from fusestep._integrations.patching import patch_with


def start() -> Callable[[bool], list[str]]:
    """Patches for good. Returns a function that gives the report's lines, told whether this is the main process."""
    other_steps: Counter[tuple[str, str]] = Counter()
    patch_with(lambda name, reason: other_steps.update([(name, reason)]))

    def report(is_main: bool) -> list[str]:
        on_kernels = counts["cpu kernel"] + counts["gpu kernel"]
        total = on_kernels + counts["foreach"] + counts["loop"] + counts["interpreter"]
        lines = [f"{on_kernels:,} of {total:,} tensor updates took kernels"] if total else []
        lines += [f"{name} took no kernels in {steps:,} steps: {why}" for (name, why), steps in other_steps.items()]
        return lines or ["no optimizer was stepped in this process"] * is_main

    return report
