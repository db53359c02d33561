"""Muon for a model's hidden matrices and AdamW for the rest, as one optimizer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fusestep._runtime.planning import settings_of
from fusestep.optim import _constructor
from fusestep.optim._adam import AdamW
from fusestep.optim._base import Base
from fusestep.optim._muon import Adjustment, Muon, Steps, muon_rule
from fusestep.optim._muon_groups import groups_of, shape_error
from fusestep.optim._newton_schulz import COEFFICIENTS, EPS, STEPS
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, State, Value

_IN_BOTH = "lr", "weight_decay", "eps"  # each has a second default, for Muon's groups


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
        params: parameter groups, or a model. Of a model, Muon gets the matrices and convolutions of the hidden layers.
            AdamW gets embeddings, the output layer, tied weights and vectors. `fusestep.explain` shows the split.
            A group of Muon's that has a 3-D tensor must say `"flatten": True`, since that could be a stack of experts.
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
        ns_coefficients: those of the polynomial in the Newton-Schulz iteration.
        ns_steps: the number of Newton-Schulz iterations.
        adjust_lr_fn: how Muon's rate follows a matrix's shape: see `Muon`.
    """

    state_slots = {**Muon.state_slots, **AdamW.state_slots}
    _sparse_error = staticmethod(lambda group: (Muon if group["use_muon"] else AdamW)._rule.sparse_error(group))

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        use_muon: bool,
        lr: Finite,
        weight_decay: NonNegative,
        eps: NonNegative,
        betas: tuple[Fraction, Fraction],
        amsgrad: bool,
        momentum: NonNegative,
        nesterov: bool,
        ns_coefficients: tuple[Finite, Finite, Finite],
        ns_steps: Steps,
        adjust_lr_fn: Adjustment,
    ) -> Value:
        both = {"lr": lr, "weight_decay": weight_decay, "eps": eps}
        if use_muon:
            iteration = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
            return muon_rule(param, grad, state, momentum=momentum, nesterov=nesterov, **both, **iteration)
        flags = {"amsgrad": amsgrad, "decoupled_weight_decay": True, "maximize": False}
        return AdamW.update_rule(param, grad, state, betas=betas, **both, **flags)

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
        ns_coefficients: tuple[float, float, float] = COEFFICIENTS,
        ns_steps: int = STEPS,
        adjust_lr_fn: str | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        defaults = {name: value for name, value in locals().items() if name not in ("self", "params", "__class__")}
        defaults |= _constructor.with_defaults(type(self), defaults.pop("options")) | {"use_muon": False}
        if muon_lr < 0:
            raise ValueError(f"muon_lr must not be negative, but is {muon_lr}")
        try:
            settings_of(self._rule, defaults | {name: defaults[f"muon_{name}"] for name in _IN_BOTH})
        except (TypeError, ValueError) as error:
            is_muons = str(error).startswith(_IN_BOTH)
            settings_of(self._rule, defaults)
            raise type(error)(f"muon_{error}" if is_muons else error) from None
        if isinstance(params, nn.Module):
            params = groups_of(params)
        elif not isinstance(params, Tensor):
            params = list(params)  # type: ignore[assignment]
            if params and not any(isinstance(group, dict) and "use_muon" in group for group in params):
                raise ValueError(
                    "no parameter group says use_muon, so Muon would step nothing. Pass the model itself, or groups "
                    "such as {'params': matrices, 'use_muon': True}"
                )
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. With `use_muon=True`, its `lr`, `weight_decay` and `eps` default to Muon's."""
        uses_muon = isinstance(param_group, dict) and param_group.get("use_muon")
        for name in _IN_BOTH if uses_muon else ():
            param_group.setdefault(name, param_group.get(f"muon_{name}", self.defaults[f"muon_{name}"]))
        super().add_param_group(param_group)
        for name in _IN_BOTH:  # in a group they would look like settings, and change nothing
            del param_group[f"muon_{name}"]
        if uses_muon and (error := shape_error(param_group)):
            self.param_groups.pop()
            raise ValueError(error)

    @staticmethod
    def _method_of(group: Mapping[str, Any]) -> str:
        return "Muon" if group["use_muon"] else "AdamW"
