"""Measures a step's gradients, for the statistics by which it clips and skips. A value on a device stays there."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep._compiler.passes.scaling import Statistics
from fusestep._native import Number, Plan, devices
from fusestep._runtime.distributed.ranks import Ranks
from fusestep._runtime.groups import Groups, name_of
from fusestep._runtime.norms import Norm, gradient_norm, norm_of, probe_of
from fusestep._runtime.options import StepOptions
from fusestep._runtime.program import Stage, run_program
from fusestep._torch_internals.tensors import has_no_values


class StepResult(NamedTuple):
    """What a step found. What a user may ask about it is worked out only then."""

    statistics: Statistics = Statistics()
    norm: Norm | None = None  # as it was measured or given

    def grad_norm(self) -> Tensor | None:
        """Returns the norm of the unscaled gradients, if it was measured."""
        if self.norm is None:
            return None
        value = self.statistics._replace(norm=self.norm.value).unscaled_norm()
        return (self.norm if value is self.norm.value else Norm(value, self.norm.dtype, self.norm.device)).as_tensor()

    def skipped(self) -> Tensor:
        """Returns whether the step was skipped."""
        skips = self.statistics.skips()
        return skips if isinstance(skips, Tensor) else torch.scalar_tensor(skips, dtype=torch.bool, device="cpu")


NO_RESULT = StepResult()
OVERFLOWED = StepResult(Statistics(found_inf=1.0), Norm(math.inf))


def measure(plan: Plan, options: StepOptions, groups: Groups, ranks: Ranks | None) -> StepResult:
    """Does the half of a step that writes nothing, for callers that update the parameters in another way."""
    norm = run_program(plan, norm_stages(plan, options.measured_order, ranks))
    return result_of(norm, plan, options, groups, bool(plan.devices & devices.HOST))


def norm_stages(plan: Plan, order: float | None, ranks: Ranks | None) -> list[Stage]:
    """Returns the stages that take the norm of a plan's gradients, if it has an order. The last one returns it."""
    if order is None:
        return []
    return ranks.norm_stages(plan, order) if ranks else [Stage(partial(gradient_norm, plan, order), writes=False)]


def result_of(measured: Norm | None, plan: Plan, options: StepOptions, groups: Groups, for_host: bool) -> StepResult:
    """Returns the statistics for a norm, and raises for `nonfinite="raise"`. The host's kernels need them as floats."""
    max_norm, order, nonfinite, _, norm, scale, found_inf, *_ = options
    probe: Number = 0.0  # finite exactly if all gradients are
    norm_scale: Number = 1.0
    if norm is not None:
        probe = norm.value
        if measured:
            given, local_probe = _on_one_device(probe, probe_of(measured, math.inf, partial(gradient_norm, plan)))
            probe = given * 0 + local_probe
    elif norm := measured:
        if nonfinite != "propagate":
            probe = probe_of(norm, order, partial(gradient_norm, plan))
        if order != 0:  # order 0 counts, and a count has no scale
            norm_scale = scale
    if nonfinite == "raise" and is_set(Statistics(probe=probe).skips()) and not is_set(found_inf):  # not an overflow
        raise RuntimeError(f"{_culprit(plan, options, groups)}; the step changed nothing")

    values = scale, found_inf, probe if nonfinite == "skip" else 0.0, max_norm, norm.value if norm else 0.0, norm_scale
    if Tensor in map(type, values):
        return StepResult(Statistics(*(map(_waited_for, values) if for_host else _on_one_device(*values))), norm)
    return StepResult(Statistics(*values), norm)


def is_set(flag: Number) -> bool:
    """Waits for a flag. Where tensors have no values, none is non-finite."""
    return flag is not False and not (isinstance(flag, Tensor) and has_no_values(flag)) and bool(flag)


def _waited_for(value: Number) -> Number:
    return value if isinstance(value, Tensor) and has_no_values(value) else float(value)


def _on_one_device(*values: Number) -> list[Number]:
    """Returns the values, with all tensors on the last one's device."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    return [value.to(tensors[-1].device) if isinstance(value, Tensor) else value for value in values]


def _culprit(plan: Plan, options: StepOptions, groups: Groups) -> str:
    for entry in plan.entries():
        largest = float(norm_of([entry.grad], math.inf, entry.path).value)
        if not math.isfinite(largest):
            found = "a NaN" if math.isnan(largest) else "an infinity"
            return f"the gradient of {name_of(entry.param, groups, entry.group)} is non-finite: it holds {found}"
    if options.given_norm is None:
        return "a gradient on another rank is non-finite"
    return "the given grad_norm is non-finite, though this optimizer's own gradients are finite"
