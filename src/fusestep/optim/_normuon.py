"""NorMuon (Li et al., 2025)."""

from typing import Any

from torch import Tensor

from fusestep._compiler.frontend.slots import PerChannel, PerFlatColumn
from fusestep._runtime.planning import settings_of
from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._muon_steps import (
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
from fusestep.optim._newton_schulz import COEFFICIENTS, EPS, STEPS, Coefficients, orthogonalize
from fusestep.optim._typing import Number, Options, ParamsT, Unpack
from fusestep.optim.rules import (
    Finite,
    Fraction,
    NonNegative,
    PerColumn,
    PerElement,
    PerRow,
    State,
    Value,
    map_matrices,
)

_TINY = 1e-10  # an orthogonalized update has the same size in any model, so this needs no tuning


class NorMuon(Base):
    """Muon that evens out the sizes of each update's rows, by a running mean of their squares, and keeps its norm.

    It takes only matrices: `Combined` pairs it with an optimizer for the rest. At each step, counted from 1:

        param = param * (1 - lr * weight_decay)
        momentum_buffer = momentum * momentum_buffer + (1 - momentum) * grad
        update = orthogonalize((1 - momentum) * grad + momentum * momentum_buffer if nesterov else momentum_buffer)
        second_momentum_buffer = beta2 * second_momentum_buffer + (1 - beta2) * mean_of_each_row(update**2)
        even = update / (sqrt(second_momentum_buffer) + 1e-10)
        param = param - lr * sqrt(max(rows / columns, 1)) * even * norm(update) / norm(even)

    Args:
        weight_decay: shrinks the weights by `lr * weight_decay`.
        momentum: the decay rate of the gradient's running mean.
        beta2: the decay rate of the rows' mean squares.
        nesterov: uses Nesterov's momentum, which looks one step ahead.
        ns_coefficients: the coefficients of the Newton-Schulz iteration: see `Muon`.
        eps: the smallest norm that an update is divided by before the iteration.
        ns_steps: the number of Newton-Schulz iterations.
        adjust_lr_fn: how the rate follows a matrix's shape: see `Muon`.
        flatten: how to read more than two dimensions: see `Muon`.
        splits: cuts each matrix's rows into so many matrices.
        transposed: the weights are stored as (inputs, outputs), so their columns count as rows.
    """

    # A parameter has only one of the second moments. `flatten` and `transposed` decide which.
    state_slots = {
        "momentum_buffer": PerElement(),
        "second_momentum_buffer": PerRow(),
        "second_momentum_of_columns": PerColumn(),
        "second_momentum_of_channels": PerChannel(),
        "second_momentum_of_flat_columns": PerFlatColumn(),
    }
    _sparse_error = refusing_sparse("NorMuon does not support sparse gradients")

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite = 0.02,
        weight_decay: NonNegative = 0.0,
        momentum: NonNegative = 0.95,
        beta2: Fraction = 0.95,
        nesterov: bool = True,
        ns_coefficients: Polynomials = COEFFICIENTS,
        eps: NonNegative = EPS,
        ns_steps: Steps = STEPS,
        adjust_lr_fn: Adjustment = None,
        flatten: Flatten = None,
        splits: Splits = 1,
        transposed: Transposed = False,
    ) -> Value:
        view = view_of(param.ndim, flatten, splits, transposed)
        update = advance_momentum(grad, state, momentum, nesterov)
        update = orthogonalize(update, ns_coefficients, ns_steps, eps, **view._asdict())

        along: tuple[int, ...]
        if view.flatten and param.ndim > 2 and transposed:
            key, along = "second_momentum_of_flat_columns", (0,)
        elif view.flatten and param.ndim > 2:
            key, along = "second_momentum_of_channels", tuple(range(1, param.ndim))
        else:
            key, along = ("second_momentum_of_columns", (-2,)) if transposed else ("second_momentum_buffer", (-1,))
        squares = update.square().mean(along, keepdim=True)
        state[key] = state[key].lerp(squares, 1 - beta2)
        scales = 1 / (state[key].sqrt() + _TINY)
        if splits > 1:
            update = map_matrices(_with_norms_of, (update * scales, update), **view._asdict())
        else:  # both norms follow from the rows' squares, with no further pass over the elements
            matrix = None if view.flatten else (-2, -1)
            before, after = (rows.sum(matrix, keepdim=True).sqrt() for rows in (squares, squares * scales * scales))
            update = update * (scales * (before / (after + _TINY)))

        if weight_decay:
            param = param * (1 - lr * weight_decay)
        return param - lr * shape_factor(param, view, adjust_lr_fn) * update

    def __init__(
        self,
        params: ParamsT,
        lr: Number = ...,
        weight_decay: float = ...,
        momentum: float = ...,
        beta2: float = ...,
        *,
        nesterov: bool = ...,
        ns_coefficients: Coefficients = ...,
        eps: float = ...,
        ns_steps: int = ...,
        adjust_lr_fn: str | None = ...,
        flatten: bool | None = ...,
        splits: int = ...,
        transposed: bool = ...,
        **options: Unpack[Options],
    ) -> None: ...  # for editors: `Base` generates it from the rule

    def _check_new_group(self, group: dict[str, Any]) -> None:
        settings_of(self._rule, group, index=len(self.param_groups))
        check_shapes(group)


def _with_norms_of(stack: Tensor, others: Tensor) -> Tensor:
    """Scales each matrix to the norm of its counterpart in `others`."""
    wanted, found = (matrices.norm(dim=(1, 2), keepdim=True) for matrices in (others, stack))
    return stack * (wanted / (found + _TINY))
