"""What all of fusestep's optimizers share: the step and its extras, zeroing and loading."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep import _zeroing
from fusestep._step import checkpoints, pipeline, provisional
from fusestep._step.decision import NOTHING_TO_TELL, Outcome
from fusestep._step.request import Nonfinite, read_request
from fusestep._step.rule import Rule
from fusestep._torch_internals import hooked_on_demand, is_profiling, uncompiled

_EXTRAS = ("max_grad_norm", "norm_type", "nonfinite")


_T = TypeVar("_T")


class _Computed(Generic[_T]):
    """A property that a subclass or a trainer may shadow with an attribute of its own."""

    def __init__(self, getter: Callable[[Any], _T]) -> None:
        self.getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: Any, owner: type) -> _T:
        return self if instance is None else self.getter(instance)  # type: ignore[return-value]


class Base(Optimizer):
    """Goes before PyTorch's class among an optimizer's bases.

    Attributes:
        max_grad_norm: clip by the norm of all groups' gradients, inside the step. `p.grad` itself is not clipped.
            None turns clipping off, and `inf` only measures.
        norm_type: the order of that norm.
        nonfinite: what a NaN or infinite gradient does: "propagate" into the weights, "skip" the step, or "raise".
    """

    _rule: ClassVar[Rule]

    # No defaults on the class: a wrapper that subclasses it, as Lightning's does, would not look further.
    max_grad_norm: float | None
    norm_type: float
    nonfinite: Nonfinite
    _outcome: Outcome

    _claimed: set[Tensor] | None = None  # the parameters so far, while the constructor runs

    def _construct(self, arguments: dict[str, Any]) -> None:
        """Takes a constructor's `locals()`: keeps the extras, and hands the rest to PyTorch's constructor."""
        extras = {name: arguments[name] for name in _EXTRAS}
        read_request(**extras)
        vars(self).update(extras, _outcome=NOTHING_TO_TELL)
        self._claimed = set()
        super().__init__(**{name: arguments[name] for name in arguments.keys() - {"self", *_EXTRAS}})
        del self._claimed

    @_Computed
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, unscaled and before clipping. None if it was not measured."""
        return self._outcome.grad_norm()

    @_Computed
    def step_skipped(self) -> Tensor:
        """Whether the last step was skipped for a NaN or infinite gradient."""
        return self._outcome.skipped()

    @uncompiled
    @hooked_on_demand
    def step(self, closure: Callable[[], Any] | None = None, *, grad_norm: Tensor | float | None = None) -> Any:
        """Unscales, checks, clips and updates every parameter that has a gradient.

        Args:
            closure: runs first, with gradients enabled. Its result is returned.
            grad_norm: an unscaled norm to clip and skip by, in place of this optimizer's own.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._outcome = NOTHING_TO_TELL
        # A scaler sets the last two for the length of the step.
        request = read_request(
            self.max_grad_norm,
            self.norm_type,
            self.nonfinite,
            grad_norm,
            getattr(self, "grad_scale", None),
            getattr(self, "found_inf", None),
        )
        rule, groups, state = self._rule, self.param_groups, self.state
        for group in groups:
            if "max_grad_norm" in group or "norm_type" in group or "nonfinite" in group:
                self._warn_of_extras(group)
        mode = pipeline.likely_mode(request, groups)
        self._outcome = pipeline.step(rule, groups, state, pipeline.collect(rule, groups, state, mode), request, mode)
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # PyTorch would walk all earlier groups for each new one, which makes a constructor quadratic.
        groups = self.param_groups
        self.param_groups = groups[:1]
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = groups
        claimed = {p for group in groups for p in group["params"]} if self._claimed is None else self._claimed
        if not claimed.isdisjoint(param_group["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        claimed.update(param_group["params"])
        groups.append(param_group)
        self._warn_of_extras(param_group)

    def _warn_of_extras(self, group: dict[str, Any]) -> None:
        for name in _EXTRAS:
            if name in group and group[name] != getattr(self, name):
                warned = vars(self).setdefault("_warned_of", set())
                if name not in warned:
                    warned.add(name)
                    warnings.warn(
                        f"a parameter group has {name}={group[name]!r}, which is ignored: it belongs to the whole "
                        f"optimizer, whose value is {getattr(self, name)!r}. Set `optimizer.{name}`.",
                        stacklevel=2,
                    )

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

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's, with step counts where it would keep them, and without state that has not started."""
        with self.register_state_dict_post_hook(partial(checkpoints.as_in_pytorch, self._rule), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint of this optimizer, PyTorch's or ours. Keeps this one's choice of path and its extras."""
        with self.register_load_state_dict_pre_hook(checkpoints.keyed_by_parameter):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = super().__getstate__() | {name: getattr(self, name) for name in _EXTRAS}
        if provisional.pending:
            own["state"] = defaultdict(dict, provisional.started_only(self.state, self._rule.state))
        return own

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` ends here, between its hooks. Unpickling brings more, and code that resets state less.
        if state.keys() == {"state", "param_groups"} and len(state["param_groups"]) == len(self.param_groups):
            checkpoints.adopt(self._rule, state["param_groups"], state["state"], self.param_groups)
        super().__setstate__(state)
        vars(self).setdefault("_outcome", NOTHING_TO_TELL)
