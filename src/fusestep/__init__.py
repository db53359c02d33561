"""Everything that PyTorch training does after `backward()`, on compiled multi-tensor kernels."""

# ruff: noqa: E402

from fusestep._launcher import launch_if_asked
from fusestep._requirements import check_requirements

check_requirements()
launch_if_asked()  # before torch is imported

from fusestep import optim
from fusestep._integrations.adopting import convert
from fusestep._integrations.backward import step_in_backward
from fusestep._integrations.backward.offloading import offload_gradients
from fusestep._integrations.explain import explain
from fusestep._integrations.patching import patch
from fusestep._integrations.scaler import GradScaler
from fusestep._integrations.trainers import take_over
from fusestep._ops.averaging import ema_update_
from fusestep._ops.clipping import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from fusestep._ops.foreach import foreach
from fusestep._ops.norms import get_norms
from fusestep._ops.zeroing import zero_grad
from fusestep._runtime.state import migrations as _migrations
from fusestep._version import VERSION

__version__ = VERSION

_migrations.alias_moved_modules()

__all__ = [
    "GradScaler",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "convert",
    "ema_update_",
    "explain",
    "foreach",
    "get_norms",
    "get_total_norm",
    "offload_gradients",
    "optim",
    "patch",
    "step_in_backward",
    "take_over",
    "zero_grad",
]
