"""LARS (You et al., 2017), with the arguments and state of timm's."""

from fusestep.optim._base import Base
from fusestep.optim._typing import Number, Options, ParamsT, Unpack
from fusestep.optim.rules import Finite, NonNegative, PerElement, State, Value


class Lars(Base):
    """SGD with momentum, in which each tensor's gradient is first scaled by the tensor's norm over its own.

    Its arguments and state are those of timm's Lars. At each step, counted from 1:

        ratio = trust_coeff * norm(param) / (norm(grad) + weight_decay * norm(param) + eps)
        grad = ratio * (grad + weight_decay * param)
        momentum_buffer = grad if step == 1 else momentum * momentum_buffer + (1 - dampening) * grad
        param = param - lr * momentum_buffer

    Args:
        momentum: the decay rate of the running sum of scaled gradients.
        dampening: the share of each gradient that is left out of the momentum.
        weight_decay: adds this multiple of the weights to the gradient. A group with 0 steps as SGD does.
        nesterov: uses Nesterov's momentum, which looks one step ahead.
        trust_coeff: the scaled gradient's norm, as a share of the tensor's.
        trust_clip: never makes a step longer than SGD's (LARC).
        always_adapt: applies the ratio of norms also where `weight_decay` is 0.
    """

    state_slots = {"momentum_buffer": PerElement(None)}

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite = 1.0,
        momentum: NonNegative = 0.0,
        dampening: Finite = 0.0,
        weight_decay: NonNegative = 0.0,
        nesterov: bool = False,
        trust_coeff: NonNegative = 0.001,
        eps: NonNegative = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool = False,
    ) -> Value:
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov needs a momentum, and a dampening of zero")
        if weight_decay or always_adapt:
            param_norm, grad_norm = param.norm(), grad.norm()
            ratio = trust_coeff * param_norm / (grad_norm + weight_decay * param_norm + eps)
            ratio = ratio.where((param_norm > 0) & (grad_norm > 0), 1.0)
            if trust_clip:
                ratio = (ratio / lr).clamp(max=1)
            grad = (grad + weight_decay * param) * ratio
        if momentum:
            old = state["momentum_buffer"]
            buffer = state["momentum_buffer"] = grad if old is None else momentum * old + (1 - dampening) * grad
            grad = grad + momentum * buffer if nesterov else buffer
        return param - lr * grad

    def __init__(
        self,
        params: ParamsT,
        lr: Number = ...,
        momentum: float = ...,
        dampening: float = ...,
        weight_decay: float = ...,
        *,
        nesterov: bool = ...,
        trust_coeff: float = ...,
        eps: float = ...,
        trust_clip: bool = ...,
        always_adapt: bool = ...,
        **options: Unpack[Options],
    ) -> None: ...  # for editors: `Base` generates it from the rule
