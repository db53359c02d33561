"""Which devices have kernels. Each is probed when its first tensor turns up."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fusestep._backends import triton
from fusestep._backends.llvm.probe import probe
from fusestep._backends.triton import jit
from fusestep._native import PLAIN_TYPES, devices
from fusestep._runtime.distributed.shards import local_part
from fusestep._torch_internals.modes import in_default_modes
from fusestep._torch_internals.tensors import is_transformed

allowed = 0 if devices.KERNELS_OFF else devices.ALL  # a bit for each device that is not known to lack kernels
known = 0  # `devices.HOST` once the host has been probed. Plans on it alone then skip the probing
_reasons: dict[int, str | None] = {}  # for each device that has been probed: why it has no kernels, or None
_warned: dict[int, str] = {}  # for each device that has been warned of, the reason


def has_gpu_kernels(tensor: Tensor) -> bool:
    """Returns whether a tensor, or this rank's part of it, is a plain one on a GPU that Triton serves."""
    number = devices.number_of(tensor)
    return number > 0 and is_plain(local_part(tensor)) and not unsupported_reason(number)


def is_plain(tensor: Tensor) -> bool:
    """Returns whether a tensor is neither of a subclass nor wrapped by one of `torch.func`'s transforms."""
    return type(tensor) in PLAIN_TYPES and not is_transformed(tensor)


def suits_foreach(tensor: Tensor) -> bool:
    """Returns whether multi-tensor operations take it. They may refuse subclasses, `vmap` and negative views."""
    return is_plain(tensor) and not tensor.is_neg()


def is_on_host(tensor: Tensor) -> bool:
    """Returns whether a value can be read without waiting for a device."""
    return tensor.is_cpu and is_plain(tensor) and not (devices.EMULATED and has_gpu_kernels(tensor))


def is_captured(tensor: Tensor) -> bool:
    """Returns whether a CUDA graph is being recorded on the tensor's device."""
    return tensor.is_cuda and type(tensor) in PLAIN_TYPES and torch.cuda.is_current_stream_capturing()


def is_capturing(number: int) -> bool:
    """Returns whether a CUDA graph is being recorded on a GPU."""
    return jit.is_capturing(devices.device_at(number))


def unsupported_reason(number: int) -> str | None:
    """Returns why a device has no kernels, or None if it has them."""
    global allowed, known
    if number not in _reasons:
        reason = _ruled_out(number)
        if not reason and number and is_capturing(number):  # the probe has to wait, and so has each kernel's own check
            return None
        _reasons[number] = reason or _probe(number)
        if _reasons[number]:
            allowed &= ~(1 << number)
        if number == 0:
            known = devices.HOST
    return _reasons[number]


def failure_in(number: int, subject: str, check: Callable[[], str | None]) -> str | None:
    """Runs a check that returns what is wrong with its subject, or raises. Warns of a failure, and returns it."""
    try:
        with in_default_modes(devices.device_at(number)):
            problem = check()
    except torch.OutOfMemoryError:  # says nothing about the device's support
        raise
    except Exception as error:  # Triton may lack a C compiler, say, or not know the chip
        last_line = str(error).strip().rpartition("\n")[2]
        problem = f"fails there ({type(error).__name__}: {last_line})"
    if problem:
        warn_of_fallback(number, f"{subject} {problem}")
    return problem and f"{subject} {problem}"


def warn_of_fallback(number: int, reason: str) -> None:
    """Warns once for each device, since one cause tends to break many kernels."""
    if number not in _warned:
        _warned[number] = reason
        warnings.warn(
            f"fusestep will use PyTorch operations on {devices.device_at(number)} where its kernels cannot be used: "
            f"{reason}. No tensor was harmed, and fusestep.explain shows which ones this concerns",
            stacklevel=2,
        )


def first_failure(device: torch.device) -> str | None:
    """Returns the reason that was given in a device's warning, if it has had one."""
    return next((reason for number, reason in _warned.items() if devices.device_at(number) == device), None)


def _ruled_out(number: int) -> str | None:
    """Returns a reason that is the user's own choice, and so needs no warning."""
    if devices.KERNELS_OFF:
        return devices.KERNELS_OFF
    return "Triton is not installed" if number and not jit.is_installed() else None


def _probe(number: int) -> str | None:
    if number:
        return failure_in(number, "Triton", partial(triton.probe, number))
    return None if devices.EMULATED else failure_in(0, "LLVM", probe)  # an emulated GPU leaves the host no tensors
