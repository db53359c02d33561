"""Muon for a model's hidden matrices and AdamW for the rest, as one optimizer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.frontend.rule_by_group import RuleByGroup
from fusestep._runtime.planning import checked_settings, settings_of
from fusestep._runtime.state import loading, migrations
from fusestep._torch_internals.optimizers import leave_overflows_to
from fusestep.optim._adam import AdamW
from fusestep.optim._base import Base
from fusestep.optim._muon import Muon
from fusestep.optim._muon_groups import groups_of
from fusestep.optim._muon_steps import USUAL_VIEW, check_shapes
from fusestep.optim._newton_schulz import COEFFICIENTS, EPS, STEPS, Coefficients
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, State, Value

_IN_BOTH = "lr", "weight_decay", "eps"  # each has a second default, for Muon's groups


def _adamw(
    param: Value,
    grad: Value,
    state: State,
    *,
    lr: Finite,
    weight_decay: NonNegative,
    eps: NonNegative,
    betas: tuple[Fraction, Fraction],
    amsgrad: bool,
) -> Value:
    """AdamW's rule, for groups that have no `maximize` or `decoupled_weight_decay`."""
    flags = {"amsgrad": amsgrad, "decoupled_weight_decay": True, "maximize": False}
    return AdamW.update_rule(param, grad, state, lr=lr, weight_decay=weight_decay, eps=eps, betas=betas, **flags)


_ADAMW = Rule(_adamw, AdamW.state_slots, AdamW._rule.sparse_error)


class MuonAdamW(Base):
    """Steps the groups with `use_muon=True` by Muon, and all others by AdamW, with one gradient norm for both.

    Each half has the state and the results of `Muon` or `AdamW`. A convolution's weight counts as a matrix with a row
    for each output channel. A group of Muon's has the values of `muon_lr`, `muon_weight_decay` and `muon_eps` as its
    `lr`, `weight_decay` and `eps`. At each step, counted from 1:

        param = param * (1 - lr * weight_decay)
        if use_muon:
            momentum_buffer = momentum * momentum_buffer + (1 - momentum) * grad
            update = (1 - momentum) * grad + momentum * momentum_buffer if nesterov else momentum_buffer
            param = param - lr * sqrt(max(rows / columns, 1)) * orthogonalize(update)
        else:
            exp_avg = beta1 * exp_avg + (1 - beta1) * grad
            exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad**2
            denom = sqrt(exp_avg_sq / (1 - beta2**step)) + eps
            param = param - lr * exp_avg / (1 - beta1**step) / denom

    Args:
        params: parameter groups, or a model. Of a model, Muon gets the matrices, experts and convolutions of the hidden
            layers, and AdamW the rest: see `split`.
        lr: AdamW's learning rate.
        betas: AdamW's decay rates of the gradient's running mean and of its square's.
        eps: is added to AdamW's denominator.
        weight_decay: AdamW's weight decay.
        amsgrad: makes AdamW divide by the largest `exp_avg_sq` so far.
        muon_lr: Muon's learning rate.
        muon_weight_decay: Muon's weight decay.
        muon_eps: the smallest norm that Muon divides an update by.
        momentum: Muon's decay rate of the gradient's running mean.
        nesterov: gives Muon Nesterov's momentum.
        ns_coefficients: the coefficients of the Newton-Schulz iteration: see `Muon`.
        ns_steps: the number of Newton-Schulz iterations.
        adjust_lr_fn: how Muon's rate follows a matrix's shape: see `Muon`.
        flatten: True reads more than two dimensions as one matrix, and False as a stack of matrices. None flattens four
            or more, and refuses three, which could be either.
        splits: cuts each matrix's rows into so many matrices.
        transposed: the weights are stored as (inputs, outputs). For a model, its layers decide these three.
    """

    state_slots = {**Muon.state_slots, **AdamW.state_slots}
    _rule = RuleByGroup("use_muon", {True: Muon._rule, False: _ADAMW, None: _ADAMW})

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        muon_lr: float | Tensor = 0.02,
        muon_weight_decay: float = 0.1,
        muon_eps: float = EPS,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = COEFFICIENTS,
        ns_steps: int = STEPS,
        adjust_lr_fn: str | None = None,
        flatten: bool | None = None,
        splits: int = 1,
        transposed: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        defaults = {name: value for name, value in locals().items() if name not in ("self", "params", "__class__")}
        defaults |= {"differentiable": False, "use_muon": False}
        del defaults["options"]
        for name in (name for name, usual in USUAL_VIEW.items() if defaults[name] == usual):
            del defaults[name]  # `torch.distributed.checkpoint` would miss these keys in an older checkpoint
        for name in (name for name in ("lr", "muon_lr") if isinstance(defaults[name], int | float)):
            if defaults[name] < 0:  # as in PyTorch, only a group's may be
                raise ValueError(f"{name} must not be negative, but is {defaults[name]}")
        settings_of(_ADAMW, defaults)
        try:
            settings_of(Muon._rule, defaults | {name: defaults[f"muon_{name}"] for name in _IN_BOTH})
        except (TypeError, ValueError) as error:
            raise type(error)(f"muon_{error}" if str(error).startswith(_IN_BOTH) else error) from None
        if isinstance(params, nn.Module):
            if defaults.keys() & USUAL_VIEW:
                raise ValueError(
                    "flatten, splits and transposed differ from layer to layer, so they cannot be given with a model: "
                    "set them in the groups from MuonAdamW.split(model)"
                )
            params = [group for group in groups_of(params) if group["params"]]
        elif not isinstance(params, Tensor):
            params = list(params)  # type: ignore[assignment]
            if params and not any(isinstance(group, dict) and "use_muon" in group for group in params):
                raise ValueError(
                    "no parameter group says use_muon, so Muon would step nothing. Pass the model itself, or groups "
                    "such as {'params': matrices, 'use_muon': True}"
                )
        self._construct({"options": options}, lambda: Optimizer.__init__(self, params, defaults))
        checked_settings(self._rule, self.param_groups, self._step_options)
        if fused:
            leave_overflows_to(self)

    @staticmethod
    def split(model: nn.Module) -> list[dict[str, Any]]:
        """Returns two groups of a model's named parameters: those that suit Muon or NorMuon, and the others.

        The first has the weights of hidden layers, and says which matrices they hold. The second has embeddings, output
        layers, depthwise convolutions, tied weights and vectors.
        """
        return groups_of(model)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. With `use_muon=True`, its `lr`, `weight_decay` and `eps` default to Muon's."""
        uses_muon = isinstance(param_group, dict) and param_group.get("use_muon")
        for name in _IN_BOTH if uses_muon else ():
            param_group.setdefault(name, param_group.get(f"muon_{name}", self.defaults[f"muon_{name}"]))
        super().add_param_group(param_group)
        for name in _IN_BOTH:  # in a group they would look like settings, and change nothing
            del param_group[f"muon_{name}"]

    def _check_new_group(self, group: dict[str, Any]) -> None:
        if group["use_muon"]:
            settings_of(self._rule, group, index=len(self.param_groups))
            check_shapes(group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint. If it gives Muon other named parameters than these groups do, its split is used."""
        with (
            loading.restoring_on_error(self._store(), self),
            self.register_load_state_dict_pre_hook(migrations.regrouped),
        ):
            # A checkpoint without `flatten`, `splits` or `transposed` was trained with their defaults, not with ours.
            self.param_groups = [{key: x[key] for key in x if key not in USUAL_VIEW} for x in self.param_groups]
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state.get("param_groups", ()):
            migrations.add_matrix_view(group)
        super().__setstate__(state)

    def _method_of(self, group: Mapping[str, Any]) -> str:
        return "Muon" if group["use_muon"] else "AdamW"
