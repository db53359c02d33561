"""Prodigy (Mishchenko and Defazio, 2024), with the arguments and state of prodigyopt's."""

import math
from typing import Any

from torch import Tensor

from fusestep.optim._base import Base
from fusestep.optim._steps import at_least
from fusestep.optim._typing import Number, Options, ParamsT, Unpack
from fusestep.optim.rules import (
    Finite,
    Fraction,
    NonNegative,
    PerElement,
    PerOptimizer,
    Positive,
    Real,
    Scalar,
    State,
    Value,
    sum_over_tensors,
)


class Prodigy(Base):
    """Adam that finds its own learning rate: it estimates the distance `d` from the first weights to a solution.

    Leave `lr` at 1, and schedule it as usual. The estimate is `optimizer.param_groups[0]["d"]`, and starts at `d0`.
    Below, `p0` is the first weights, and `total` sums over all of the optimizer's tensors.

    Its arguments and state are those of prodigyopt's Prodigy. At each step, counted from 1:

        rate = d * lr
        exp_avg = beta1 * exp_avg + (1 - beta1) * d * grad
        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * (d * grad) ** 2
        s = beta3 * s + d / d0 * rate * grad
        d_numerator = beta3 * d_numerator + d / d0 * rate * total(grad * (p0 - param))
        d = max(d, d_coef * d_numerator / total(abs(s)))
        param = param * (1 - rate * weight_decay) - rate * exp_avg / (sqrt(exp_avg_sq) + d * eps)

    Args:
        lr: multiplies the estimate. A group with 0 is left alone.
        beta3: the decay rate of the sums behind the estimate; by default, the root of `betas[1]`.
        eps: is added to the denominator, times `d`.
        weight_decay: shrinks the weights by `d * lr * weight_decay`.
        decouple: False adds `weight_decay` times the weights to the gradient instead.
        use_bias_correction: corrects the running means for their start at zero.
        safeguard_warmup: keeps a warm-up of `lr` from inflating the estimate.
        d0: the first estimate.
        d_coef: multiplies each new estimate.
        growth_rate: the largest factor by which the estimate grows in a step.
    """

    state_slots = {
        "step": Scalar(),
        "s": PerElement(min_bits=16),  # the rounding errors of 8 bits would add to its norm
        "p0": PerElement("param", min_bits=32),
        "exp_avg": PerElement(),
        "exp_avg_sq": PerElement(nonnegative=True),
        **{key: PerOptimizer("d0") for key in ("d", "d_max", "d_hat")},
        **{key: PerOptimizer(0.0) for key in ("d_numerator", "d_denom")},
        "k": PerOptimizer(0),
    }

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: NonNegative = 1.0,
        betas: tuple[Fraction, Fraction] = (0.9, 0.999),
        beta3: Fraction | None = None,
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: Positive = 1e-6,
        d_coef: Finite = 1.0,
        growth_rate: Real = math.inf,
    ) -> Value:
        beta1, beta2 = betas
        beta3 = beta2.sqrt() if beta3 is None else beta3
        d, k = state["d"], state["k"]
        rate = d * lr * ((1 - beta2 ** (k + 1)).sqrt() / (1 - beta1 ** (k + 1)) if use_bias_correction else 1)
        if weight_decay and not decouple:
            grad = grad + weight_decay * param

        def accumulate(key: str, beta: Value, weight: Value, term: Value) -> Value:
            state[key] = beta.where(lr > 0, 1) * state[key] + weight.where(lr > 0, 0) * term
            return state[key]

        exp_avg = accumulate("exp_avg", beta1, d * (1 - beta1), grad) if beta1 else None
        exp_avg_sq = accumulate("exp_avg_sq", beta2, d * d * (1 - beta2), grad * grad)
        s = accumulate("s", beta3, d / d0 * (d if safeguard_warmup else rate), grad)

        progress = sum_over_tensors(d / d0 * rate * (grad * (state["p0"] - param)).sum())
        numerator, denominator = beta3 * state["d_numerator"] + progress, sum_over_tensors(s.norm(1).where(lr > 0, 0))
        d_hat = d_coef * numerator / denominator
        d_max = at_least(d_hat, state["d_max"])
        growth = growth_rate.clamp(max=1e30)  # through an infinity, autograd would give NaN
        d = d_max.minimum(at_least(d_hat, d).where(d == d0, d) * growth)

        counts = denominator != 0  # a step with no gradient to go by does not count
        new = {"d": d, "d_max": d_max, "d_hat": d_hat, "d_numerator": numerator, "d_denom": denominator}
        for key, value in (new | {"k": k + 1, "step": state["step"] + 1}).items():
            state[key] = value.where(counts, state[key])
        rate = rate.where(counts, 0)
        if exp_avg is None:  # prodigyopt then takes the new estimate
            exp_avg = state["d"] * grad
        if weight_decay and decouple:
            param = param * (1 - rate * weight_decay)
        return param - rate * exp_avg / (exp_avg_sq.sqrt() + state["d"] * eps)

    @staticmethod
    def _translate_state(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
        """prodigyopt keeps two tensors flat, and one number for weights that began as zeros."""
        for key in state.keys() & {"s", "p0"}:
            if state[key].dim() == 0 or state[key].shape == (param.numel(),):
                state[key] = state[key].expand(param.numel()).reshape(param.shape)
        return state

    def __init__(
        self,
        params: ParamsT,
        lr: Number = ...,
        betas: tuple[Number, Number] = ...,
        beta3: float | None = ...,
        eps: float = ...,
        weight_decay: float = ...,
        *,
        decouple: bool = ...,
        use_bias_correction: bool = ...,
        safeguard_warmup: bool = ...,
        d0: float = ...,
        d_coef: float = ...,
        growth_rate: float = ...,
        **options: Unpack[Options],
    ) -> None: ...  # for editors: `Base` generates it from the rule
