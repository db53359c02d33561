"""LAMB (You et al., 2020), with the arguments and state of timm's."""

from fusestep.optim._base import Base
from fusestep.optim._steps import cautious, trust_ratio
from fusestep.optim._typing import Number, Options, ParamsT, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerElement, PerGroup, State, Value


class Lamb(Base):
    """Adam, with each tensor's step made `lr` times as long as the tensor. It is meant for large batches.

    Unlike other optimizers, it clips by default: `max_grad_norm` is 1. Its arguments and state are those of timm's
    Lamb. At each step, counted from 1:

        exp_avg = beta1 * exp_avg + (1 - beta1) * grad
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad**2
        denom = sqrt(exp_avg_sq / (1 - beta2**step)) + eps
        update = exp_avg / (1 - beta1**step) / denom + weight_decay * param
        param = param - lr * norm(param) / norm(update) * update

    Args:
        bias_correction: corrects the running means for their start at zero.
        weight_decay: adds this multiple of the weights to the update. A group with 0 steps as Adam does.
        grad_averaging: False adds whole gradients to the mean, in place of `1 - betas[0]` of each.
        trust_clip: never makes a step longer than Adam's.
        always_adapt: applies the ratio of norms also where `weight_decay` is 0.
        caution: moves only the elements whose update has the gradient's sign.
        decoupled_decay: shrinks the weights by `lr * weight_decay`, and adds nothing to the update.
        corrected_weight_decay: multiplies the decoupled weight decay by `lr / max_lr_snapshot`.
        max_lr_snapshot: the peak of the learning rate; by default, `lr`.
    """

    state_slots = {"step": PerGroup(0), "exp_avg": PerElement(), "exp_avg_sq": PerElement()}
    _default_options = {"max_grad_norm": 1.0}
    _peak_lr_key = "max_lr_snapshot"

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite = 1e-3,
        bias_correction: bool = True,
        betas: tuple[Fraction, Fraction] = (0.9, 0.999),
        eps: NonNegative = 1e-6,
        weight_decay: NonNegative = 0.01,
        grad_averaging: bool = True,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        max_lr_snapshot: NonNegative | None = None,
    ) -> Value:
        beta1, beta2 = betas
        step = state["step"] = state["step"] + 1
        exp_avg = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1 if grad_averaging else 1) * grad
        exp_avg_sq = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
        if bias_correction:  # both corrections in one factor, as in the Adam paper's faster form
            root = (1 - beta2**step).sqrt()
            exp_avg, eps = exp_avg * (root / (1 - beta1**step)), eps * root

        update = exp_avg / (exp_avg_sq.sqrt() + eps)
        if caution:
            update = cautious(update, grad)
        if weight_decay and decoupled_decay:
            param = param * (1 - (lr * lr / max_lr_snapshot if corrected_weight_decay else lr) * weight_decay)
        elif weight_decay:
            update = update + weight_decay * param
        if weight_decay or always_adapt:
            ratio = trust_ratio(param.norm(), update.norm())
            lr = lr * (ratio.clamp(max=1) if trust_clip else ratio)
        return param - lr * update

    def __init__(
        self,
        params: ParamsT,
        lr: Number = ...,
        *,
        bias_correction: bool = ...,
        betas: tuple[Number, Number] = ...,
        eps: float = ...,
        weight_decay: float = ...,
        grad_averaging: bool = ...,
        trust_clip: bool = ...,
        always_adapt: bool = ...,
        caution: bool = ...,
        decoupled_decay: bool = ...,
        corrected_weight_decay: bool = ...,
        max_lr_snapshot: float | None = ...,
        **options: Unpack[Options],
    ) -> None: ...  # for editors: `Base` generates it from the rule
