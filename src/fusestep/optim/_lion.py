"""Lion (Chen et al., 2023)."""

from fusestep.optim._base import Base
from fusestep.optim._steps import nan_unless_finite
from fusestep.optim._typing import Number, Options, ParamsT, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerElement, State, Value


class Lion(Base):
    """Moves every element by `lr`, against the sign of a blend of gradient and momentum.

    Its steps are larger than Adam's, so the paper divides AdamW's `lr` by 3 to 10 and multiplies its decay alike. At
    each step, counted from 1:

        param = param * (1 - lr * weight_decay)
        param = param - lr * sign(beta1 * exp_avg + (1 - beta1) * grad)
        exp_avg = beta2 * exp_avg + (1 - beta2) * grad

    Args:
        betas: the momentum's share of the blend, and its decay rate.
        weight_decay: shrinks the weights by `lr * weight_decay`.
    """

    state_slots = {"exp_avg": PerElement()}

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite = 1e-4,
        betas: tuple[Fraction, Fraction] = (0.9, 0.99),
        weight_decay: NonNegative = 0.0,
        maximize: bool = False,
    ) -> Value:
        beta1, beta2 = betas
        if maximize:
            grad = -grad
        if weight_decay:
            param = param * (1 - lr * weight_decay)

        direction = nan_unless_finite((beta1 * state["exp_avg"] + (1 - beta1) * grad).sign(), grad)
        state["exp_avg"] = beta2 * state["exp_avg"] + (1 - beta2) * grad
        return param - lr * direction

    def __init__(
        self,
        params: ParamsT,
        lr: Number = ...,
        betas: tuple[Number, Number] = ...,
        weight_decay: float = ...,
        *,
        maximize: bool = ...,
        **options: Unpack[Options],
    ) -> None: ...  # for editors: `Base` generates it from the rule
