"""Loss scaling without a pass of its own over the gradients."""

from typing import Any

import torch
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from fusestep._step.decision import FIND_INF, Outcome
from fusestep._torch_internals import has_step_pre_hooks, is_called_on_overflow, loss_scale, scaler_record, uncompiled
from fusestep.optim._base import Base


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, with the same arguments, methods, `state_dict` and sequence of scales.

    With one of fusestep's optimizers, the step finds infinities while it measures the gradients, and unscales them
    while it updates. Any other optimizer is handled as PyTorch's scaler handles it.
    """

    @uncompiled
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Calls `optimizer.step(*args, **kwargs)`, which changes nothing if a gradient is NaN or infinite."""
        if not (self.is_enabled() and isinstance(optimizer, Base)):
            return super().step(optimizer, *args, **kwargs)
        scale, record = loss_scale(self), scaler_record(self, optimizer)
        is_usual = record["stage"] is OptState.READY and "closure" not in kwargs
        if scale is None or not is_usual or _has_other_readers(optimizer):
            result = super().step(optimizer, *args, **kwargs)
            # Unless it is fused, the optimizer was not called on an overflow, and would still tell of an older step.
            if not is_called_on_overflow(optimizer) and any(record["found_inf_per_device"].values()):
                optimizer._tell(Outcome(skipped=True))
            return result

        attributes = vars(optimizer)
        attributes.update(grad_scale=scale * attributes.get("grad_scale", 1), found_inf=FIND_INF)
        try:
            result = optimizer.step(*args, **kwargs)
        finally:
            del attributes["grad_scale"], attributes["found_inf"]
        found_inf = optimizer.step_skipped.to(scale.device, torch.float32)
        record.update(stage=OptState.STEPPED, found_inf_per_device={scale.device: found_inf})
        return result


def _has_other_readers(optimizer: Base) -> bool:
    """A pre-hook or a subclass's own `step` may look at the gradients, and expects them unscaled."""
    return has_step_pre_hooks(optimizer) or type(optimizer).step is not Base.step
