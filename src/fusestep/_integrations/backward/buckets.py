"""Gathers gradients as they arrive, and steps them a bucket at a time, so that small tensors stay cheap."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fusestep._integrations.backward.spent import Marks
from fusestep._ops.clipping import clip_grad_norm_
from fusestep._runtime import group_state, records
from fusestep._runtime.early import Freed
from fusestep._runtime.failed_steps import writes_to
from fusestep._runtime.groups import Groups, name_of, params_of
from fusestep._runtime.options import PLAIN
from fusestep._runtime.planning import plan_step
from fusestep._runtime.step import step
from fusestep._torch_internals.modes import mapped_over_tensors, uncompiled
from fusestep._torch_internals.tensors import shares_storage
from fusestep.optim._base import Base

# On a CPU a bucket's gradients should still be in cache. Elsewhere it should make a launch worthwhile.
CPU_BYTES, DEVICE_BYTES = 4 << 20, 32 << 20


class Buckets:
    """The progress of one step."""

    def __init__(self, optimizer: Base, max_tensor_norm: float | None, updated: list[Tensor]) -> None:
        """`updated` has the parameters that took this step in an attempt that failed."""
        self.optimizer, self.max_tensor_norm = optimizer, max_tensor_norm
        self.updated = {id(param): param for param in updated}
        self._is_complete = False
        self.params = params_of(optimizer.param_groups)
        self.freed: Freed = []
        self._has_advanced = False  # the state in the groups, which changes once in a step
        self.has_gradients = False  # whether any has come from a `backward()` in the block
        self._marks: Marks | None = None  # while `backward()` runs
        self._held: list[tuple[Tensor, Tensor]] = []  # parameters and their gradients; they are the last in `freed`
        self._held_groups: Groups | None = None  # the hyperparameters to step them with
        self._group_of = {id(p): index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
        self._arrived: set[int] = set()
        self._twice = {key for key, count in Counter(map(id, self.params)).items() if count > 1}
        self._waiting: dict[Any, list[Tensor]] = defaultdict(list)  # for each stream, which alone may read them
        self._bytes: dict[Any, int] = defaultdict(int)
        self._lock = threading.Lock()  # autograd has a thread for each GPU

    def name_of(self, param: Tensor) -> str:
        return name_of(param, self.optimizer.param_groups, self._group_of[id(param)])

    def start_marking(self) -> None:
        """Makes reading an updated parameter an error, until `stop_marking`."""
        self._marks = Marks(self.name_of)
        self._marks.add([param for param, _, _ in self.freed])

    def stop_marking(self) -> None:
        if self._marks:
            self._marks.clear()
        self._marks = None

    @uncompiled
    def add(self, param: Tensor) -> None:
        """Autograd's hook: puts a parameter whose gradient has arrived into a bucket, and steps a full bucket."""
        with self._lock:
            if id(param) in self._arrived:
                raise RuntimeError(
                    f"step_in_backward got a second gradient for {self.name_of(param)}, whose step has been taken. Add "
                    "the losses, or call backward() for all but the last before the block. Under activation "
                    "checkpointing, pass use_reentrant=False"
                )
            if (grad := param.grad) is None:
                return
            self.has_gradients = True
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
                self.step(self._waiting.pop(stream))

    def step_the_waiting(self) -> None:
        """Steps the buckets that are not full. `backward()` has ended, so the caller's streams may read them."""
        waiting = [param for params in self._waiting.values() for param in params]
        self._waiting.clear()
        self._bytes.clear()
        self.step(waiting)

    def hold_the_rest(self) -> None:
        """Takes away the gradients that are yet to be stepped, and copies the hyperparameters.

        To the code that follows `backward()`, such a parameter then looks like one that has been stepped.
        """
        rest = list({id(param): param for param in self._rest()}.values())
        if rest and self._held_groups is None:
            self._held_groups = list(map(_copied, self.optimizer.param_groups))
        for param in rest:
            self._held.append((param, self._take_gradient(param)))

    def give_back(self) -> None:
        """Returns the held gradients to their parameters."""
        while self._held:
            param, grad = self._held.pop()
            param.grad = grad if param.grad is None else param.grad + grad
            self.freed.pop()

    def step_the_rest(self) -> None:
        """Steps the parameters that had to wait, and those whose only gradient is from before the block."""
        self.give_back()
        rest, groups, self._held_groups = self._rest(), self._held_groups, None
        self._arrived.update(map(id, rest))
        self.step(rest, groups)
        if self.freed and self.optimizer._rule.group_slots and not self._has_advanced:
            self._has_advanced = True
            group_state.advance(self.optimizer._rule, self.optimizer.param_groups)
        self._is_complete = bool(self.freed)

    def is_partly_done(self) -> bool:
        return bool(self.updated) and not self._is_complete

    def _rest(self) -> list[Tensor]:
        return [param for param in self.params if id(param) not in self._arrived and param.grad is not None]

    def _take_gradient(self, param: Any) -> Tensor:
        grad: Tensor = param.grad
        self.freed.append((param, grad.dtype, grad.sparse_dim() if grad.is_sparse else 0))
        param.grad = None
        return grad

    def step(self, params: list[Tensor], groups: Groups | None = None) -> None:
        """Updates one bucket, and frees its gradients."""
        optimizer = self.optimizer
        rule, groups, state = optimizer._rule, groups or optimizer.param_groups, optimizer.state
        due = [param for param in params if id(param) not in self.updated]
        if self.max_tensor_norm is not None:
            for param in due:
                _clip(param, self.max_tensor_norm)
        counters = optimizer._hidden.counters
        plan = plan_step(rule, groups, state, optimizer._step_options, chosen=self._by_group(due), counters=counters)
        writes = list(map(writes_to, due))
        try:
            optimizer._step_result = step(plan, PLAIN, groups, state, counters)
        finally:  # a matrix function may fail after a part of the bucket
            pairs = zip(due, writes, strict=True)
            self.updated |= {id(param): param for param, before in pairs if writes_to(param) != before}
        records.report(plan, optimizer, is_new_call=not self.freed)
        del plan  # it holds the gradients' memory
        for param in params:
            if param.grad is not None:
                self._take_gradient(param)
        if self._marks:
            self._marks.add(params)

    def _by_group(self, params: Iterable[Tensor]) -> dict[int, list[Tensor]]:
        chosen: dict[int, list[Tensor]] = defaultdict(list)
        for param in params:
            chosen[self._group_of[id(param)]].append(param)
        return chosen


def _clip(param: Tensor, max_norm: float) -> None:
    # Autograd may have handed over memory that the rest of `backward()` has yet to read.
    if param.grad is not None and (param.grad.is_sparse or shares_storage(param.grad)):
        param.grad = param.grad.clone()
    clip_grad_norm_(param, max_norm)


def _copied(group: dict[str, Any]) -> dict[str, Any]:
    """Copies a group's hyperparameters, those in tensors too, which schedulers change in place."""
    settings = mapped_over_tensors(lambda x: x.detach().clone() if x.numel() == 1 else x, group | {"params": None})
    return {**settings, "params": group["params"]}
