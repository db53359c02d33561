"""StableAdamW (Wortsman et al., 2023), with the arguments and state of optimi's."""

from typing import Any

from torch import Tensor

from fusestep.optim._base import Base
from fusestep.optim._steps import at_least
from fusestep.optim._typing import Number, Options, ParamsT, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerElement, PerGroup, State, Value


class StableAdamW(Base):
    """AdamW that lowers a tensor's learning rate whenever its gradient is larger than its running mean square expects.

    That takes the place of gradient clipping. Its arguments and state are those of optimi's StableAdamW. At each step,
    counted from 1:

        share1, share2 = (1 - beta1) / (1 - beta1**step), (1 - beta2) / (1 - beta2**step)
        exp_avg = (1 - share1) * exp_avg + share1 * grad
        exp_avg_sq = (1 - share2) * exp_avg_sq + share2 * grad**2
        rate = lr / max(sqrt(mean(grad**2 / max(exp_avg_sq, eps**2))), 1)
        param = param * (1 - rate * weight_decay) - rate * exp_avg / (sqrt(exp_avg_sq) + eps)

    Args:
        weight_decay: shrinks the weights by `lr * weight_decay`.
        decouple_lr: shrinks the weights by `lr / max_lr * weight_decay` instead.
        max_lr: the peak of the learning rate; by default, `lr`.
    """

    state_slots = {"step": PerGroup(0), "exp_avg": PerElement(), "exp_avg_sq": PerElement(nonnegative=True)}
    _peak_lr_key = "max_lr"

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        betas: tuple[Fraction, Fraction] = (0.9, 0.99),
        weight_decay: NonNegative = 0.01,
        eps: NonNegative = 1e-6,
        decouple_lr: bool = False,
        max_lr: NonNegative | None = None,
    ) -> Value:
        step = state["step"] = state["step"] + 1
        share1, share2 = ((1 - beta) / (1 - beta**step) for beta in betas)
        exp_avg = state["exp_avg"] = state["exp_avg"].lerp(grad, share1)
        exp_avg_sq = state["exp_avg_sq"] = (1 - share2) * state["exp_avg_sq"] + share2 * grad * grad

        surprise = (grad * grad / exp_avg_sq.clamp(min=eps * eps)).mean().sqrt()
        lr = lr / at_least(surprise, 1)
        if weight_decay:
            param = param * (1 - (lr / max_lr if decouple_lr else lr) * weight_decay)
        return param - lr * exp_avg / (exp_avg_sq.sqrt() + eps)

    def _translate(self, group: dict[str, Any], states: dict[Any, Any]) -> None:
        if "beta1" in group:
            group["betas"] = group.pop("beta1"), group.pop("beta2")
        super()._translate(group, states)

    @staticmethod
    def _translate_state(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
        """Drops what only optimi reads. Its Kahan sum is as large as the parameter."""
        return {key: value for key, value in state.items() if key not in ("eps_sq", "kahan_comp")}

    def __init__(
        self,
        params: ParamsT,
        lr: Number,
        betas: tuple[Number, Number] = ...,
        weight_decay: float = ...,
        eps: float = ...,
        *,
        decouple_lr: bool = ...,
        max_lr: float | None = ...,
        **options: Unpack[Options],
    ) -> None: ...  # for editors: `Base` generates it from the rule
