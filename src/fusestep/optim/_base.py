"""What all of fusestep's optimizers share: the step and its step options, zeroing and loading."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from inspect import Signature
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.frontend.rule_by_group import RuleByGroup
from fusestep._compiler.frontend.slots import FROM_PARAM, PerElement, PerGroup, Slot
from fusestep._compiler.passes.precision import Precision
from fusestep._compiler.passes.state_bits import StateBits
from fusestep._native.interrupts import Uninterrupted
from fusestep._ops import zeroing
from fusestep._runtime import group_state, records, totals
from fusestep._runtime.distributed.sharding import Flattened
from fusestep._runtime.early import Listener
from fusestep._runtime.failed_steps import FailedStep
from fusestep._runtime.groups import params_of
from fusestep._runtime.measuring import NO_RESULT, StepResult
from fusestep._runtime.offload.copies import Copies
from fusestep._runtime.offload.twins import Twins
from fusestep._runtime.options import (
    AS_ADOPTED,
    DEFAULT_OPTIONS,
    Nonfinite,
    StepOptions,
    check_options,
    read_options,
    without_auto_bits,
)
from fusestep._runtime.planning import checked_settings, plan_step, settings_of
from fusestep._runtime.state import conversion, loading, migrations, saving
from fusestep._runtime.state.storage import IGNORES_GROUPS, Storage, checked_storages, storage_of
from fusestep._runtime.state.store import Hidden, Store, asked_in
from fusestep._runtime.step import step as run_step
from fusestep._torch_internals.checkpoints import metadata_of
from fusestep._torch_internals.modes import uncompiled
from fusestep._torch_internals.optimizers import ScalerStepListener, hooked_on_demand, is_profiling, leave_overflows_to
from fusestep.optim import _constructor
from fusestep.optim._attributes import Computed, Option, StorageOption
from fusestep.optim._offload import move_all_state, on_twins
from fusestep.optim._scaler_skips import AwaitedStep, await_step

_OPTION_NAMES = tuple(DEFAULT_OPTIONS)
_NOT_FOR_GROUPS = tuple(name for name in DEFAULT_OPTIONS if name not in Storage._fields)


def refusing_sparse(message: str) -> Any:
    return staticmethod(lambda group: message)


class Base(Optimizer):
    """The base of fusestep's optimizers, and of yours. A subclass declares two things:

    - `state_slots`, a dict from each key of its state to its kind, such as `rules.PerElement` or `rules.Scalar`.
    - `update_rule(param, grad, state, *, hyperparameters...)`, a static method that assigns to `state` and returns the
      new parameter. Its keyword parameters and their defaults become the constructor's.

    Every constructor also takes the step options, which are listed under Attributes and can be assigned between steps.
    A parameter group may have its own `precision`, `state_bits` and `lazy`.
    In the built-in optimizers' algorithms, state starts at zero, and flags that are not shown have their defaults.

    Keyword Args:
        params (Iterable): the tensors to optimize, or dicts that each have `"params"` and a group's own options.
        maximize (bool): negates the gradient, to maximize the objective.
        foreach (bool | None): False steps one tensor at a time, with PyTorch operations, unless `fused` is True.
        fused (bool | None): False steps with PyTorch operations in place of kernels, which are the default.
        capturable (bool): pass True if a CUDA graph is to capture the step. It has no effect on a CPU.
        differentiable (bool): steps with operations that autograd can follow.

    Attributes:
        max_grad_norm: clips the gradients to this total norm, over all groups, inside the step. `p.grad` itself is
            not clipped. None turns clipping off, and `inf` only measures the norm.
        norm_type: the order of that norm.
        nonfinite: what a NaN or infinite gradient does: "propagate" into the weights, "skip" the step, or "raise".
        precision: how 16-bit parameters and their state are stored. "auto" takes the least memory in which the rule
            trains as it does in float32. "full" keeps float32 state, and the bits that each weight lacks.
            "stochastic" rounds both to 16 bits without bias. None rounds to nearest, as PyTorch does.
        state_bits: keeps the state of tensors with at least 4,096 elements in 16 or 8 bits, rounded at random. None
            keeps it at full size. So does "auto", unless you load a checkpoint that has small state.
        lazy: a sparse gradient moves only its own rows and their state. Other rows neither decay nor follow momentum.
        offload: keeps the state of a GPU's parameters in host memory, where the CPU steps it.
    """

    state_slots: ClassVar[Mapping[str, Slot | PerGroup]] = {}
    update_rule: Any  # to pyright, a method cannot override a ClassVar

    _rule: Rule  # the class's, except in `Combined`
    _sparse_error: ClassVar[Any] = staticmethod(lambda group: None)
    _default_options: ClassVar[Mapping[str, Any]] = {}  # those step options whose defaults differ
    _peak_lr_key: ClassVar[str | None] = None  # a hyperparameter that is `lr` unless it is given
    _is_always_lazy: ClassVar[bool] = False
    _differs_from_pytorch: ClassVar[Any] = staticmethod(lambda group: False)  # in more than rounding

    max_grad_norm = Option[float | None]()
    norm_type = Option[float]()
    nonfinite = Option[Nonfinite]()
    precision = StorageOption[Precision]()
    state_bits = StorageOption[StateBits]()
    lazy = StorageOption[bool]()
    offload = StorageOption[bool]()

    # No defaults on the class: a wrapper that subclasses it, as Lightning's does, would not look further.
    _step_options: dict[str, Any]
    _hidden: Hidden
    _step_result: StepResult | AwaitedStep

    _step_supports_amp_scaling: Any = ScalerStepListener(await_step)

    _early_step: Listener | None = None
    _claimed: set[Tensor] | None = None  # the parameters so far, while the constructor runs

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._declare()

    @classmethod
    def _declare(cls) -> None:
        """Follows `update_rule` and `state_slots`, which may come from a mixin, or be assigned later in a notebook."""
        known = hasattr(cls, "_rule") and (cls._rule.function, cls._rule.declared)
        if hasattr(cls, "update_rule") and known != (cls.update_rule, cls.state_slots):
            rule = Rule(cls.update_rule, cls.state_slots, cls._sparse_error, cls._is_always_lazy)
            _constructor.check_declaration(rule)
            if theirs := _constructor.counterpart_of(cls):
                rule.pytorch_class = lambda group: None if cls._differs_from_pytorch(group) else theirs
            cls._rule = rule
            if cls.__init__ is Base.__init__ or _constructor.is_generated(cls.__init__):
                cls.__init__ = _constructor.with_signature(cls._signature(), Base.__init__)  # type: ignore[method-assign]

    @classmethod
    def _signature(cls) -> Signature:
        return _constructor.signature_of(cls._rule, cls._default_options)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes `params`, the rule's hyperparameters, flags such as `foreach` and `fused`, and the step options."""
        self._declare()
        if not hasattr(self, "_rule"):
            raise TypeError(f"{type(self).__name__} has no update_rule: subclass Base and define one")
        arguments = _constructor.arguments_of(self._signature(), type(self).__name__, args, kwargs)
        if isinstance(lr := arguments.get("lr"), int | float) and lr < 0:  # as in PyTorch, only a group's may be
            raise ValueError(f"lr must not be negative, but is {lr}")
        if self._peak_lr_key and arguments[self._peak_lr_key] is None:
            arguments[self._peak_lr_key] = float(arguments["lr"])
        for key, slot in self._rule.declared.items():
            is_copy = slot.first == FROM_PARAM and isinstance(slot, PerElement)
            if isinstance(slot.first, str) and slot.first not in arguments and not is_copy:
                raise ValueError(f"the state {key!r} is to start at {slot.first!r}, which is not a hyperparameter")
        check_options(options := {name: arguments.pop(name) for name in DEFAULT_OPTIONS})
        settings_of(self._rule, arguments | group_state.first_values(self._rule, arguments))
        self._construct(arguments | {"options": options}, lambda params, **rest: Optimizer.__init__(self, params, rest))
        checked_settings(self._rule, self.param_groups, self._step_options)
        if arguments["fused"]:
            leave_overflows_to(self)

    def _construct(self, arguments: dict[str, Any], constructor: Callable[..., None] | None = None) -> None:
        """Takes a constructor's `locals()`: keeps the step options, and hands the rest to PyTorch's constructor."""
        check_options(options := _constructor.with_defaults(type(self), arguments["options"]))
        hidden = Hidden(asked_in(options))
        options = AS_ADOPTED | without_auto_bits(options)
        vars(self).update(_step_options=options, _step_result=NO_RESULT, _hidden=hidden)
        self._claimed = set()
        others = {name: value for name, value in arguments.items() if name not in ("self", "options")}
        (constructor or super().__init__)(**others)
        del self._claimed
        conversion.remember(self._store(), checked_storages(self.param_groups, self._step_options))

    def _store(self) -> Store:
        return Store(self._rule, self.param_groups, self.state, self._step_options, self._hidden)

    def _set_option(self, name: str, value: Any) -> None:
        """Sets a step option, and converts or moves the state if that depends on it."""
        if name in Storage._fields:
            conversion.assign(self._store(), without_auto_bits({name: value}))
            if value == "auto":
                self._hidden.asked.discard(name)
            return
        with Uninterrupted():
            if name == "offload" and value != self._step_options[name]:
                move_all_state(self.param_groups, self.state, self._twins, value)
            self._step_options[name] = value

    def _has_options(self) -> bool:
        """Returns whether its step differs from that of the optimizer that it has adopted."""
        has_more = bool(self._hidden.storages) or "_is_part" in vars(self)
        return has_more or any(self._step_options[name] != x for name, x in AS_ADOPTED.items())

    @Computed
    def _twins(self) -> Twins:
        return self._hidden.twins

    @Computed
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, unscaled and before clipping. None if it was not measured."""
        return self._step_result.grad_norm()

    @Computed
    def step_skipped(self) -> Tensor:
        """Whether the last step was skipped for a NaN or infinite gradient."""
        return self._step_result.skipped()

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
        self._step_result, chosen = NO_RESULT, self._step_options
        # A scaler sets the last two for the length of the step.
        options = read_options(
            chosen["max_grad_norm"],
            chosen["norm_type"],
            chosen["nonfinite"],
            grad_norm,
            getattr(self, "grad_scale", None),
            getattr(self, "found_inf", None),
        )
        if self._early_step:
            self._early_step.confirm(options)
        self._follow_groups()
        if chosen["offload"]:
            self._update_on_host(options)
        else:
            self._update(options)
        return loss

    def _update_on_host(self, options: StepOptions, includes_idle: bool = False) -> None:
        listener = self._early_step
        try:
            with on_twins(self, options, self._has_full_precision, includes_idle) as copies:
                self._update(options, copies)
        finally:
            if self._early_step is not listener:  # the step has failed, and has noted the stand-ins
                self._early_step = FailedStep(self.param_groups)

    def _parameter_tables(self) -> list[dict[Any, Any]]:
        """Returns the dicts whose keys are parameters."""
        return [self.state, self._hidden.counters]

    def _has_full_precision(self, group: dict[str, Any]) -> bool:
        return storage_of(group, self._step_options).precision == "full"

    def _update(self, options: StepOptions, copies: Copies | None = None) -> None:
        groups, hidden, chosen = self.param_groups, self._hidden, self._step_options
        while True:  # a second time if the model has been cast
            plan = plan_step(self._rule, groups, self.state, chosen, options.passes, None, False, hidden.counters)
            dtypes = plan.gradient_dtypes
            if dtypes == hidden.gradient_dtypes or not conversion.follow_cast(self._store(), dtypes):
                break
        rule = None if self._early_step and not plan.size else self._rule  # or `backward()` has taken this step
        if rule and rule.group_slots:
            self._check_groups()
        if isinstance(rule, RuleByGroup) and (plan.scheduled_devices or plan.flagged_count or rule.group_slots):
            totals.refuse_sharing(rule, groups)
        try:
            self._step_result = run_step(plan, options, groups, self.state, hidden.counters, rule, copies)
        except Flattened as error:
            self._step_flattened(error)
        except BaseException:
            if plan.is_half_done:
                self._early_step = FailedStep(groups)
            raise
        if records.listeners:
            records.report(plan, self)

    def _step_flattened(self, refusal: Flattened) -> None:
        """Steps parameters that an engine has flattened, though the rule needs their shapes."""
        raise refusal

    def _follow_groups(self) -> None:
        """Acts on the step options that groups have, which users may have edited."""
        for group in self.param_groups:
            if self._hidden.storages or not group.keys().isdisjoint(_OPTION_NAMES):
                break
        else:
            return
        if IGNORES_GROUPS not in self._step_options:
            conversion.follow_groups(self._store())
            for group in self.param_groups:
                self._warn_of_options(group)

    def _check_groups(self) -> None:
        """Raises if an optimizer that keeps state in its groups must not step now."""

    def _method_of(self, group: Mapping[str, Any]) -> str:
        """Returns what `explain` calls a group's update, in an optimizer that has several."""
        return ""

    def _translate(self, group: dict[str, Any], states: dict[Any, Any]) -> None:
        """Gives a loaded group and its state this optimizer's keys and shapes. Another package may have saved them."""
        states.update({p: self._translate_state(dict(states[p]), p) for p in group["params"] if p in states})

    @staticmethod
    def _translate_state(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
        """Returns a parameter's state as this optimizer keeps it, given a copy of the dict that was loaded."""
        return state

    def _init_group(self, *args: Any, **kwargs: Any) -> Any:
        """Only PyTorch's own step calls this. Code that took hold of that before `convert` would ignore the options."""
        if self._has_options():
            raise RuntimeError(
                "PyTorch's own step was called, which would ignore max_grad_norm, nonfinite and precision. If a "
                "wrapper kept `optimizer.step` from before fusestep.convert, convert before that wrapper gets it"
            )
        return super()._init_group(*args, **kwargs)  # type: ignore[misc]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # PyTorch would walk all earlier groups for each new one, which makes a constructor quadratic.
        groups = self.param_groups
        with Uninterrupted():
            self.param_groups = groups[:1]
            try:
                super().add_param_group(param_group)
            finally:
                self.param_groups = groups
        claimed = set(params_of(groups)) if self._claimed is None else self._claimed
        if not claimed.isdisjoint(param_group["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        if self._claimed is None:  # a constructor checks all groups at its end
            checked_storages([*groups, param_group], self._step_options, first=len(groups))
        self._check_new_group(param_group)
        claimed.update(param_group["params"])
        param_group.update(group_state.first_values(self._rule, param_group, groups))
        groups.append(param_group)
        self._warn_of_options(param_group)

    def _check_new_group(self, group: dict[str, Any]) -> None:
        """Raises if a group, which has its defaults by now, must not be added."""

    def _warn_of_options(self, group: dict[str, Any]) -> None:
        for name in () if IGNORES_GROUPS in self._step_options else _NOT_FOR_GROUPS:
            if name in group and group[name] != self._step_options[name]:
                warned = vars(self).setdefault("_warned_of", set())
                if name not in warned:
                    warned.add(name)
                    warnings.warn(
                        f"a parameter group has {name}={group[name]!r}, which is ignored: it belongs to the whole "
                        f"optimizer, whose value is {self._step_options[name]!r}. Set `optimizer.{name}`.",
                        stacklevel=2,
                    )

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Frees the gradients, or zeroes them in place, as `fusestep.zero_grad` does."""
        if self._early_step:
            self._early_step = self._early_step.before_zeroing(set_to_none)
        params = params_of(self.param_groups)
        if is_profiling():
            with torch.profiler.record_function(f"Optimizer.zero_grad#{type(self).__name__}.zero_grad"):
                zeroing.reset(params, set_to_none)
        else:
            zeroing.reset(params, set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Returns a checkpoint in PyTorch's format. Step counts are on the device that PyTorch keeps them on."""
        with self.register_state_dict_post_hook(lambda _, live: saving.save(self._store(), live), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint of this optimizer, PyTorch's or ours. It keeps this one's flags and step options.

        Where you chose no `precision` or `state_bits`, it goes on in the checkpoint's. If loading fails, the optimizer
        stays as it was.
        """
        with (
            loading.restoring_on_error(self._store(), self),
            self.register_load_state_dict_pre_hook(partial(loading.keyed_by_parameter, metadata_of(state_dict))),
        ):
            super().load_state_dict(state_dict)

    def __repr__(self) -> str:
        """Returns PyTorch's text, and after its groups the step options that are in use."""
        options = self._step_options
        is_chosen = options["precision"] not in (None, "auto") or "precision" in self._hidden.asked
        shown = {name: options[name] != usual for name, usual in AS_ADOPTED.items()} | {"precision": is_chosen}
        in_use = {name: options[name] for name, is_shown in shown.items() if is_shown}
        lines = "".join(f"    {name}: {value}\n" for name, value in in_use.items())
        text = super().__repr__()
        return f"{text.removesuffix(')')}\nStep Options\n{lines})" if in_use else text

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | migrations.pickled(self._store())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` ends here, between its hooks. Unpickling brings more, and code that resets state less.
        is_loading = state.keys() == {"state", "param_groups"} and len(state["param_groups"]) == len(self.param_groups)
        if is_loading:
            for group in state["param_groups"]:
                self._translate(group, state["state"])
            loading.load(self._store(), state["param_groups"], state["state"])
        elif migrations.OPTIONS_KEY in state:
            state = migrations.unpickled(self._rule, state)
        super().__setstate__(state)
        vars(self).setdefault("_step_result", NO_RESULT)
        if is_loading:  # only now has PyTorch's class filled in what an older checkpoint lacks
            checked_settings(self._rule, self.param_groups, self._step_options)
