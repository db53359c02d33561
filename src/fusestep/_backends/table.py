"""The back end that compiles and launches kernels on each device. What no kernel takes is left to `aten/`."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from fusestep._backends import llvm, triton
from fusestep._backends.llvm import sweeps as llvm_sweeps
from fusestep._backends.triton import sweeps as triton_sweeps


class Backend(NamedTuple):
    """Each function takes a plan and a device's number first, and works on that device's entries."""

    prepare: Callable[..., Callable[[], None]]  # compiles graphs with no reductions, and returns their launch
    sweeps: Callable[..., Any]  # compiles the other graphs, as `_runtime/sweeps.py` describes
    norm: Callable[..., tuple[Any, Any, Any] | None]  # gives the `value`, `probe` and `rounded` of a `Norm`


_HOST = Backend(llvm.prepare, llvm_sweeps.Sweeps, llvm.norm)
_GPU = Backend(triton.prepare, triton_sweeps.Sweeps, triton.norm)


@cache
def backends_of(devices: int) -> tuple[tuple[int, Backend], ...]:
    """Returns the number and the back end of each device in a plan's set of them."""
    return tuple((number, _GPU if number else _HOST) for number in range(devices.bit_length()) if devices >> number & 1)
