"""Patches a process for `python -m fusestep run`, and reports what took kernels."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusestep._integrations.adopting import why_no_kernels
from fusestep._integrations.foreign import class_name
from fusestep._integrations.patching import patch_with
from fusestep._integrations.recorded import Recorded, reason_of
from fusestep._runtime.records import Record, listeners


@dataclass
class _Tally:
    calls: int = 0
    tensors: int = 0
    on_kernels: int = 0
    reason: str | None = None  # why the last step of a recorded optimizer was its own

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
        if (optimizer := record.optimizer) is not None:
            tally = self.steps[class_name(optimizer)]
            tally.add(record)
            if isinstance(optimizer, Recorded):
                tally.reason = None if record.on_kernels else why_no_kernels(optimizer, reason_of(optimizer))
                record = record._replace(on_kernels=record.tensors)  # kernels clip for its own step too
        if optimizer is None or optimizer._step_options["max_grad_norm"] is not None:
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
    patch_with(options, lambda name, reason: report.other_steps.update([(name, reason)]))
    return report.lines


def _line(name: str, tally: _Tally, call: str, tensor: str) -> str:
    calls = _count(tally.calls, call)
    if not tally.on_kernels:
        hint = f": {tally.reason or 'fusestep.explain(optimizer) says why'}" * (call == "step")
        return f"{name} took no kernels in {calls}{hint}"
    ending = f". The last step was its own: {tally.reason}" if tally.reason else ""
    return f"{name}: {calls}, {tally.on_kernels:,} of {_count(tally.tensors, tensor)} on kernels{ending}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
