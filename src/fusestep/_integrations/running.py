"""Patches a process for `python -m fusestep run`, and reports what took kernels.

Steps and clipping are counted by wrappers that exist only in such a process, so no other pays for them.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusestep._backends.counters import counts, preparatory
from fusestep._integrations.backward.buckets import Buckets
from fusestep._integrations.foreign import class_name
from fusestep._integrations.patching import patch_with
from fusestep._ops import clipping
from fusestep._runtime.tensor_list import TensorList
from fusestep._torch_internals import uncompiled
from fusestep.optim._base import Base


@dataclass
class _Tally:
    calls: int = 0
    tensors: int = 0
    on_kernels: int = 0

    def add(self, tensors: int, on_kernels: int, is_new_call: bool = True) -> None:
        self.calls += bool(tensors) and is_new_call
        self.tensors += tensors
        self.on_kernels += on_kernels


class _Report:
    def __init__(self) -> None:
        self.steps: defaultdict[str, _Tally] = defaultdict(_Tally)  # by the optimizer's class
        self.all_steps, self.clipping = _Tally(), _Tally()
        self.other_steps: Counter[tuple[str, str]] = Counter()  # by the class, and the reason that it was left alone

    def uncounted(self) -> tuple[int, int]:
        """Returns how many tensors the back ends have updated outside counted steps, and how many with kernels."""
        written = Counter(counts) - preparatory
        updates = sum(count for name, count in written.items() if not name.endswith("norm"))
        on_kernels = written["cpu kernel"] + written["gpu kernel"]
        return updates - self.all_steps.tensors, on_kernels - self.all_steps.on_kernels

    def add_step(self, optimizer: Base, before: tuple[int, int], is_new_step: bool = True) -> None:
        tensors, on_kernels = (now - then for now, then in zip(self.uncounted(), before, strict=True))
        self.steps[class_name(optimizer)].add(tensors, on_kernels, is_new_step)
        self.all_steps.add(tensors, on_kernels)
        if optimizer._step_options["max_grad_norm"] is not None:
            self.clipping.add(tensors, on_kernels)

    def lines(self, is_main: bool) -> list[str]:
        lines = [_line(name, tally, "step", "tensor update") for name, tally in self.steps.items() if tally.calls]
        for (name, reason), steps in self.other_steps.items():
            lines.append(f"{name} took no kernels in {_count(steps, 'step')}: {reason}")
        lines = lines or ["no optimizer was stepped in this process"] * is_main
        return lines + [_line("clipping", self.clipping, "call", "gradient")] * bool(self.clipping.calls)


def start() -> Callable[[bool], list[str]]:
    """Patches for good. Returns a function that gives the report's lines, told whether this is the main process."""
    report = _Report()
    _count_steps(report)
    _count_steps_in_backward(report)
    _count_clipping(report)
    patch_with(lambda name, reason: report.other_steps.update([(name, reason)]))
    return report.lines


def _count_steps(report: _Report) -> None:
    step = Base.step

    @uncompiled
    @functools.wraps(step)
    def counted(optimizer: Base, *args: Any, **kwargs: Any) -> Any:
        before = report.uncounted()

        def left_out(closure: Callable[[], Any]) -> Any:  # what it clips or zeroes is no part of the step
            nonlocal before
            loss, before = closure(), report.uncounted()
            return loss

        if args and args[0] is not None:
            args = functools.partial(left_out, args[0]), *args[1:]
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = functools.partial(left_out, kwargs["closure"])
        loss = step(optimizer, *args, **kwargs)
        report.add_step(optimizer, before)
        return loss

    Base.step = counted  # type: ignore[method-assign, assignment]


def _count_steps_in_backward(report: _Report) -> None:
    step = Buckets.step

    def counted(buckets: Buckets, *args: Any) -> None:
        before, is_first = report.uncounted(), not buckets.freed
        step(buckets, *args)
        report.add_step(buckets.optimizer, before, is_first)

    Buckets.step = counted  # type: ignore[method-assign, assignment]


def _count_clipping(report: _Report) -> None:
    """Counts at `gradients_of`, which every clipping function calls, by whichever name it was imported."""
    plan = vars(clipping)["gradients_of"]

    def counted(*args: Any) -> TensorList:
        grads: TensorList = plan(*args)
        report.clipping.add(grads.plan.size, grads.plan.size - grads.plan.fallback_count)
        return grads

    vars(clipping)["gradients_of"] = counted


def _line(name: str, tally: _Tally, call: str, tensor: str) -> str:
    if not tally.on_kernels:
        hint = ": fusestep.explain(optimizer) says why" * (call == "step")
        return f"{name} took no kernels in {_count(tally.calls, call)}{hint}"
    return f"{name}: {_count(tally.calls, call)}, {tally.on_kernels:,} of {_count(tally.tensors, tensor)} on kernels"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
