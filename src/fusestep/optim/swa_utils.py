"""Stands in for `torch.optim.swa_utils`. A 16-bit average moves by `fusestep.ema_update_`, where PyTorch's would stall.

Any other average is left to PyTorch's functions.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import swa_utils
from torch.optim.swa_utils import PARAM_LIST, SWALR, update_bn

from fusestep._backends.dtypes import SIXTEEN_BITS
from fusestep._ops.averaging import ema_update_

__all__ = [
    "PARAM_LIST",
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

_Count = Tensor | int
_Average = Callable[[Tensor, Tensor, _Count], Tensor]
_AverageLists = Callable[[Sequence[Tensor], Sequence[Tensor], _Count], None]


class AveragedModel(swa_utils.AveragedModel):
    """PyTorch's class, with this module's equal-weight average as the default for a model that has 16-bit weights."""

    def update_parameters(self, model: Module) -> None:
        """Moves the average toward the model."""
        tensors = *self.module.parameters(), *self.module.buffers()
        if self.avg_fn or self.multi_avg_fn or not any(tensor.dtype in SIXTEEN_BITS for tensor in tensors):
            return super().update_parameters(model)
        self.multi_avg_fn = partial(_average_lists, _each_by_pytorch, None)
        try:
            super().update_parameters(model)
        finally:
            self.multi_avg_fn = None


def get_ema_multi_avg_fn(decay: float = 0.999) -> _AverageLists:
    """Returns a `multi_avg_fn` for an exponential moving average."""
    return partial(_average_lists, swa_utils.get_ema_multi_avg_fn(decay), decay)


def get_swa_multi_avg_fn() -> _AverageLists:
    """Returns a `multi_avg_fn` that gives all updates an equal weight."""
    return partial(_average_lists, swa_utils.get_swa_multi_avg_fn(), None)


def get_ema_avg_fn(decay: float = 0.999) -> _Average:
    """Returns an `avg_fn` for an exponential moving average."""
    return partial(_average, swa_utils.get_ema_avg_fn(decay), decay)


def get_swa_avg_fn() -> _Average:
    """Returns an `avg_fn` that gives all updates an equal weight."""
    return partial(_average, swa_utils.get_swa_avg_fn(), None)


def _weight(decay: float | None, count: _Count) -> float | Tensor:
    return 1 / (count + 1) if decay is None else 1 - decay


def _average_lists(
    theirs: Any, decay: float | None, averages: Sequence[Tensor], params: Sequence[Tensor], count: _Count
) -> None:
    if any(average.dtype in SIXTEEN_BITS for average in averages):
        ema_update_(averages, params, _weight(decay, count))
    else:
        theirs(averages, params, count)


def _average(theirs: Any, decay: float | None, average: Tensor, param: Tensor, count: _Count) -> Tensor:
    if average.dtype not in SIXTEEN_BITS:
        return theirs(average, param, count)
    ema_update_(result := average.detach().clone(), param, _weight(decay, count))
    return result


@torch.no_grad()
def _each_by_pytorch(averages: Sequence[Tensor], params: Sequence[Tensor], count: _Count) -> None:
    """PyTorch's function for lists fails on integer buffers."""
    for average, param in zip(averages, params, strict=True):
        average.copy_(swa_utils.get_swa_avg_fn()(average, param, count))
