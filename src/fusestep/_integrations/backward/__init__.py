"""A `backward()` that is also the step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusestep._integrations.backward import refusals, spent
from fusestep._integrations.backward.buckets import Buckets
from fusestep._runtime.early import EarlyStep
from fusestep._torch_internals import note_step_for_schedulers, uncompiled
from fusestep.optim._base import Base


@contextmanager
def step_in_backward(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside it, `backward()` updates the optimizer's parameters as their gradients arrive, and frees the gradients.

    One block is one step, with the same result as `optimizer.step()`. That call and `zero_grad()` may stay in the loop,
    where they find nothing to do. What needs all gradients at once is refused: `max_grad_norm`, `nonfinite`, a loss
    scaler, and distributed training.
    """
    block = _Block(optimizer)
    try:
        with block:
            yield
        block.finish()
    finally:
        block.close()


class _Block(TorchFunctionMode):
    """Sees each `backward()` that the user calls, but none of those that autograd nests in it."""

    @uncompiled
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        if not isinstance(optimizer, Base):
            raise TypeError(f"optimizer must be one of fusestep's, but is {torch.typename(optimizer)}")
        refusals.check_optimizer(optimizer)
        self.optimizer, self.buckets = optimizer, Buckets(optimizer)
        refusals.claim(self.buckets.params)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.backward or function is torch.autograd.backward:
            return self._backward(function, args, kwargs or {})
        return function(*args, **(kwargs or {}))

    @uncompiled
    def _backward(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        refusals.check_backward(self.optimizer, args[0], kwargs)
        note_step_for_schedulers(self.optimizer)
        buckets = self.buckets
        with ExitStack() as stack:
            for param in {id(param): param for param in buckets.params}.values():
                if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                    stack.enter_context(param.register_post_accumulate_grad_hook(buckets.add))
            buckets.mark = stack.enter_context(spent.marking(buckets.name_of))
            buckets.mark([param for param, _, _ in buckets.freed])
            function(*args, **kwargs)
        buckets.step_the_waiting()

    @uncompiled
    def finish(self) -> None:
        self.buckets.step_the_rest()
        self.optimizer._early_step = EarlyStep(self.optimizer._rule, self.optimizer.param_groups, self.buckets.freed)

    @uncompiled
    def close(self) -> None:
        refusals.release(self.buckets.params)
