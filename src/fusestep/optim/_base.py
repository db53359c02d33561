"""What all of fusestep's optimizers share: the step, zeroing and loading."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep import _zeroing
from fusestep._step import checkpoints, pipeline
from fusestep._step.rule import Rule
from fusestep._torch_internals import has_step_hooks, is_profiling, uncompiled

_Step = TypeVar("_Step", bound=Callable[..., Any])


def _hooked_on_demand(step: _Step) -> _Step:
    """Enters PyTorch's wrapper for hooks and profiling only when needed: it costs as much as a small step."""
    hooked = Optimizer.profile_hook_step(step)

    @wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # PyTorch wraps a subclass's own `step` and marks it True. The hooks have then run already.
        if (has_step_hooks(self) or is_profiling()) and getattr(type(self).step, "hooked", None) is not True:
            return hooked(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper.hooked = "on demand"  # type: ignore[attr-defined]
    return cast(_Step, wrapper)


class Base(Optimizer):
    """Goes before PyTorch's class among an optimizer's bases, which then supplies the constructor."""

    _rule: ClassVar[Rule]

    @uncompiled
    @_hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Returns the result of `closure`, which runs first."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        rule, groups, state = self._rule, self.param_groups, self.state
        # `GradScaler` sets these two for the length of the step.
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        pipeline.step(rule, groups, state, pipeline.collect(rule, groups, state), *scaling)
        return loss

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Frees the gradients, or zeroes them in place, as `fusestep.zero_grad` does."""
        params: list[Tensor] = []
        for group in self.param_groups:
            params += group["params"]
        if is_profiling():
            with torch.profiler.record_function(f"Optimizer.zero_grad#{type(self).__name__}.zero_grad"):
                _zeroing.reset(params, set_to_none)
        else:
            _zeroing.reset(params, set_to_none)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` ends here, between its hooks, and brings no defaults. Unpickling does.
        is_loading = "param_groups" in self.__dict__ and "defaults" not in state
        if is_loading:
            checkpoints.adopt(self._rule, state["param_groups"], state["state"], self.param_groups)
        super().__setstate__(state)
        for group in self.param_groups:
            for key, default in self.defaults.items():  # an old checkpoint lacks the newer options
                group.setdefault(key, default)
