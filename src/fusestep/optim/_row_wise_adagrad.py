"""Adagrad with one sum for each row, with the arguments and state of TorchRec's."""

from fusestep.optim._base import Base
from fusestep.optim._typing import Number, Options, ParamsT, Unpack
from fusestep.optim.rules import Finite, NonNegative, PerRow, Scalar, State, Value


class RowWiseAdagrad(Base):
    """Divides each row's step by the root of its summed mean squared gradients. A vector counts as one row.

    It keeps one number for each row of an embedding table, and takes sparse and dense gradients. Its arguments and
    state are those of TorchRec's RowWiseAdagrad. At each step, counted from 1:

        grad = grad + weight_decay * param
        sum = sum + mean_of_each_row(grad**2)
        param = param - lr / (1 + (step - 1) * lr_decay) * grad / (sqrt(sum) + eps)

    Args:
        lr_decay: how fast the learning rate falls with the number of steps.
        weight_decay: adds this multiple of the weights to the gradient. It moves every row, unless `lazy` is set.
        initial_accumulator_value: where `sum` starts.
    """

    state_slots = {"step": Scalar(), "sum": PerRow("initial_accumulator_value")}

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite = 1e-2,
        lr_decay: NonNegative = 0.0,
        weight_decay: NonNegative = 0.0,
        initial_accumulator_value: NonNegative = 0.0,
        eps: NonNegative = 1e-10,
        maximize: bool = False,
    ) -> Value:
        if maximize:
            grad = -grad
        if weight_decay:
            grad = grad + weight_decay * param
        rate = lr / (1 + state["step"] * lr_decay)
        state["step"] += 1
        state["sum"] += (grad * grad).mean(dim=-1, keepdim=True)
        return param - grad * (rate / (state["sum"].sqrt() + eps))

    def __init__(
        self,
        params: ParamsT,
        lr: Number = ...,
        lr_decay: float = ...,
        weight_decay: float = ...,
        initial_accumulator_value: float = ...,
        eps: float = ...,
        *,
        maximize: bool = ...,
        **options: Unpack[Options],
    ) -> None: ...  # for editors: `Base` generates it from the rule
