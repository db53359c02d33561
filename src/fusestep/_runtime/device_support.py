"""Which devices have kernels. A GPU is probed when its first tensor turns up."""

import warnings

import torch
from torch import Tensor

from fusestep._backends import triton
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.ir import Operand, Role
from fusestep._native import _C, PLAIN_TYPES, Path, Signature, devices
from fusestep._runtime.distributed.shards import any_sharded
from fusestep._torch_internals import is_transformed, untransformed

allowed = devices.ALL  # a bit for each device that is not known to lack kernels
_reasons: dict[int, str | None] = {}  # for each GPU that has been probed: why it has no kernels, or None


def has_gpu_kernels(tensor: Tensor) -> bool:
    """Returns whether a tensor is a plain one or a DTensor, on a GPU that Triton serves."""
    number = devices.number_of(tensor)
    return number > 0 and (is_plain(tensor) or any_sharded([tensor])) and not unsupported_reason(number)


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


def unsupported_reason(number: int) -> str | None:
    """Returns why a GPU has no kernels, or None if it has them."""
    global allowed
    if number not in _reasons:
        _reasons[number] = _probe(number)
        if _reasons[number]:
            allowed &= ~(1 << number)
    return _reasons[number]


def _probe(number: int) -> str | None:
    try:
        _launch_a_kernel(number)
    except torch.OutOfMemoryError:  # says nothing about the device's support
        raise
    except Exception as error:  # Triton may lack a C compiler, say, or not know the chip
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return "Triton is not installed"
        last_line = str(error).strip().rpartition("\n")[2]
        reason = f"Triton fails there ({type(error).__name__}: {last_line})"
        warnings.warn(f"fusestep will use PyTorch operations on {devices.device_at(number)}: {reason}", stacklevel=2)
        return reason
    return None


@untransformed
def _launch_a_kernel(number: int) -> None:
    operand, scratch = Operand(Role.TENSOR), torch.empty(1, dtype=torch.float32, device=devices.device_at(number))
    signature = Signature(Tracer().graph([operand], (), {operand: 0.0}), None, None, ((None, True, True, -1),), 0)
    triton.prepare(_C.plan_lists(signature, [[scratch]], (), Path.KERNEL, devices.ALL, False, None), number, 0, ())()
