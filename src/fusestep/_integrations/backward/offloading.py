"""A `backward()` whose gradients go to the host as they arrive."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusestep._integrations.backward import refusals
from fusestep._integrations.wrappers import innermost
from fusestep._runtime.groups import params_of
from fusestep._runtime.offload.gradients import release_gradients
from fusestep._torch_internals.modes import uncompiled
from fusestep._torch_internals.tensors import remove_accumulation_hooks


@contextmanager
def offload_gradients(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside it, `backward()` moves each gradient to the host as soon as it is complete, and frees it on the GPU.

    The gradients of several blocks add up there, in float32. `optimizer.step()` then clips them by their total norm or
    skips, as its options say. Reset them as usual. `p.grad` has no memory on the GPU, and any operation on it, such as
    a norm, works on a copy that it fetches. Sparse gradients stay where they are.

    Args:
        optimizer: one with `offload=True`.
    """
    block = _Block(innermost(optimizer))
    try:
        try:
            block.open()
            yield
            block.is_finished = True
        finally:
            block.close()
    finally:
        block.close()  # again, in case Ctrl-C cut the first short


class _Block:
    @uncompiled
    def __init__(self, optimizer: Any) -> None:
        refusals.check_offloading(optimizer)
        self.optimizer = optimizer
        optimizer._twins.require_whole_gradients()
        trainable = [param for param in params_of(optimizer.param_groups) if param.requires_grad]
        self.twins = {twin.param: twin for twin in optimizer._twins.of(trainable, optimizer.param_groups)}
        self.has_gradients = self.is_finished = False

    @uncompiled
    def open(self) -> None:
        refusals.claim(list(self.twins), self, "offload_gradients")
        for param in self.twins:
            param.register_post_accumulate_grad_hook(self._move)

    @uncompiled
    def _move(self, param: Tensor) -> None:
        self.has_gradients = True
        if self.optimizer._step_options["offload"]:  # it may be turned off inside a block
            self.twins[param].take_gradient()

    @uncompiled
    def close(self) -> None:
        """Undoes whatever the block has set up, however far that came. It may be called again."""
        remove_accumulation_hooks(list(self.twins), self._move)
        release_gradients()
        for held in self.optimizer._twins.held() if self.has_gradients and not self.is_finished else ():
            held.is_partial = True
        refusals.release(self)
