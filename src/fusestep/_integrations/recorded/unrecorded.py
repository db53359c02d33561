"""Step options around a class's own step: the gradients are first measured, unscaled and clipped in place."""

from collections.abc import Callable
from typing import Any

import torch

from fusestep._compiler.frontend.recording.formulas import Formula
from fusestep._integrations.recorded.storing import signature_of
from fusestep._runtime.distributed import sharding
from fusestep._runtime.distributed.shards import is_distributed
from fusestep._runtime.groups import params_of
from fusestep._runtime.measuring import is_set, measure
from fusestep._runtime.options import StepOptions
from fusestep._runtime.planning import plan_kinds
from fusestep.optim._apart import unscale_and_clip


class _Skipped(BaseException):
    """Leaves the class's step from within its closure."""


def step_with_closure(
    step: Callable[[Any], Any], closure: Callable[[], Any], optimizer: Any, options: StepOptions, comes_first: bool
) -> Any:
    """Calls `step` with a closure that also prepares its gradients. `comes_first` if the step begins with it."""
    losses = []

    def preparing() -> Any:
        losses.append(closure())
        if not prepare_gradients(optimizer, options):
            raise _Skipped
        return losses[-1]

    try:
        if not comes_first:
            return step(preparing)
        with torch.enable_grad():  # so that a skipped step is not even begun
            loss = preparing()
        return step(after_first_call(preparing, loss))
    except _Skipped:
        return losses[0]


def after_first_call(closure: Callable[[], Any], loss: Any) -> Callable[[], Any]:
    """Returns a closure that has been called once already."""
    pending = [loss]
    return lambda: pending.pop() if pending else closure()


def prepare_gradients(optimizer: Any, options: StepOptions) -> bool:
    """Measures, unscales and clips the gradients. Returns False, and changes none, if the step is to be skipped."""
    groups, signature = optimizer.param_groups, signature_of(Formula((), (), (), 0))
    params, numbers = params_of(groups), [index for index, group in enumerate(groups) for _ in group["params"]]
    plan = plan_kinds(params, numbers, [(signature, (), index) for index in range(len(groups))], {})
    ranks = sharding.localize(plan, options, groups, None) if is_distributed() else None
    optimizer._step_result = result = measure(plan, options, groups, ranks)
    statistics = result.statistics
    if options.may_skip and is_set(statistics.skips()):
        return False
    unscale_and_clip(groups, options, statistics)
    return True
