"""Keeps the retry of a step that failed part of the way through from updating a parameter twice."""

import weakref
from collections.abc import Iterable

from torch import Tensor

from fusestep._runtime.groups import Groups, params_of
from fusestep._runtime.options import StepOptions
from fusestep._torch_internals.tensors import version_of


def writes_to(tensor: Tensor) -> int:
    """Returns autograd's count of the writes to a tensor. An inference tensor has none."""
    return 0 if tensor.is_inference() else version_of(tensor)


class FailedStep:
    """A `step()` that raised after its first write, as a matrix function can in a later bucket. It refuses a retry."""

    def __init__(self, groups: Groups) -> None:
        self._before = [
            (param, weakref.ref(param.grad), writes_to(param)) for param in params_of(groups) if param.grad is not None
        ]

    def confirm(self, options: StepOptions) -> None:
        """Raises if no gradient has been replaced since, and no weight written. A retry may have clipped again."""
        if self._before and all(
            param.grad is not None and param.grad is grad() and writes == writes_to(param)
            for param, grad, writes in self._before
        ):
            raise RuntimeError(
                "the last step failed after it had updated some of the parameters, and the same gradients would "
                "update those twice. Call optimizer.zero_grad() and go on with the next batch, or load a checkpoint"
            )

    def before_zeroing(self, set_to_none: bool) -> None:
        return None


class UnfinishedStep:
    """A step inside a `backward()` that raised. The next step completes it, by leaving out what it has updated."""

    def __init__(self, updated: Iterable[Tensor]) -> None:
        self._updated = [(param, writes_to(param)) for param in updated]

    def updated(self) -> list[Tensor]:
        """Returns those parameters, less the ones that were written since, as by loading a checkpoint."""
        return [param for param, writes in self._updated if writes == writes_to(param)]

    def confirm(self, options: StepOptions) -> None:
        """Frees their gradients, for an ordinary `step()`."""
        for param in self.updated():
            param.grad = None
        self._updated = []

    def before_zeroing(self, set_to_none: bool) -> "UnfinishedStep | None":
        return self if self._updated else None
