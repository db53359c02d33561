"""Gathers gradients as they arrive, and steps them a bucket at a time, so that small tensors stay cheap."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fusestep._runtime.early import Freed
from fusestep._runtime.groups import name_of, params_of
from fusestep._runtime.options import PLAIN
from fusestep._runtime.planning import plan_step
from fusestep._runtime.step import step
from fusestep._torch_internals import shares_storage, uncompiled
from fusestep.optim._base import Base

# On a CPU a bucket's gradients should still be in cache. Elsewhere it should make a launch worthwhile.
CPU_BYTES, DEVICE_BYTES = 4 << 20, 32 << 20


class Buckets:
    """The progress of one step."""

    def __init__(self, optimizer: Base) -> None:
        self.optimizer = optimizer
        self.params = params_of(optimizer.param_groups)
        self.freed: Freed = []
        self.mark: Callable[[list[Tensor]], None] | None = None  # is told of each update while `backward()` runs
        self._group_of = {id(p): index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._arrived: set[int] = set()
        self._twice = {key for key, count in Counter(map(id, self.params)).items() if count > 1}
        self._waiting: dict[Any, list[Tensor]] = defaultdict(list)  # for each stream, which alone may read them
        self._bytes: dict[Any, int] = defaultdict(int)
        self._lock = threading.Lock()  # autograd has a thread for each GPU

    def name_of(self, param: Tensor) -> str:
        return name_of(param, self.optimizer.param_groups, self._group_of[id(param)])

    @uncompiled
    def add(self, param: Tensor) -> None:
        with self._lock:
            if id(param) in self._arrived:
                raise RuntimeError(
                    f"step_in_backward got a second gradient for {self.name_of(param)}, whose step has been taken. Add "
                    "the losses, or call backward() for all but the last before the block. Under activation "
                    "checkpointing, pass use_reentrant=False"
                )
            if (grad := param.grad) is None:
                return
            # Another tensor over the same memory may be one that backward() has yet to read, unseen by autograd.
            # So this one waits for the end of the block, and until then more gradients may add up.
            if id(param) in self._twice or shares_storage(param):
                return
            self._arrived.add(id(param))
            stream = None if param.is_cpu or param.is_meta else torch.accelerator.current_stream(param.device)
            self._waiting[stream].append(param)
            self._bytes[stream] += grad.numel() * grad.itemsize
            if self._bytes[stream] >= (CPU_BYTES if stream is None else DEVICE_BYTES):
                del self._bytes[stream]
                self._step(self._waiting.pop(stream))

    def step_the_waiting(self) -> None:
        """After `backward()`, which has made the caller's streams wait for all others."""
        waiting = [param for params in self._waiting.values() for param in params]
        self.mark = None
        self._waiting.clear()
        self._bytes.clear()
        self._step(waiting)

    def step_the_rest(self) -> None:
        """Those that had to wait, and those that have a gradient from before the block only."""
        self.mark = None
        self._step([param for param in self.params if param.grad is not None and id(param) not in self._arrived])

    def _step(self, params: list[Tensor]) -> None:
        optimizer = self.optimizer
        rule, groups, state = optimizer._rule, optimizer.param_groups, optimizer.state
        plan = plan_step(rule, groups, state, optimizer._step_options, chosen=self._by_group(params))
        optimizer._step_result = step(plan, PLAIN, groups, state)
        del plan  # it holds the gradients' memory
        for param in params:
            if (grad := param.grad) is not None:
                self.freed.append((param, grad.dtype, grad.sparse_dim()))
                param.grad = None
        if self.mark:
            self.mark(params)

    def _by_group(self, params: Iterable[Tensor]) -> dict[int, list[Tensor]]:
        chosen: dict[int, list[Tensor]] = defaultdict(list)
        for param in params:
            chosen[self._group_of[id(param)]].append(param)
        return chosen
