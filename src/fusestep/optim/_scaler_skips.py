"""Keeps `step_skipped` and `grad_norm` current when PyTorch's scaler skips a step without calling the optimizer."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.amp.grad_scaler import OptState

from fusestep._runtime.measuring import OVERFLOWED, StepResult


class AwaitedStep(NamedTuple):
    """Stands in for the last step's result from when a scaler is asked to step. A step that runs replaces it."""

    last: StepResult
    record: dict[str, Any]  # the scaler's, for this iteration

    def result(self) -> StepResult:
        """Returns the last result while the scaler is still at work, since a pre-hook may read it."""
        return OVERFLOWED if self.record["stage"] is OptState.STEPPED else self.last

    def grad_norm(self) -> Tensor | None:
        return self.result().grad_norm()

    def skipped(self) -> Tensor:
        return self.result().skipped()


def await_step(optimizer: Any, record: dict[str, Any]) -> None:
    """Notes that a scaler is about to step the optimizer, or to skip it."""
    if last := vars(optimizer).get("_step_result"):  # a wrapper that subclasses the optimizer's class has none
        optimizer._step_result = AwaitedStep(last.result() if isinstance(last, AwaitedStep) else last, record)
