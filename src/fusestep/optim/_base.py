"""What all of fusestep's optimizers share: the step and its extras, zeroing and loading."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep._ops import zeroing
from fusestep._runtime import checkpoints, collecting, pipeline, provisional
from fusestep._runtime.checks import params_of
from fusestep._runtime.decision import NOTHING_TO_TELL, Outcome
from fusestep._runtime.early import EarlyStep
from fusestep._runtime.request import EXTRAS, Nonfinite, check_extras, read_request
from fusestep._runtime.rule import Rule
from fusestep._runtime.state import Slot
from fusestep._runtime.storage import Precision
from fusestep._torch_internals import hooked_on_demand, is_profiling, leave_overflows_to, uncompiled
from fusestep.optim import _constructor
from fusestep.optim._attributes import Computed, Extra


def refusing_sparse(message: str) -> Any:
    return staticmethod(lambda group: message)


class Base(Optimizer):
    """The base of fusestep's optimizers, and of yours. A subclass declares two things:

    - `state_slots`, a dict from each key of its state to a `rules.PerElement` or a `rules.Scalar`.
    - `update_rule(param, grad, state, *, hyperparameters...)`, a static method that assigns to `state` and returns the
      new parameter. Its keyword parameters and their defaults become the constructor's.

    Every constructor also takes these extras, which become attributes.

    Attributes:
        max_grad_norm: clip by the norm of all groups' gradients, inside the step. `p.grad` itself is not clipped.
            None turns clipping off, and `inf` only measures.
        norm_type: the order of that norm.
        nonfinite: what a NaN or infinite gradient does: "propagate" into the weights, "skip" the step, or "raise".
        precision: how 16-bit parameters and their state are stored. None is as in PyTorch. "full" keeps float32
            state, and the bits that each weight lacks. "stochastic" rounds bfloat16 without bias.
    """

    state_slots: ClassVar[Mapping[str, Slot]] = {}
    update_rule: ClassVar[Any]

    _rule: ClassVar[Rule]
    _sparse_refusal: ClassVar[Any] = staticmethod(lambda group: None)

    max_grad_norm = Extra[float | None]()
    norm_type = Extra[float]()
    nonfinite = Extra[Nonfinite]()
    precision = Extra[Precision]()

    # No defaults on the class: a wrapper that subclasses it, as Lightning's does, would not look further.
    _extras: dict[str, Any]
    _outcome: Outcome

    _early_step: EarlyStep | None = None
    _claimed: set[Tensor] | None = None  # the parameters so far, while the constructor runs

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._declare()

    @classmethod
    def _declare(cls) -> None:
        """Follows `update_rule` and `state_slots`, which may come from a mixin, or be assigned later in a notebook."""
        known = hasattr(cls, "_rule") and (cls._rule.function, cls._rule.state)
        if hasattr(cls, "update_rule") and known != (cls.update_rule, cls.state_slots):
            cls._rule = Rule(cls.update_rule, cls.state_slots, cls._sparse_refusal)
            if cls.__init__ is Base.__init__ or hasattr(cls.__init__, "__signature__"):
                cls.__init__ = _constructor.showing(_constructor.signature_of(cls._rule), Base.__init__)  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes `params`, the rule's hyperparameters, PyTorch's flags for a path, and the extras."""
        self._declare()
        if not hasattr(self, "_rule"):
            raise TypeError(f"{type(self).__name__} has no update_rule: subclass Base and define one")
        arguments = _constructor.arguments_of(self._rule, type(self).__name__, args, kwargs)
        self._rule.settings(arguments)
        if isinstance(lr := arguments.get("lr"), int | float) and lr < 0:  # as in PyTorch, only a group's may be
            raise ValueError(f"lr must not be negative, but is {lr}")
        for key, slot in self._rule.state.items():
            if isinstance(slot.first, str) and slot.first not in arguments:
                raise ValueError(f"the state {key!r} is to start at {slot.first!r}, which is not a hyperparameter")
        self._construct(arguments, lambda params, **defaults: Optimizer.__init__(self, params, defaults))
        collecting.checked_settings(self._rule, self.param_groups, self.precision)
        if arguments["fused"]:
            leave_overflows_to(self)

    def _construct(self, arguments: dict[str, Any], constructor: Callable[..., None] | None = None) -> None:
        """Takes a constructor's `locals()`: keeps the extras, and hands the rest to PyTorch's constructor."""
        extras = {name: arguments[name] for name in EXTRAS}
        check_extras(extras)
        vars(self).update(_extras=extras, _outcome=NOTHING_TO_TELL)
        self._claimed = set()
        others = {name: value for name, value in arguments.items() if name != "self" and name not in EXTRAS}
        (constructor or super().__init__)(**others)
        del self._claimed
        collecting.check_storage(self.precision, self.param_groups)

    @Computed
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, unscaled and before clipping. None if it was not measured."""
        return self._outcome.grad_norm()

    @Computed
    def step_skipped(self) -> Tensor:
        """Whether the last step was skipped for a NaN or infinite gradient."""
        return self._outcome.skipped()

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
        self._outcome, extras = NOTHING_TO_TELL, self._extras
        # A scaler sets the last two for the length of the step.
        request = read_request(
            extras["max_grad_norm"],
            extras["norm_type"],
            extras["nonfinite"],
            grad_norm,
            getattr(self, "grad_scale", None),
            getattr(self, "found_inf", None),
        )
        if self._early_step:
            self._early_step.confirm(request)
        rule, groups, state = self._rule, self.param_groups, self.state
        for group in groups:
            if "max_grad_norm" in group or "norm_type" in group or "nonfinite" in group or "precision" in group:
                self._warn_of_extras(group)
        mode = collecting.likely_mode(request, groups)
        batches = collecting.collect(rule, groups, state, mode, extras["precision"])
        self._outcome = pipeline.step(rule, groups, state, batches, request, mode)
        return loss

    def _init_group(self, *args: Any, **kwargs: Any) -> Any:
        """Only PyTorch's own step calls this. Code that took hold of that before `convert` would ignore the extras."""
        if self._extras != EXTRAS:
            raise RuntimeError(
                "PyTorch's own step was called, which would ignore max_grad_norm, nonfinite and precision. If a "
                "wrapper kept `optimizer.step` from before fusestep.convert, convert before that wrapper gets it"
            )
        return super()._init_group(*args, **kwargs)  # type: ignore[misc]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # PyTorch would walk all earlier groups for each new one, which makes a constructor quadratic.
        groups = self.param_groups
        self.param_groups = groups[:1]
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = groups
        claimed = set(params_of(groups)) if self._claimed is None else self._claimed
        if not claimed.isdisjoint(param_group["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        claimed.update(param_group["params"])
        groups.append(param_group)
        self._warn_of_extras(param_group)

    def _warn_of_extras(self, group: dict[str, Any]) -> None:
        if not hasattr(type(self), "max_grad_norm"):  # under `patch()`, where the names mean nothing
            return
        for name in EXTRAS:
            if name in group and group[name] != self._extras[name]:
                warned = vars(self).setdefault("_warned_of", set())
                if name not in warned:
                    warned.add(name)
                    warnings.warn(
                        f"a parameter group has {name}={group[name]!r}, which is ignored: it belongs to the whole "
                        f"optimizer, whose value is {self._extras[name]!r}. Set `optimizer.{name}`.",
                        stacklevel=2,
                    )

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Frees the gradients, or zeroes them in place, as `fusestep.zero_grad` does."""
        if early_step := self._early_step:
            self._early_step = None
            if not set_to_none:
                early_step.restore_gradients()
        params = params_of(self.param_groups)
        if is_profiling():
            with torch.profiler.record_function(f"Optimizer.zero_grad#{type(self).__name__}.zero_grad"):
                zeroing.reset(params, set_to_none)
        else:
            zeroing.reset(params, set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's, with step counts where it would keep them, and without state that has not started."""
        with self.register_state_dict_post_hook(partial(checkpoints.as_in_pytorch, self._rule), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint of this optimizer, PyTorch's or ours. Keeps this one's choice of path and its extras.

        If loading fails, the optimizer stays as it was.
        """
        with (
            checkpoints.restoring_on_error(self),
            self.register_load_state_dict_pre_hook(checkpoints.keyed_by_parameter),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = super().__getstate__() | {"_extras": dict(self._extras)}
        if provisional.pending:
            own["state"] = defaultdict(dict, provisional.started_only(self.state))
        return own

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` ends here, between its hooks. Unpickling brings more, and code that resets state less.
        if state.keys() == {"state", "param_groups"} and len(state["param_groups"]) == len(self.param_groups):
            checkpoints.adopt(
                self._rule, state["param_groups"], state["state"], self.param_groups, self._extras["precision"]
            )
        super().__setstate__(state)
        vars(self).setdefault("_outcome", NOTHING_TO_TELL)
