"""Muon (Jordan et al., 2024), as PyTorch has it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep._runtime.planning import settings_of
from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._muon_steps import (
    USUAL_VIEW,
    Adjustment,
    Flatten,
    Polynomials,
    Splits,
    Steps,
    Transposed,
    advance_momentum,
    check_shapes,
    shape_factor,
    view_of,
)
from fusestep.optim._newton_schulz import COEFFICIENTS, EPS, STEPS, Coefficients, orthogonalize, read_coefficients
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, NonNegative, PerElement, State, Value


class Muon(Base, torch.optim.Muon):
    """Steps each matrix along its momentum, after a Newton-Schulz iteration has brought its singular values near 1.

    Matrices of one shape are orthogonalized together: in bfloat16 where the processor has instructions for it, and else
    in float32. A CPU also uses float32 for matrices with at most 64 rows or columns. Muon takes only matrices:
    `MuonAdamW` trains a whole model.

    It replaces `torch.optim.Muon`, and has its arguments and state. At each step, counted from 1:

        param = param * (1 - lr * weight_decay)
        momentum_buffer = momentum * momentum_buffer + (1 - momentum) * grad
        update = (1 - momentum) * grad + momentum * momentum_buffer if nesterov else momentum_buffer
        param = param - lr * sqrt(max(rows / columns, 1)) * orthogonalize(update)

    Args:
        lr: the learning rate.
        weight_decay: shrinks the weights by `lr * weight_decay`.
        momentum: the decay rate of the gradient's running mean.
        nesterov: uses Nesterov's momentum, which looks one step ahead.
        ns_coefficients: the `(a, b, c)` of the Newton-Schulz iteration's polynomial, or such a triple for each
            iteration, or "polar_express". The last triple serves any further iterations.
        eps: the smallest norm that an update is divided by before the iteration.
        ns_steps: the number of Newton-Schulz iterations.
        adjust_lr_fn: how the rate follows a matrix's shape. None and "original" are as above. "match_rms_adamw"
            multiplies by `0.2 * sqrt(max(rows, columns))` instead, so that a rate tuned for AdamW fits.
            "spectral_unclamped", if your version of PyTorch has it, multiplies by `sqrt(rows / columns)`.
        flatten: how to read more than two dimensions. True: as one matrix with a row for each index of the first, as
            for a convolution. False: as a stack of matrices in the last two, as for experts. None flattens four or
            more, and refuses three, which could be either.
        splits: cuts each matrix's rows into so many matrices, as for fused queries, keys and values.
        transposed: the weights are stored as (inputs, outputs), so their columns count as rows. A group may have a
            list for any of these three, with a value for each parameter.
    """

    state_slots = {"momentum_buffer": PerElement()}
    _sparse_error = refusing_sparse("Muon does not support sparse gradients")

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        weight_decay: NonNegative,
        momentum: NonNegative,
        nesterov: bool,
        eps: NonNegative,
        ns_steps: Steps,
        adjust_lr_fn: Adjustment,
        ns_coefficients: Polynomials = COEFFICIENTS,
        flatten: Flatten = None,
        splits: Splits = 1,
        transposed: Transposed = False,
    ) -> Value:
        view = view_of(param.ndim, flatten, splits, transposed)
        update = advance_momentum(grad, state, momentum, nesterov)
        update = orthogonalize(update, ns_coefficients, ns_steps, eps, **view._asdict())
        if weight_decay:
            param = param * (1 - lr * weight_decay)
        return param - lr * shape_factor(param, view, adjust_lr_fn) * update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = COEFFICIENTS,
        eps: float = EPS,
        ns_steps: int = STEPS,
        adjust_lr_fn: str | None = None,
        *,
        flatten: bool | None = None,
        splits: int = 1,
        transposed: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals(), self._construct_with_views)

    def _construct_with_views(self, params: ParamsT, **arguments: Any) -> None:
        """PyTorch's constructor refuses all but matrices, so it gets no parameters, and checks the other arguments."""
        view = {name: value for name, usual in USUAL_VIEW.items() if (value := arguments.pop(name)) != usual}
        torch.optim.Muon.__init__(self, [{"params": []}], **arguments)
        torch.optim.Optimizer.__init__(self, params, self.defaults | view)
        for index, group in enumerate(self.param_groups):
            if not group.keys().isdisjoint(USUAL_VIEW):
                settings_of(self._rule, group, index=index)
            check_shapes(group)

    @staticmethod
    def _differs_from_pytorch(group: Mapping[str, Any]) -> bool:
        is_one_triple = isinstance(read_coefficients(group.get("ns_coefficients", COEFFICIENTS))[0], float)
        is_usual = all(group.get(name, usual) == usual for name, usual in USUAL_VIEW.items())
        return not (is_one_triple and is_usual and all(param.dim() == 2 for param in group["params"]))
