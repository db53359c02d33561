"""A device parameter's twin: its weight and its gradient in the host's memory."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import outline
from fusestep._native import FLOAT_DTYPES, Reason
from fusestep._runtime.device_support import is_plain
from fusestep._runtime.distributed.shards import are_sharded_alike, laid_out_like, local_part, with_local_part
from fusestep._runtime.groups import Groups, params_of
from fusestep._runtime.offload import gradients, lanes, pinned
from fusestep._runtime.offload.gradients import HostGradient
from fusestep._runtime.planning import plan_lists, signature_of
from fusestep._runtime.tensor_list import ZERO


def can_have_twin(param: Any) -> bool:
    """Returns whether it is a dense array on a device. A quantized subclass, say, keeps its state where it is."""
    if not isinstance(param, Tensor) or param.is_cpu or param.is_meta:
        return False
    local = local_part(param)
    return is_plain(local) and local.layout is torch.strided and not local.is_nested and local.dtype in FLOAT_DTYPES


def stand_in_for(param: Tensor, weight: Tensor) -> Tensor:
    """Returns a parameter like this one, over `weight` in place of its own memory or its rank's part."""
    stand_in = torch.nn.Parameter(with_local_part(param, weight), param.requires_grad)
    vars(stand_in).update(vars(param))  # optimizers read marks that other code has left there
    if param.is_leaf:
        stand_in.grad_dtype = param.grad_dtype
    return stand_in


@torch.inference_mode(False)
def blank_for(param: Any) -> Any:
    """Returns an uninitialized stand-in, from which new state takes its shape, dtype and device."""
    if not can_have_twin(param):
        return param
    return stand_in_for(param, torch.empty_like(local_part(param), device="cpu"))


def _form_of(param: Tensor) -> tuple[Any, ...]:
    """Returns the device, dtype, shape, strides and gradient dtype. If one changes, the twin must be made again."""
    local, grad = local_part(param), param.grad
    dtype = grad.dtype if grad is not None else param.is_leaf and param.grad_dtype
    return local.device, local.dtype, local.shape, local.stride(), dtype or param.dtype


class Twin:
    """One parameter's buffers on the host. `weight` is copied anew for each step, since users may edit theirs."""

    def __init__(self, param: Tensor, weight: Tensor, grad: Tensor) -> None:
        self.param, self.form, self.weight, self.grad = param, _form_of(param), weight, grad
        self.stand_in = stand_in_for(param, weight)
        self._buffers = [grad]
        self._last: Callable[[], HostGradient | None] = lambda: None  # the one that was last given those

    def renewed_stand_in(self) -> Tensor:
        """Returns the stand-in, with no gradient. It is the same object at each step."""
        stand_in = self.stand_in
        stand_in.grad = stand_in.grad_dtype = None
        if local_part(stand_in).data_ptr() != self.weight.data_ptr():
            self.weight = local_part(stand_in).detach()  # a step has assigned `.data`, and may have kept the old one
        vars(stand_in).update(vars(self.param))
        return stand_in.requires_grad_(self.param.requires_grad)

    def held(self) -> HostGradient | None:
        """Returns the parameter's gradient, or this rank's part of it, if its values are in the twin."""
        last, grad = self._last(), self.param.grad
        is_held = last is not None and grad is not None and local_part(grad) is last and last.buffers is self._buffers
        return last if is_held else None

    def vacate(self) -> None:
        """Makes the gradient buffers reusable. If the user still holds the last gradient, that gets a copy."""
        if (last := self._last()) is not None and last.buffers is self._buffers:
            last.leave_buffers()

    @torch.no_grad()
    def take_gradient(self) -> None:
        """Moves the parameter's gradient to the host, if it is dense and still on the device."""
        param, grad = self.param, self.param.grad
        if grad is None or grad.is_sparse or not is_plain(local_part(grad)) or _form_of(param) != self.form:
            return
        self.vacate()
        held = HostGradient(self._buffers, param.device)
        held.receive(local_part(grad if are_sharded_alike(param, grad) else laid_out_like(param, grad)))
        self._last, param.grad = weakref.ref(held), with_local_part(param, held)
        gradients.release_gradients(gradients.GRADIENT_BUCKET)


class Twins:
    """One optimizer's twins."""

    def __init__(self) -> None:
        self._twins: dict[int, Twin] = {}
        self.mode: str | None = None  # the optimizer's last `train()` or `eval()` call, or None if it is in doubt

    def __reduce__(self) -> Any:
        return Twins, ()

    @torch.inference_mode(False)
    def of(self, params: list[Tensor], groups: Groups) -> list[Twin]:
        """Returns the twins of those parameters that can have one, each once. It makes those that are missing."""
        params = _unshared([param for param in {id(p): p for p in params}.values() if can_have_twin(param)])
        if missing := [p for p in params if id(p) not in self._twins or self._twins[id(p)].form != _form_of(p)]:
            present = set(map(id, params_of(groups))) - set(map(id, missing))
            self._twins = {key: twin for key, twin in self._twins.items() if key in present}
            weights = [outline(local_part(param)) for param in missing]
            grads = [weight.to(_form_of(param)[-1]) for param, weight in zip(missing, weights, strict=True)]
            memory = pinned.allocate(weights + grads, any(lanes.has_streams(param.device) for param in missing))
            self._twins |= {id(p): Twin(p, memory[at], memory[len(missing) + at]) for at, p in enumerate(missing)}
        return [self._twins[id(param)] for param in params]

    def held(self) -> list[HostGradient]:
        """Returns the gradients that have left the device."""
        return [held for twin in self._twins.values() if (held := twin.held()) is not None]

    def require_whole_gradients(self) -> None:
        """Raises after a failed `backward()`. A retry would count its first gradients twice."""
        if any(held.is_partial for held in self.held()):
            raise RuntimeError(
                "a block of offload_gradients ended in an error, and left a part of its gradients on the host. Call "
                "optimizer.zero_grad() to drop them"
            )

    def clear(self) -> None:
        """Brings the gradients back to the device, and frees all twins."""
        self.require_whole_gradients()
        for twin in self._twins.values():
            if (held := twin.held()) is not None:
                twin.param.grad = with_local_part(twin.param, held.decoded())
        self._twins = {}


def _unshared(params: list[Tensor]) -> list[Tensor]:
    """Leaves out parameters that share memory. Their updates add up, which those of two twins would not."""
    plan = plan_lists(signature_of(ZERO), [list(map(local_part, params))])
    shared = {entry.position for entry in plan.flagged() if entry.reasons & Reason.OVERLAP}
    return [param for position, param in enumerate(params) if position not in shared]
