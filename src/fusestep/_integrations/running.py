"""Patches a process for `python -m fusestep run`, and reports what took kernels."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusestep._integrations.foreign import class_name
from fusestep._integrations.patching import patch_with
from fusestep._runtime.records import Record, listeners


@dataclass
class _Tally:
    calls: int = 0
    tensors: int = 0
    on_kernels: int = 0

    def add(self, record: Record) -> None:
        self.calls += bool(record.tensors) and record.is_new_call
        self.tensors += record.tensors
        self.on_kernels += record.on_kernels


class _Report:
    def __init__(self) -> None:
        self.steps: defaultdict[str, _Tally] = defaultdict(_Tally)  # by the optimizer's class
        self.clipping = _Tally()
        self.other_steps: Counter[tuple[str, str]] = Counter()  # by the class, and the reason that it was left alone

    def add(self, record: Record) -> None:
        if record.optimizer is not None:
            self.steps[class_name(record.optimizer)].add(record)
        if record.optimizer is None or record.optimizer._step_options["max_grad_norm"] is not None:
            self.clipping.add(record)

    def lines(self, is_main: bool) -> list[str]:
        lines = [_line(name, tally, "step", "tensor update") for name, tally in self.steps.items() if tally.calls]
        for (name, reason), steps in self.other_steps.items():
            lines.append(f"{name} took no kernels in {_count(steps, 'step')}: {reason}")
        lines = lines or ["no optimizer was stepped in this process"] * is_main
        return lines + [_line("clipping", self.clipping, "call", "gradient")] * bool(self.clipping.calls)


def start(options: dict[str, Any]) -> Callable[[bool], list[str]]:
    """Patches for good. Returns a function that gives the report's lines, told whether this is the main process."""
    report = _Report()
    listeners.append(report.add)
    patch_with(lambda name, reason: report.other_steps.update([(name, reason)]), options)
    return report.lines


def _line(name: str, tally: _Tally, call: str, tensor: str) -> str:
    if not tally.on_kernels:
        hint = ": fusestep.explain(optimizer) says why" * (call == "step")
        return f"{name} took no kernels in {_count(tally.calls, call)}{hint}"
    return f"{name}: {_count(tally.calls, call)}, {tally.on_kernels:,} of {_count(tally.tensors, tensor)} on kernels"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
