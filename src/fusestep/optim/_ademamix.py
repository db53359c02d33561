"""AdEMAMix (Pagliardini et al., 2025), with the arguments of bitsandbytes'."""

from typing import Any

from torch import Tensor

from fusestep.optim._base import Base
from fusestep.optim._typing import Number, Options, ParamsT, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerElement, Positive, Scalar, State, Value


class AdEMAMix(Base):
    """AdamW with a second, much slower mean of the gradients, which it adds to the fast one.

    Its arguments are those of bitsandbytes' AdEMAMix. At each step, counted from 1:

        param = param * (1 - lr * weight_decay)
        m1 = beta1 * m1 + (1 - beta1) * grad
        m2 = beta3 * m2 + (1 - beta3) * grad
        nu = beta2 * nu + (1 - beta2) * grad**2
        param = param - lr * (m1 / (1 - beta1**step) + alpha * m2) / (sqrt(nu / (1 - beta2**step)) + eps)

    Args:
        betas: the decay rates of the fast mean, of the mean square, and of the slow mean.
        alpha: the slow mean's weight.
        t_alpha: the steps over which that weight rises from zero.
        t_beta3: the steps over which the slow mean's half-life rises from the fast one's.
        weight_decay: shrinks the weights by `lr * weight_decay`.
    """

    # The slow mean changes by a ten-thousandth in a step, which the noise of an 8-bit code would drown.
    state_slots = {"step": Scalar(), "m1": PerElement(), "m2": PerElement(min_bits=16), "nu": PerElement()}

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite = 1e-3,
        betas: tuple[Fraction, Fraction, Fraction] = (0.9, 0.999, 0.9999),
        alpha: NonNegative = 5.0,
        t_alpha: Positive | None = None,
        t_beta3: Positive | None = None,
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.01,
    ) -> Value:
        beta1, beta2, beta3 = betas
        step = state["step"] = state["step"] + 1
        if t_alpha is not None:
            alpha = alpha * (step / t_alpha).clamp(max=1)
        if t_beta3 is not None:
            progress = (step / t_beta3).clamp(max=1)
            beta3 = (1 / ((1 - progress) / beta1.log() + progress / beta3.log())).exp().where(progress < 1, beta3)

        fast = state["m1"] = state["m1"].lerp(grad, 1 - beta1)
        slow = state["m2"] = state["m2"].lerp(grad, 1 - beta3)
        square = state["nu"] = beta2 * state["nu"] + (1 - beta2) * grad * grad
        if weight_decay:
            param = param * (1 - lr * weight_decay)
        denom = square.sqrt() * (1 - beta2**step) ** -0.5 + eps
        return param - (lr / (1 - beta1**step) * fast + lr * alpha * slow) / denom

    @staticmethod
    def _translate_state(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
        """bitsandbytes stacks the two means, and its two classes name their state differently."""
        state |= state.pop("__bnb_optimizer_quant_state__", {})  # it nests tensors there, quantized or not
        for stacked, square in (("m1_m2", "nu"), ("state1", "state2")):
            if stacked in state:
                if not state[stacked].is_floating_point():
                    raise ValueError("the checkpoint has bitsandbytes' 8-bit state, but only its 32-bit state loads")
                state["m1"], state["m2"] = state.pop(stacked)
                state["nu"] = state.pop(square)
        return state

    def __init__(
        self,
        params: ParamsT,
        lr: Number = ...,
        betas: tuple[Number, Number, Number] = ...,
        alpha: float = ...,
        t_alpha: int | None = ...,
        t_beta3: int | None = ...,
        eps: float = ...,
        weight_decay: float = ...,
        **options: Unpack[Options],
    ) -> None: ...  # for editors: `Base` generates it from the rule
