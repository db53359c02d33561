"""A `backward()` whose gradients go to the host as they arrive."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusestep._integrations.backward import guards, refusals
from fusestep._integrations.wrappers import innermost
from fusestep._runtime import early
from fusestep._runtime.groups import params_of
from fusestep._runtime.offload.twins import Twins
from fusestep._torch_internals.modes import uncompiled
from fusestep._torch_internals.tensors import remove_accumulation_hooks


@contextmanager
def offload_gradients(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside it, `backward()` moves each gradient to the host as soon as it is complete, and frees it on the GPU.

    The gradients of several blocks add up there, in float32. `optimizer.step()` then clips them by their total norm or
    skips, as its options say, and uses them up. The optimizer's or the model's `zero_grad()` drops them.
    Sparse gradients, and those of parameters on the CPU, stay in `p.grad`.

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
        self.twins: Twins = optimizer._twins
        self.twins.require_whole_gradients()
        trainable = [param for param in params_of(optimizer.param_groups) if param.requires_grad]
        self.params = [twin.param for twin in self.twins.of(trainable, optimizer.param_groups)]
        self.has_gradients = self.is_finished = False
        self._lock = threading.Lock()  # autograd has a thread for each GPU

    @uncompiled
    def open(self) -> None:
        refusals.claim(self.params, self, "offload_gradients")
        guards.guard_clipping()
        guards.guard_zeroing()
        early.offloading.add(self.twins)
        for param in self.params:
            param.register_post_accumulate_grad_hook(self._move)

    @uncompiled
    def _move(self, param: Tensor) -> None:
        if param.grad is not None and not param.grad.is_sparse:
            with self._lock:
                self.has_gradients = True
                self.twins.take_gradient(param)

    @uncompiled
    def close(self) -> None:
        """Undoes whatever the block has set up, however far that came. It may be called again."""
        remove_accumulation_hooks(self.params, self._move)
        self.twins.release_gradients()
        if self.has_gradients and not self.is_finished:
            self.twins.note_failed_backward()
        refusals.release(self)
