"""A device parameter's twin: its weight and its gradient in the host's memory."""

from collections import deque
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import dense_of, outline
from fusestep._native import FLOAT_DTYPES, Reason
from fusestep._runtime.device_support import is_plain
from fusestep._runtime.distributed.shards import are_sharded_alike, laid_out_like, local_part, with_local_part
from fusestep._runtime.groups import Groups, name_among, params_of
from fusestep._runtime.offload import lanes, pinned
from fusestep._runtime.planning import plan_lists, signature_of
from fusestep._runtime.tensor_list import ZERO

GRADIENT_BUCKET = 128 << 20  # the bytes of gradients that a device keeps while their copies run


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
        self.held = 0  # how many gradients have left the device since the last step. The latest is in `grad`
        self.is_partial = False  # whether they are left from a block that ended in an error
        self.has_had_gradient = False  # whether `p.grad` would be a tensor now, had the gradients stayed there
        self.is_zeroed = False  # whether that tensor would hold the zeros of `zero_grad(set_to_none=False)`
        self._arrival = lanes.Done()  # the end of the latest one's copy
        self._earlier: Tensor | None = None  # the sum of the others

    def renewed_stand_in(self) -> Tensor:
        """Returns the stand-in, with no gradient. It is the same object at each step."""
        stand_in = self.stand_in
        stand_in.grad = stand_in.grad_dtype = None
        if local_part(stand_in).data_ptr() != self.weight.data_ptr():
            self.weight = local_part(stand_in).detach()  # a step has assigned `.data`, and may have kept the old one
        vars(stand_in).update(vars(self.param))
        return stand_in.requires_grad_(self.param.requires_grad)

    def receive(self, grad: Tensor) -> lanes.Done:
        """Starts to copy one more gradient, which must stay on the device until that is done."""
        if self.held:
            self._add_latest()
        lane = lanes.to_host(grad.device)
        lane.follow_device()
        self._arrival = lane.copy([(self.grad, grad)])
        self.held += 1
        self.has_had_gradient, self.is_zeroed = True, False
        return self._arrival

    @torch.inference_mode(False)
    def _add_latest(self) -> None:
        self._arrival.hold_host()
        if self._earlier is None:
            self._earlier = torch.empty_like(self.grad, dtype=torch.promote_types(self.grad.dtype, torch.float32))
        if self.held > 1:
            self._earlier.add_(self.grad)
        else:
            self._earlier.copy_(self.grad)

    def hold_zeros(self) -> None:
        """Takes zeros as the gradient."""
        self._arrival.hold_host()
        self.grad.zero_()
        self.held = 1

    def total(self, is_exact: bool) -> Tensor:
        """Returns the sum of the held gradients: in at least float32 with `is_exact`, or else in their dtype."""
        self._arrival.hold_host()
        if self.held == 1 or self._earlier is None:
            return self.grad
        self._earlier.add_(self.grad)
        if is_exact:
            self.grad.zero_()  # so that the sum stays the same, if this step is refused and taken again
            return self._earlier
        self.held = 1
        return self.grad.copy_(self._earlier)


class Twins:
    """One optimizer's twins, and the gradients that are on their way to them."""

    def __init__(self) -> None:
        self._twins: dict[int, Twin] = {}
        self._in_flight: deque[tuple[Tensor, lanes.Done]] = deque()
        self._bytes_in_flight = 0
        self.mode: str | None = None  # the optimizer's last `train()` or `eval()` call, or None if it is in doubt

    def __reduce__(self) -> Any:
        return Twins, ()

    @torch.inference_mode(False)
    def of(self, params: list[Tensor], groups: Groups) -> list[Twin]:
        """Returns the twins of those parameters that can have one, each once. It makes those that are missing."""
        params = _unshared([param for param in {id(p): p for p in params}.values() if can_have_twin(param)])
        missing = [p for p in params if id(p) not in self._twins or self._twins[id(p)].form != _form_of(p)]
        for twin in self.holding():
            if twin.form[:-1] != _form_of(twin.param)[:-1] and any(twin.param is p for p in params_of(groups)):
                raise RuntimeError(
                    f"{name_among(twin.param, groups)} has been cast, moved or reshaped since its gradient went to "
                    "the host. Call optimizer.zero_grad() to drop that"
                )
        if missing := [p for p in missing if id(p) not in self._twins or not self._twins[id(p)].held]:
            present = set(map(id, params_of(groups))) - set(map(id, missing))
            self._twins = {key: twin for key, twin in self._twins.items() if key in present}
            weights = [outline(local_part(param)) for param in missing]
            grads = [weight.to(_form_of(param)[-1]) for param, weight in zip(missing, weights, strict=True)]
            memory = pinned.allocate(weights + grads, any(lanes.has_streams(param.device) for param in missing))
            self._twins |= {id(p): Twin(p, memory[at], memory[len(missing) + at]) for at, p in enumerate(missing)}
        return [self._twins[id(param)] for param in params]

    def holding(self) -> list[Twin]:
        """Returns the twins that hold gradients which have left the device."""
        return [twin for twin in self._twins.values() if twin.held]

    def note_failed_backward(self) -> None:
        for twin in self.holding():
            twin.is_partial = True

    def require_whole_gradients(self) -> None:
        """Raises after a failed `backward()`. A retry would count its first gradients twice."""
        if any(twin.is_partial for twin in self._twins.values()):
            raise RuntimeError(
                "a block of offload_gradients ended in an error, and left a part of its gradients on the host. Call "
                "optimizer.zero_grad() to drop them"
            )

    def refuse_scaler(self) -> None:
        """Raises if there are gradients that a loss scaler would overlook."""
        if self.holding():
            raise RuntimeError(
                "offload_gradients has moved the gradients to the host, where only the step itself can unscale them. "
                "Use fusestep.GradScaler, and call its step() with no unscale_(). To clip, set optimizer.max_grad_norm"
            )

    def clear(self) -> None:
        """Frees all twins."""
        if self.holding():
            raise RuntimeError("gradients are waiting on the host: call step() or zero_grad() before offload = False")
        self._twins = {}

    def zero_grad(self, set_to_none: bool, identities: Container[int] | None = None) -> None:
        """Resets the gradients of all twins, or of the parameters that have these ids."""
        for key, twin in self._twins.items():
            if identities is None or key in identities:
                twin.held, twin.is_partial = 0, False
                twin.has_had_gradient = twin.is_zeroed = twin.has_had_gradient and not set_to_none

    def supply_zeros(self) -> None:
        """Gives zeros to parameters that went unused since `zero_grad(set_to_none=False)`. PyTorch steps those too."""
        for twin in self._twins.values():
            if twin.is_zeroed and not twin.held and twin.param.grad is None:
                twin.hold_zeros()

    def drop_gradients(self) -> None:
        """Forgets the gradients that a step has used."""
        for twin in self._twins.values():
            twin.held = 0

    @torch.no_grad()
    def take_gradient(self, param: Tensor) -> None:
        """Moves a parameter's gradient to its twin, where it adds to the earlier ones."""
        twin, grad = self._twins.get(id(param)), param.grad
        if twin is None or grad is None:  # `offload` may be turned off inside a block
            return
        local = local_part(grad if are_sharded_alike(param, grad) else laid_out_like(param, grad))
        local = local if local.layout is torch.strided else dense_of(local)
        self._in_flight.append((local, twin.receive(local)))
        self._bytes_in_flight += local.nbytes
        param.grad = None
        self.release_gradients(GRADIENT_BUCKET)

    def release_gradients(self, kept_bytes: int = 0) -> None:
        """Frees the oldest gradients on the device. Its allocator may hand their memory to the very next operation."""
        while self._in_flight and (self._bytes_in_flight > kept_bytes or not kept_bytes):
            grad, done = self._in_flight[0]
            done.hold_device()
            self._in_flight.popleft()
            self._bytes_in_flight -= grad.nbytes


def _unshared(params: list[Tensor]) -> list[Tensor]:
    """Leaves out parameters that share memory. Their updates add up, which those of two twins would not."""
    plan = plan_lists(signature_of(ZERO), [list(map(local_part, params))])
    shared = {entry.position for entry in plan.flagged() if entry.reasons & Reason.OVERLAP}
    return [param for position, param in enumerate(params) if position not in shared]
