"""Steps that many rules share. They work on real tensors too."""

import torch

from fusestep._compiler.frontend.rule import State
from fusestep.optim._value import Value


def decayed(param: Value, grad: Value, lr: Value, weight_decay: Value, is_decoupled: bool) -> tuple[Value, Value]:
    """Returns the parameter and its gradient. Decoupled decay shrinks the first; any other joins the second."""
    if not weight_decay:
        return param, grad
    return (param * (1 - lr * weight_decay), grad) if is_decoupled else (param, grad + weight_decay * param)


def advance_moments(state: State, grad: Value, beta1: Value, beta2: Value) -> tuple[Value, Value, Value]:
    """Stores and returns the new step count, and the new running means of the gradient and of its square."""
    step = state["step"] = state["step"] + 1
    exp_avg = state["exp_avg"] = state["exp_avg"].lerp(grad, 1 - beta1)
    exp_avg_sq = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
    return step, exp_avg, exp_avg_sq


def rms(x: Value) -> Value:
    """Returns the root of the mean of the squares."""
    return x.norm() / x.numel() ** 0.5


def trust_ratio(param_norm: Value, update_norm: Value) -> Value:
    """Returns the factor that makes an update as long as its parameter, or 1 if either has no length."""
    return (param_norm / update_norm).where((param_norm > 0) & (update_norm > 0), 1.0)


def cautious(update: Value, grad: Value) -> Value:
    """Returns the update where its sign is the gradient's, scaled to make up for the rest (Liang et al., 2024)."""
    agrees = torch.ones_like(update).where(update * grad > 0, 0.0)
    return update * agrees * (1 / agrees.mean().clamp(min=1e-3))


def at_least(x: Value, floor: Value | float) -> Value:
    """Returns the larger of the two, and `floor` for a NaN. One bad element then does not spoil its whole tensor."""
    return x.where(x > floor, floor)


def nan_unless_finite(x: Value, source: Value) -> Value:
    """Returns `x`, or NaN where `source` is not finite. A sign or a clamp would hide an infinity from the weights."""
    return x + 0 * source
