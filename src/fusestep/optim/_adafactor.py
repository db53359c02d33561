"""Adafactor (Shazeer and Stern, 2018), as PyTorch has it."""

from typing import Annotated, Any

import torch
from torch import Tensor

from fusestep._compiler.frontend.hyperparameters import Range
from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim._steps import at_least
from fusestep.optim._typing import ParamsT, StepOptions, Unpack
from fusestep.optim.rules import Finite, NonNegative, PerColumn, PerElement, PerRow, Scalar, State, Value, rms

NotPositive = Annotated[Any, Range("finite and not positive", high=0.0)]


class Adafactor(Base, torch.optim.Adafactor):
    """Divides the gradient by its running root mean square, which a matrix keeps only for each row and each column.

    The step is relative to the parameter's own size. A vector keeps its whole `variance`. For 16-bit parameters,
    `row_var`, `col_var` and the default `eps[0]` are float32's.

    It replaces `torch.optim.Adafactor`, with the same arguments and state. At each step, counted from 1:

        share = step**beta2_decay
        row_var = (1 - share) * row_var + share * mean_of_each_row(grad**2)
        col_var = (1 - share) * col_var + share * mean_of_each_column(grad**2)
        variance = row_var * col_var / max(mean(row_var), eps[0])
        update = grad / sqrt(max(variance, eps[0] ** 2))
        rate = max(rms(param), eps[1]) * min(lr, 1 / sqrt(step))
        param = param * (1 - lr * weight_decay) - rate * update / max(rms(update) / d, 1)

    Args:
        lr: the largest step, as a share of the parameter's root mean square.
        beta2_decay: how fast a new gradient's share of the running means falls.
        eps: the smallest denominator (None is the dtype's epsilon), and the smallest size that a parameter counts as.
        d: an update is scaled down until its root mean square is at most this.
        weight_decay: shrinks the weights by `lr * weight_decay`.
    """

    state_slots = {
        "step": Scalar(),
        "row_var": PerRow(),
        "col_var": PerColumn(),
        "variance": PerElement(nonnegative=True),
    }
    _sparse_error = refusing_sparse("Adafactor does not support sparse gradients")

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        beta2_decay: NotPositive,
        eps: tuple[NonNegative | None, NonNegative],
        d: Finite,
        weight_decay: NonNegative,
        maximize: bool,
    ) -> Value:
        eps1, eps2 = torch.finfo(param.dtype).eps if eps[0] is None else eps[0], eps[1]
        if maximize:
            grad = -grad
        step = state["step"] = state["step"] + 1
        share, square = step**beta2_decay, grad * grad
        if grad.ndim > 1:
            rows = state["row_var"] = state["row_var"].lerp(square.mean(-1, keepdim=True), share)
            columns = state["col_var"] = state["col_var"].lerp(square.mean(-2, keepdim=True), share)
            # Roots of rows and columns cost far less than a root of each element's variance.
            scale = (rows.mean(-2, keepdim=True).clamp(min=eps1) / rows).sqrt() * columns.rsqrt()
        else:
            variance = state["variance"] = state["variance"].lerp(square, share)
            scale = variance.rsqrt()

        update = grad * scale.clamp(max=1 / eps1)
        rate = at_least(rms(param), eps2) * (step**-0.5).clamp(max=lr) / at_least(rms(update) / d, 1)
        if weight_decay:
            param = param * (1 - lr * weight_decay)
        return param - rate * update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Unpack[StepOptions],
    ) -> None:
        self._construct(locals())
