"""Everything that PyTorch training does after `backward()`, on compiled multi-tensor kernels."""

from fusestep import optim
from fusestep._averaging import ema_update_
from fusestep._backward import step_in_backward
from fusestep._clipping import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from fusestep._explain import explain
from fusestep._foreach import foreach
from fusestep._integrations import convert, patch, take_over
from fusestep._scaler import GradScaler
from fusestep._version import VERSION
from fusestep._zeroing import zero_grad

__version__ = VERSION

__all__ = [
    "GradScaler",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "convert",
    "ema_update_",
    "explain",
    "foreach",
    "get_total_norm",
    "optim",
    "patch",
    "step_in_backward",
    "take_over",
    "zero_grad",
]
