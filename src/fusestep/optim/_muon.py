"""Muon (Jordan et al., 2024), as PyTorch has it."""

from functools import wraps
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from fusestep._compiler.frontend.hyperparameters import Range
from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._newton_schulz import COEFFICIENTS, EPS, STEPS, orthogonalize
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, NonNegative, PerElement, State, Value

Steps = Annotated[Any, Range("at least 0 and less than 100", 0.0, 99.0)]
Adjustment = Literal["original", "match_rms_adamw", "spectral_unclamped"] | None


def muon_rule(
    param: Value,
    grad: Value,
    state: State,
    *,
    lr: Finite,
    weight_decay: NonNegative,
    momentum: NonNegative,
    nesterov: bool,
    ns_coefficients: tuple[Finite, Finite, Finite],
    eps: NonNegative,
    ns_steps: Steps,
    adjust_lr_fn: Adjustment,
) -> Value:
    """A parameter with more than two dimensions counts as a matrix with a row for each index of its first."""
    buffer = state["momentum_buffer"] = state["momentum_buffer"].lerp(grad, 1 - momentum)
    update = orthogonalize(grad.lerp(buffer, momentum) if nesterov else buffer, ns_coefficients, ns_steps, eps)

    rows = param.size(0)
    columns = param.numel() / rows
    if adjust_lr_fn == "match_rms_adamw":
        ratio = 0.2 * rows.maximum(columns).sqrt()
    elif adjust_lr_fn == "spectral_unclamped":
        ratio = (rows / columns).sqrt()
    else:
        ratio = (rows / columns).maximum(1).sqrt()
    if weight_decay:
        param = param * (1 - lr * weight_decay)
    return param - lr * ratio * update


class Muon(Base, torch.optim.Muon):
    """Steps each matrix along its momentum, after a Newton-Schulz iteration has brought its singular values near 1.

    Matrices of one shape are orthogonalized together: in bfloat16 where the processor has instructions for it, and else
    in float32. A CPU also uses float32 for matrices with at most 64 rows or columns. Muon takes only matrices:
    `MuonAdamW` trains a whole model.

    It replaces `torch.optim.Muon`, with the same arguments and state. At each step, counted from 1:

        param = param * (1 - lr * weight_decay)
        momentum_buffer = momentum * momentum_buffer + (1 - momentum) * grad
        update = (1 - momentum) * grad + momentum * momentum_buffer if nesterov else momentum_buffer
        param = param - lr * sqrt(max(rows / columns, 1)) * orthogonalize(update)

    Args:
        lr: the learning rate.
        weight_decay: shrinks the weights by `lr * weight_decay`.
        momentum: the decay rate of the gradient's running mean.
        nesterov: uses Nesterov's momentum, which looks one step ahead.
        ns_coefficients: those of the polynomial in the Newton-Schulz iteration.
        eps: the smallest norm that an update is divided by before the iteration.
        ns_steps: the number of Newton-Schulz iterations.
        adjust_lr_fn: how the rate follows a matrix's shape. None and "original" are as above. "match_rms_adamw"
            multiplies by `0.2 * sqrt(max(rows, columns))` instead, so that a rate tuned for AdamW fits.
            "spectral_unclamped", if your version of PyTorch has it, multiplies by `sqrt(rows / columns)`.
    """

    state_slots = {"momentum_buffer": PerElement()}
    _sparse_error = refusing_sparse("Muon does not support sparse gradients")

    @staticmethod
    @wraps(muon_rule)
    def update_rule(param: Value, grad: Value, state: State, **hyperparameters: Any) -> Value:
        if param.ndim != 2:
            raise ValueError(f"Muon only supports 2D parameters, but it has {param.ndim} dimensions: see MuonAdamW")
        return muon_rule(param, grad, state, **hyperparameters)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = COEFFICIENTS,
        eps: float = EPS,
        ns_steps: int = STEPS,
        adjust_lr_fn: str | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
