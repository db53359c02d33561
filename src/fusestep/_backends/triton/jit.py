"""Turns source text into Triton kernels, and launches them. Only this file imports Triton, and only when called."""

import contextlib
import importlib.util
import itertools
import linecache
import weakref
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from fusestep._compiler.ir import CACHE_SIZE

_THREADS = 128
_COUNTS = ("entries", "stride", "blocks")  # Triton would compile anew for a count of 1, or a multiple of 16
_serial_numbers = itertools.count()


class Kernel(NamedTuple):
    function: Any
    one_warp: bool
    options: dict[torch.device, dict[str, Any]]  # for each device that it has been compiled for


class Launch(NamedTuple):
    kernel: Kernel
    programs: int
    arguments: tuple[Any, ...]


def is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def is_capturing(device: torch.device) -> bool:
    """Returns whether a CUDA graph is being recorded on the device's current stream."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()


def selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Selects a device. Triton launches on the current stream of the current device."""
    if device.type == "cuda":
        return torch.cuda.device(device.index)
    import numpy

    return numpy.errstate(all="ignore")  # the interpreter's arithmetic would warn of each NaN


@lru_cache(CACHE_SIZE)
def load(source: str, one_warp: bool = False) -> Kernel:
    """Returns the kernel for the one function that the source defines."""
    import triton
    from triton.language.extra import libdevice

    # Triton reads a function's text through `inspect`.
    filename = f"<fusestep kernel {next(_serial_numbers)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    library = SimpleNamespace(pow=_interpreted_pow) if triton.knobs.runtime.interpret else libdevice
    defined: dict[str, Any] = {}
    exec(
        compile(source, filename, "exec"), {"tl": triton.language, "libdevice": library, "__name__": __name__}, defined
    )
    (function,) = defined.values()
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return Kernel(triton.jit(function, do_not_specialize=_COUNTS), one_warp, {})


def prepare(launches: Sequence[Launch], device: torch.device) -> None:
    """Compiles and loads the kernels that are new to the device."""
    for kernel, programs, arguments in launches:
        if device not in kernel.options:
            options = _options(kernel)
            compiled = kernel.function.run(*arguments, grid=(programs,), warmup=True, **options)
            if compiled is not None:  # the interpreter compiles nothing
                compiled[programs, 1, 1]  # asking for its launcher loads it
            kernel.options[device] = options


def run(launches: Sequence[Launch], device: torch.device) -> None:
    """Launches kernels. All are prepared first, so that an interrupted compile leaves no step half done."""
    prepare(launches, device)
    for kernel, programs, arguments in launches:
        kernel.function[(programs,)](*arguments, **kernel.options[device])


def _options(kernel: Kernel) -> dict[str, Any]:
    import triton

    if triton.knobs.runtime.interpret:
        return {}
    target = triton.runtime.driver.active.get_current_target()
    # With neither contraction nor flushing to zero, the arithmetic is the CPU's.
    options = {"num_warps": 1 if kernel.one_warp else _THREADS // target.warp_size, "enable_fp_fusion": False}
    options["sanitize_overflow"] = False  # integers wrap on purpose, and TRITON_DEBUG would assert that they do not
    return options | ({"enable_reflect_ftz": False} if target.backend == "cuda" else {})


def _interpreted_pow(base: Any, exponent: Any) -> Any:
    """The interpreter has no libdevice."""
    handle = base.handle
    return type(base)(type(handle)(handle.data**exponent.handle.data, handle.dtype), base.type)
