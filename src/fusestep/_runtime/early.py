"""What is remembered of gradients that left `p.grad` during `backward()`, until `step()` or `zero_grad()`."""

import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from fusestep._compiler.frontend.rule import Rule
from fusestep._runtime.groups import Groups, name_among
from fusestep._runtime.offload.twins import Twins
from fusestep._runtime.options import PLAIN, StepOptions
from fusestep._runtime.planning import settings_of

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
        _unconfirmed.add(self)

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
        _unconfirmed.discard(self)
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
        _unconfirmed.discard(self)
        for param, dtype, sparse_dim in () if set_to_none else self.freed:
            if param.grad is None:
                zeros = torch.zeros_like(param, dtype=dtype)
                param.grad = zeros.to_sparse(sparse_dim) if sparse_dim else zeros


_unconfirmed: weakref.WeakSet[EarlyStep] = weakref.WeakSet()
offloading: weakref.WeakSet[Twins] = weakref.WeakSet()  # those that `offload_gradients` has been used with


def has_unconfirmed_steps() -> bool:
    """Returns whether `require_not_freed` could raise."""
    return len(_unconfirmed) + len(offloading) > 0


def reset_offloaded(params: Iterable[Tensor], set_to_none: bool) -> None:
    """Does `zero_grad` for those of these parameters' gradients that `offload_gradients` has moved."""
    identities = set(map(id, params))
    for twins in offloading:
        twins.zero_grad(set_to_none, identities)


def require_not_freed(params: list[Tensor]) -> None:
    """Raises if a block has applied or moved these parameters' gradients, since clipping them would do nothing."""
    for twins in offloading:
        if not {id(twin.param) for twin in twins.holding()}.isdisjoint(map(id, params)):
            raise RuntimeError(
                "offload_gradients has moved these gradients to the host, where only the step can clip them. Remove "
                "this call, and set optimizer.max_grad_norm. In Trainer or Lightning, use fusestep.take_over"
            )
    for step in _unconfirmed:
        freed = {id(param) for param, _, _ in step.freed}
        if not freed.isdisjoint(map(id, params)) and all(param.grad is None for param, _, _ in step.freed):
            raise RuntimeError(
                "step_in_backward has applied and freed these gradients, so they cannot be clipped. Remove this call. "
                "To clip each tensor by its own norm, write step_in_backward(optimizer, max_tensor_norm=...)"
            )
