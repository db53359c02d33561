"""Loss scaling without a pass of its own over the gradients."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from fusestep._compiler.passes.scaling import Statistics
from fusestep._integrations.recorded import Recorded
from fusestep._integrations.watchers import is_watched
from fusestep._native import Path
from fusestep._ops.gradients import gradients_of
from fusestep._runtime.arguments import read_scalar
from fusestep._runtime.device_support import has_gpu_kernels, is_on_host
from fusestep._runtime.distributed.shards import is_split_over_ranks
from fusestep._runtime.groups import params_of
from fusestep._runtime.measuring import NO_RESULT, OVERFLOWED, StepResult
from fusestep._runtime.options import FIND_INF
from fusestep._runtime.tensor_list import SCALE
from fusestep._torch_internals.modes import uncompiled
from fusestep._torch_internals.optimizers import is_called_on_overflow, loss_scale, scaler_record
from fusestep.optim._base import Base


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, with the same arguments, methods, `state_dict` and sequence of scales.

    With an optimizer that is fusestep's or has been converted, the step finds infinities while it measures the
    gradients, and unscales them while it updates. Any other optimizer is handled as PyTorch's scaler handles it.
    """

    @uncompiled
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the gradients by the scale. For sharded ones, all ranks learn whether any has an overflow."""
        if not self._must_ask_ranks(optimizer) or (scale := loss_scale(self)) is None:
            super().unscale_(optimizer)
            return
        grads = gradients_of(params_of(optimizer.param_groups), SCALE, Path.KERNEL)
        overflowed = StepResult(Statistics(probe=grads.total_norm(math.inf).probe)).skipped()
        grads.rewrite(read_scalar("the scale", scale.double().reciprocal()))
        _record(self, optimizer, OptState.UNSCALED, overflowed, scale)

    def _must_ask_ranks(self, optimizer: Optimizer) -> bool:
        """Whether the gradients have yet to be unscaled, and an overflow may be on another rank alone."""
        is_scaled = self.is_enabled() and scaler_record(self, optimizer)["stage"] is OptState.READY
        return is_scaled and is_split_over_ranks(params_of(optimizer.param_groups))

    @uncompiled
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Steps the optimizer on unscaled gradients, or changes nothing if one of them is NaN or infinite."""
        if not (self.is_enabled() and isinstance(optimizer, Base | Recorded)):
            if self._must_ask_ranks(optimizer):  # for a fused optimizer, PyTorch would look for overflows by itself
                self.unscale_(optimizer)
            return super().step(optimizer, *args, **kwargs)
        scale, record = loss_scale(self), scaler_record(self, optimizer)
        if scale is None or record["stage"] is OptState.STEPPED or "closure" in kwargs:
            return super().step(optimizer, *args, **kwargs)  # for its error

        # With `fused=True`, PyTorch too calls the step on scaled gradients, and on an overflow.
        is_fused = is_called_on_overflow(optimizer)
        # Other code in or around the step expects unscaled gradients, and no call on an overflow.
        has_other_code = not is_fused and (any(args) or is_watched(optimizer))
        if record["stage"] is OptState.READY and has_other_code:
            self.unscale_(optimizer)
        if record["stage"] is OptState.READY:
            scaling = {"grad_scale": scale * getattr(optimizer, "grad_scale", 1), "found_inf": FIND_INF}
        else:
            found_inf = sum(flag.to(scale.device) for flag in record["found_inf_per_device"].values())
            may_wait = has_other_code or not (is_fused or has_gpu_kernels(scale))
            if may_wait and found_inf:
                optimizer._step_result = OVERFLOWED
                record["stage"] = OptState.STEPPED
                return None
            scaling = {"found_inf": found_inf}

        optimizer._step_result = NO_RESULT  # in case a wrapper does not pass the call on
        vars(optimizer).update(scaling)
        try:
            result = optimizer.step(*args, **kwargs)
        finally:
            for name in scaling:
                delattr(optimizer, name)
        _record(self, optimizer, OptState.STEPPED, optimizer._step_result.skipped(), scale)
        return result


def _record(scaler: GradScaler, optimizer: Optimizer, stage: OptState, flag: Tensor, scale: Tensor) -> None:
    # A copy from the host would wait for the device.
    found_inf = torch.full_like(scale, float(flag)) if is_on_host(flag) else flag.to(scale.device, torch.float32)
    scaler_record(scaler, optimizer).update(stage=stage, found_inf_per_device={scale.device: found_inf})
