"""ADOPT (Taniguchi et al., 2024), with the arguments and state of timm's."""

from fusestep.optim._base import Base
from fusestep.optim._steps import nan_unless_finite
from fusestep.optim._typing import Number, Options, ParamsT, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerElement, Scalar, State, Value, cautious


class Adopt(Base):
    """Adam that divides each gradient by the root mean square of the earlier ones, and only then averages it.

    The first step only measures the gradient, and moves nothing. Its arguments and state are those of timm's Adopt. At
    each step, counted from 1:

        grad = grad + weight_decay * param
        if step == 1:
            exp_avg_sq = grad**2
        else:
            limit = (step - 1) ** clip_exp
            exp_avg = beta1 * exp_avg + (1 - beta1) * clamp(grad / max(sqrt(exp_avg_sq), eps), -limit, limit)
            exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad**2
            param = param - lr * exp_avg

    Args:
        betas: the decay rates of the normalised gradient's mean, and of the squared gradient's.
        eps: the smallest denominator.
        clip_exp: how fast the limit on normalised gradients grows. None does not clamp.
        decoupled: shrinks the weights by `lr * weight_decay` instead, as AdamW does.
        corrected_weight_decay: multiplies the decoupled weight decay by `lr / max_lr_snapshot`.
        max_lr_snapshot: the peak of the learning rate; by default, `lr`.
        caution: moves only the elements whose update has the gradient's sign.
    """

    state_slots = {"step": Scalar(), "exp_avg": PerElement(), "exp_avg_sq": PerElement(None, nonnegative=True)}
    _peak_lr_key = "max_lr_snapshot"

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite = 1e-3,
        betas: tuple[Fraction, Fraction] = (0.9, 0.9999),
        eps: NonNegative = 1e-6,
        clip_exp: Finite | None = 0.333,
        weight_decay: NonNegative = 0.0,
        decoupled: bool = False,
        corrected_weight_decay: bool = False,
        max_lr_snapshot: NonNegative | None = None,
        caution: bool = False,
        maximize: bool = False,
    ) -> Value:
        beta1, beta2 = betas
        if maximize:
            grad = -grad
        if weight_decay and not decoupled:
            grad = grad + weight_decay * param
        earlier_steps, exp_avg_sq = state["step"], state["exp_avg_sq"]
        state["step"] = earlier_steps + 1
        if exp_avg_sq is None:
            state["exp_avg_sq"] = grad * grad
            return nan_unless_finite(param, grad)

        normalised = grad / exp_avg_sq.sqrt().clamp(min=eps)
        if clip_exp is not None:
            normalised = nan_unless_finite(normalised.clamp(-(earlier_steps**clip_exp), earlier_steps**clip_exp), grad)
        update = state["exp_avg"] = state["exp_avg"].lerp(normalised, 1 - beta1)
        state["exp_avg_sq"] = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
        if weight_decay and decoupled:
            param = param * (1 - (lr * lr / max_lr_snapshot if corrected_weight_decay else lr) * weight_decay)
        return param - lr * (cautious(update, grad) if caution else update)

    def __init__(
        self,
        params: ParamsT,
        lr: Number = ...,
        betas: tuple[Number, Number] = ...,
        eps: float = ...,
        clip_exp: float | None = ...,
        weight_decay: float = ...,
        *,
        decoupled: bool = ...,
        corrected_weight_decay: bool = ...,
        max_lr_snapshot: float | None = ...,
        caution: bool = ...,
        maximize: bool = ...,
        **options: Unpack[Options],
    ) -> None: ...  # for editors: `Base` generates it from the rule
