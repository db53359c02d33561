"""A gradient that has left its device. `p.grad` holds a tensor with no memory there, so that loops need no change."""

import threading
from collections import deque
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import outline
from fusestep._native.interrupts import Uninterrupted
from fusestep._runtime.device_support import is_plain
from fusestep._runtime.offload import lanes
from fusestep._runtime.state.coded import Decoding
from fusestep._torch_internals.subclasses import wrapper_like
from fusestep._torch_internals.tensors import is_in_backward

GRADIENT_BUCKET = 128 << 20  # the bytes of gradients that the devices keep while their copies run

_aten = torch.ops.aten


class HostGradient(Decoding):
    """The sum of some gradients, kept on the host. Adding and zeroing happen there, and all else on a device's copy."""

    description = "an offloaded gradient"
    buffers: list[Tensor]  # for the latest gradient and, once it is needed, for the others' sum in at least float32
    is_partial = False  # whether it is left from a block that ended in an error
    has_latest = has_earlier = False  # with neither, it is zero
    _arrival = lanes.Done()  # the end of the latest one's copy

    def __new__(cls, buffers: list[Tensor], device: torch.device) -> "HostGradient":
        self = wrapper_like(cls, outline(buffers[0]), buffers[0].dtype, device)
        self.buffers = buffers
        return self

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *others = args
        is_on_one_list = isinstance(first, list) and not any(isinstance(other, list) for other in others)
        if operation is _aten._foreach_zero_.default:
            for tensor in first:
                tensor.zero_()
            return None
        if is_on_one_list and len(first) > 1 and "foreach" in operation.name():  # or the device would get all at once
            results = [operation([tensor], *others, **kwargs or {}) for tensor in first]
            return results[0] and [result for (result,) in results]
        if isinstance(first, cls) and operation is _aten.zero_.default:
            first.has_latest = first.has_earlier = first.is_partial = False
        elif isinstance(first, cls) and operation is _aten.add_.Tensor and not kwargs and first.is_like(*others):
            first.receive(*others)
            release_gradients(GRADIENT_BUCKET if is_in_backward() else 0)  # other callers may go on to write to it
        else:
            return super().__torch_dispatch__(operation, types, args, kwargs)
        return first

    def add_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Makes the device wait for the copy. Unlike autograd, a hook may go on to write to what it has added."""
        super().add_(*args, **kwargs)
        release_gradients()
        return self

    __iadd__ = add_

    def is_like(self, other: Any) -> bool:
        form = torch.strided, self.shape, self.dtype, self.device
        return is_plain(other) and (other.layout, other.shape, other.dtype, other.device) == form

    def decoded(self) -> Tensor:
        return torch.empty_like(self.buffers[0], device=self.device).copy_(self.total(is_exact=True))

    @torch.no_grad()
    def store(self, values: Tensor) -> None:
        self._arrival.hold_host()
        self.buffers[0].copy_(values)
        self.has_latest, self.has_earlier = True, False

    @torch.inference_mode(False)
    def holding(self, values: Tensor) -> "HostGradient":
        new = HostGradient([torch.empty_like(values, device="cpu")], values.device)
        new.store(values)
        return new

    def receive(self, grad: Tensor) -> None:
        """Starts to copy one more gradient, which stays on the device until `release_gradients` frees it."""
        if self.has_latest:
            self._add_latest()
        lane = lanes.to_host(grad.device)
        lane.follow_device()
        with Uninterrupted():  # or the gradient could be freed under its copy
            self._arrival, self.has_latest = lane.copy([(self.buffers[0], grad)]), True
            _in_flight.add(grad, self._arrival)

    @torch.inference_mode(False)
    def _add_latest(self) -> None:
        self._arrival.hold_host()
        latest = self.buffers[0]
        if len(self.buffers) == 1:
            self.buffers.append(torch.empty_like(latest, dtype=torch.promote_types(latest.dtype, torch.float32)))
        if self.has_earlier:
            self.buffers[1].add_(latest)
        else:
            self.buffers[1].copy_(latest)
        self.has_earlier = True

    def total(self, is_exact: bool) -> Tensor:
        """Returns the buffer that has the whole sum: unrounded with `is_exact`, or else in the gradients' dtype."""
        self._arrival.hold_host()
        latest, total = self.buffers[0], self.buffers[self.has_earlier]
        with Uninterrupted():  # or the latest could be added again
            if self.has_earlier and self.has_latest:
                total.add_(latest)
            elif not (self.has_earlier or self.has_latest):
                total.zero_()
            total = total if is_exact else latest.copy_(total)
            self.has_latest, self.has_earlier = total is latest, total is not latest
        return total

    @torch.inference_mode(False)
    def leave_buffers(self) -> None:
        """Moves its values into memory of its own, since a newer gradient needs the buffers."""
        self._arrival.hold_host()
        self.buffers = [buffer.clone() for buffer in self.buffers]


class _InFlight:
    """The gradients whose copies may still be running."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Tensor, lanes.Done]] = deque()
        self._bytes = 0
        self._lock = threading.Lock()  # autograd has a thread for each GPU

    def add(self, grad: Tensor, done: lanes.Done) -> None:
        with Uninterrupted(), self._lock:
            self._queue.append((grad, done))
            self._bytes += grad.nbytes

    def release_gradients(self, kept_bytes: int = 0) -> None:
        """Frees the oldest gradients on the device. Its allocator may hand their memory to the very next operation."""
        with Uninterrupted(), self._lock:  # or the lock could stay held, and the count go wrong
            while self._queue and (self._bytes > kept_bytes or not kept_bytes):
                self._queue[0][1].hold_device()
                self._bytes -= self._queue.popleft()[0].nbytes


_in_flight = _InFlight()
release_gradients = _in_flight.release_gradients
