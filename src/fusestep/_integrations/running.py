"""Patches a process for `python -m fusestep run`, and reports what took kernels."""

from collections import Counter
from collections.abc import Callable

from fusestep._integrations.patching import patch_with
from fusestep._runtime import updating


def start() -> Callable[[bool], list[str]]:
    """Patches for good. Returns a function that gives the report's lines, told whether this is the main process."""
    tally = updating.tally = updating.Tally()
    other_steps: Counter[tuple[str, str]] = Counter()
    patch_with(lambda name, reason: other_steps.update([(name, reason)]))

    def report(is_main: bool) -> list[str]:
        counts = f"{tally.kernel_steps:,} of {tally.steps:,} steps and {tally.kernel_tensors:,} of {tally.tensors:,}"
        lines = [f"{counts} tensor updates took kernels"] if tally.steps else []
        lines += [f"{name} took no kernels in {steps:,} steps: {why}" for (name, why), steps in other_steps.items()]
        return lines or ["no optimizer was stepped in this process"] * is_main

    return report
