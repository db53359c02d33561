"""A `backward()` that is also the step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusestep._backward import refusals, spent
from fusestep._backward.buckets import Buckets
from fusestep._torch_internals import note_step_for_schedulers
from fusestep.optim._base import Base


@contextmanager
def step_in_backward(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside it, `backward()` updates the optimizer's parameters as their gradients arrive, and frees the gradients.

    One block is one step, with the same result as `optimizer.step()`. That call and `zero_grad()` may stay in the loop,
    where they find nothing to do. What needs all gradients at once is refused: `max_grad_norm`, `nonfinite`, a loss
    scaler, and distributed training.
    """
    if not isinstance(optimizer, Base):
        raise TypeError(f"optimizer must be one of fusestep's, but is {torch.typename(optimizer)}")
    refusals.check_optimizer(optimizer)
    buckets = Buckets(optimizer)
    with refusals.only_block_of(optimizer):
        with _AroundBackward(optimizer, buckets):
            yield
        buckets.step_the_rest()  # gradients from before the block, of parameters that it did not use


class _AroundBackward(TorchFunctionMode):
    """Sees each `backward()` that the user calls, but none of those that autograd nests in it."""

    def __init__(self, optimizer: Base, buckets: Buckets) -> None:
        super().__init__()
        self.optimizer, self.buckets = optimizer, buckets

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not Tensor.backward and function is not torch.autograd.backward:
            return function(*args, **kwargs)
        refusals.check_backward(self.optimizer, args[0], kwargs)
        note_step_for_schedulers(self.optimizer)
        with ExitStack() as stack:
            for param in self.buckets.params:
                if param.requires_grad:
                    stack.enter_context(param.register_post_accumulate_grad_hook(self.buckets.add))
            self.buckets.mark = stack.enter_context(spent.marking(self.buckets.name_of))
            self.buckets.mark(self.buckets.updated)
            function(*args, **kwargs)
        self.buckets.step_the_waiting()
        return None
