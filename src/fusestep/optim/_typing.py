"""The types of the arguments that all constructors share."""

from typing import TypedDict

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusestep._compiler.passes.precision import Precision
from fusestep._compiler.passes.state_bits import StateBitsArgument
from fusestep._runtime.options import Nonfinite

__all__ = ["Number", "Options", "ParamsT", "StepOptions", "Unpack"]

Number = float | Tensor


class StepOptions(TypedDict, total=False):
    """What every optimizer takes beyond PyTorch's arguments. `Base` describes them."""

    max_grad_norm: float | None
    norm_type: float
    nonfinite: Nonfinite
    precision: Precision
    state_bits: StateBitsArgument
    lazy: bool
    offload: bool


class Options(StepOptions, total=False):
    """The step options, and PyTorch's flags that choose how a step runs."""

    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool
