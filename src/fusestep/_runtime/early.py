"""What is remembered of a step that was taken during `backward()`, until `step()` or `zero_grad()`."""

import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusestep._compiler.frontend.rule import Rule
from fusestep._native.interrupts import Uninterrupted
from fusestep._runtime.groups import Groups, name_among
from fusestep._runtime.options import PLAIN, StepOptions
from fusestep._runtime.planning import settings_of
from fusestep._torch_internals.optimizers import check_before_clipping

Freed = list[tuple[Tensor, torch.dtype, int]]  # parameters, and their gradients' dtypes and sparse dimensions


class Listener(Protocol):
    """What an optimizer tells of its `step()` and `zero_grad()`: an open block, its step, or a step that failed."""

    def confirm(self, options: StepOptions) -> None: ...

    def before_zeroing(self, set_to_none: bool) -> "Listener | None":
        """Returns the listener from now on."""


class EarlyStep:
    """A step that a block has taken, with the gradients that it freed and the hyperparameters that it used."""

    def __init__(self, rule: Rule, groups: Groups, freed: Freed, last: Listener | None) -> None:
        self.rule, self.groups, self.freed = rule, groups, freed
        self.stepped_before: set[int] = set()  # by earlier blocks, with no `step()` or `zero_grad()` since
        self.repeats = False  # whether one of those blocks stepped a parameter that another had stepped
        if isinstance(last, EarlyStep) and last in _unconfirmed:
            self.stepped_before = last.stepped_before | {id(param) for param, _, _ in last.freed}
            self.repeats = last.has_stepped_twice()
        self.numbers = self._numbers()
        self._at_end = weakref.finalize(self, _update_guards)
        _unconfirmed.add(self)
        _update_guards()

    def _end(self) -> None:
        _unconfirmed.discard(self)
        self._at_end()

    def _numbers(self) -> list[list[float]]:
        numbers = []
        for group in self.groups:
            rule = self.rule.of(group)
            count = len(rule.scalars) - len(rule.group_slots)  # the step itself changes state in the group
            numbers.append([x for x in settings_of(rule, group)[0][:count] if isinstance(x, float)])
        return numbers

    def has_stepped_twice(self) -> bool:
        return self.repeats or any(id(param) in self.stepped_before for param, _, _ in self.freed)

    def confirm(self, options: StepOptions) -> None:
        """Raises if the `step()` that follows the block was meant to do something else than the block did."""
        if self not in _unconfirmed:
            return
        self._end()
        again = next((param for param, _, _ in self.freed if param.grad is not None), None)
        if again is not None:
            name = name_among(again, self.groups)
            problem = f"{name} has a second gradient. If that is for a new step, call zero_grad() before its backward()"
        elif self.has_stepped_twice():
            problem = (
                "more: each block since the last step() was a whole step. To accumulate gradients, put the block "
                "around the last backward() alone"
            )
        elif options is not PLAIN:
            problem = "it could not unscale, clip or skip, as this call asks"
        elif self._numbers() != self.numbers:
            problem = "the hyperparameters have changed since. Set them before the block, or after step()"
        else:
            return
        raise RuntimeError(f"step_in_backward has taken this step already, and {problem}")

    def before_zeroing(self, set_to_none: bool) -> None:
        """Brings gradients back as zeros, if asked. A parameter that goes unused is stepped only if it has those."""
        self._end()
        for param, dtype, sparse_dim in () if set_to_none else self.freed:
            if param.grad is None:
                zeros = torch.zeros_like(param, dtype=dtype)
                param.grad = zeros.to_sparse(sparse_dim) if sparse_dim else zeros


_unconfirmed: weakref.WeakSet[EarlyStep] = weakref.WeakSet()
_guards: list[Callable[[], None]] = []  # each takes one off
_lock = threading.RLock()  # a step may be collected at any time


def has_unconfirmed_steps() -> bool:
    """Returns whether `require_not_freed` could raise."""
    return len(_unconfirmed) > 0


def require_not_freed(params: list[Tensor]) -> None:
    """Raises if a block has applied these parameters' gradients, since clipping them would do nothing."""
    for step in _unconfirmed:
        freed = {id(param) for param, _, _ in step.freed}
        if not freed.isdisjoint(map(id, params)) and all(param.grad is None for param, _, _ in step.freed):
            raise RuntimeError(
                "step_in_backward has applied and freed these gradients, so they cannot be clipped. Remove this call. "
                "To clip each tensor by its own norm, write step_in_backward(optimizer, max_tensor_norm=...)"
            )


def _update_guards() -> None:
    """Guards PyTorch's and accelerate's clipping just while a step is unconfirmed. They would find None, and pass."""
    with Uninterrupted(), _lock:
        is_needed = bool(list(_unconfirmed))  # its length still counts a step that is being collected
        if is_needed and not _guards:
            _guards.append(check_before_clipping(require_not_freed))
            if accelerate := sys.modules.get("accelerate.accelerator"):
                _guards.append(_guard_accelerator(accelerate.Accelerator))
        while _guards and not is_needed:
            _guards.pop()()


def _guard_accelerator(kind: Any) -> Callable[[], None]:
    """accelerate leaves out parameters that have no gradient, so the guard in PyTorch never sees them."""
    clip = kind.clip_grad_norm_

    @functools.wraps(clip)
    def clip_grad_norm_(self: Any, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and max_norm != math.inf:  # with which the Trainer only logs the norm
            require_not_freed(parameters := list(parameters))
        return clip(self, parameters, max_norm, *args, **kwargs)

    def take_off() -> None:
        if kind.clip_grad_norm_ is clip_grad_norm_:  # or other code has wrapped it since
            kind.clip_grad_norm_ = clip

    kind.clip_grad_norm_ = clip_grad_norm_
    return take_off
