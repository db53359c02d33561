"""A `backward()` that is also the step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusestep._integrations.backward import refusals
from fusestep._integrations.backward.buckets import Buckets
from fusestep._runtime.arguments import read_number
from fusestep._runtime.early import EarlyStep
from fusestep._runtime.failed_steps import UnfinishedStep
from fusestep._runtime.options import StepOptions
from fusestep._torch_internals.modes import remove_function_mode, uncompiled
from fusestep._torch_internals.optimizers import note_step_for_schedulers
from fusestep._torch_internals.tensors import remove_accumulation_hooks
from fusestep.optim._base import Base


@contextmanager
def step_in_backward(optimizer: torch.optim.Optimizer, max_tensor_norm: float | None = None) -> Iterator[None]:
    """Inside it, `backward()` updates the optimizer's parameters as their gradients arrive, and frees the gradients.

    One block is one step, with the same result as `optimizer.step()`. That call and `zero_grad()` may stay in the loop,
    where they find nothing to do. What needs all gradients at once is refused: `max_grad_norm`, `nonfinite`, a loss
    scaler, and DDP. It works under `fully_shard`.

    Args:
        optimizer: one of fusestep's.
        max_tensor_norm: clips each parameter's gradient to this 2-norm by itself, before its update.
    """
    block = _Block(optimizer, max_tensor_norm)
    try:
        try:
            block.open()
            yield
            block.finish()
        except Exception:
            block.note_failure()
            raise
        finally:
            block.close()
    finally:
        block.close()  # again, in case Ctrl-C cut the first short


class _Block(TorchFunctionMode):
    """Sees each `backward()` that the user calls, but none of those that autograd nests in it.

    While it is open it is the optimizer's `_early_step`, so it also hears of `step()` and `zero_grad()`.
    """

    @uncompiled
    def __init__(self, optimizer: torch.optim.Optimizer, max_tensor_norm: float | None) -> None:
        super().__init__()
        if not isinstance(optimizer, Base):
            raise TypeError(f"optimizer must be one of fusestep's, but is {torch.typename(optimizer)}")
        refusals.check_optimizer(optimizer)
        limit = None if max_tensor_norm is None else read_number("max_tensor_norm", max_tensor_norm)
        if limit is not None and not limit > 0:
            raise ValueError(f"max_tensor_norm must be positive or None, but is {max_tensor_norm!r}")
        optimizer._follow_groups()
        self.early_step = optimizer._early_step  # the last block's, until this one's step begins
        updated = self.early_step.updated() if isinstance(self.early_step, UnfinishedStep) else []
        self.optimizer, self.buckets = optimizer, Buckets(optimizer, limit, updated)
        self.has_begun = self.is_finished = self.is_closed = False
        self.hooked: list[Tensor] = []

    @uncompiled
    def open(self) -> None:
        refusals.claim(self.buckets.params, self)
        self.optimizer._early_step = self
        self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (function is Tensor.backward or function is torch.autograd.backward) and not self.is_closed:
            return self._backward(function, args, kwargs or {})
        return function(*args, **(kwargs or {}))

    @uncompiled
    def _backward(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        refusals.check_backward(self.optimizer, args[0], kwargs)
        note_step_for_schedulers(self.optimizer)
        buckets = self.buckets
        buckets.give_back()
        unique = {id(param): param for param in buckets.params}.values()
        self.hooked = [param for param in unique if param.requires_grad and not torch.nn.parameter.is_lazy(param)]
        try:
            for param in self.hooked:
                param.register_post_accumulate_grad_hook(buckets.add)
            buckets.start_marking()
            function(*args, **kwargs)
        finally:
            self._end_backward()
        if buckets.has_gradients:
            self._begin()
            buckets.step_the_waiting()
            buckets.hold_the_rest()

    def _end_backward(self) -> None:
        self.buckets.stop_marking()
        remove_accumulation_hooks(self.hooked, self.buckets.add)
        self.hooked = []

    def _begin(self) -> None:
        if not self.has_begun:
            self.early_step = EarlyStep(
                self.optimizer._rule, self.optimizer.param_groups, self.buckets.freed, self.early_step
            )
            self.has_begun = True

    def confirm(self, options: StepOptions) -> None:
        """A `step()` inside the block completes the block's step, and then finds nothing to do."""
        self._begin()
        self.buckets.step_the_rest()
        if self.early_step:
            self.early_step.confirm(options)

    def before_zeroing(self, set_to_none: bool) -> "_Block":
        """Completes the step if `backward()` has begun it, so that `zero_grad()` drops no gradient unapplied."""
        if self.has_begun:
            self.buckets.step_the_rest()
        self.early_step = self.early_step and self.early_step.before_zeroing(set_to_none)
        return self

    @uncompiled
    def finish(self) -> None:
        """Completes the step, when the block ends without an error."""
        remove_function_mode(self)  # which would slow the step
        self._begin()
        self.buckets.step_the_rest()
        self.is_finished = True

    @uncompiled
    def note_failure(self) -> None:
        """Leaves the next step to complete this one, if an error has cut it short."""
        if self.buckets.is_partly_done():
            self.early_step = UnfinishedStep(self.buckets.updated.values())

    @uncompiled
    def close(self) -> None:
        """Undoes whatever the block has set up, however far that came. It may be called again."""
        if self.is_closed:
            return
        remove_function_mode(self)
        self._end_backward()
        self.buckets.give_back()
        if self.optimizer._early_step is self:
            if self.has_begun and not self.is_finished and self.early_step:
                self.early_step = self.early_step.before_zeroing(True)  # a failed step is none to confirm
            self.optimizer._early_step = self.early_step
        refusals.release(self)
        self.is_closed = True
