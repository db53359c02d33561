"""The steps with which Adam and its relatives begin."""

from fusestep.optim.rules import State, Value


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
