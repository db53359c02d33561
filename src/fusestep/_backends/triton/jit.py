"""Turns source text into Triton kernels, and launches them. Only this file imports Triton, and only when called."""

import contextlib
import importlib.util
import itertools
import linecache
import weakref
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from fusestep._compiler.ir import CACHE_SIZE
from fusestep._torch_internals.modes import current_stream

_THREADS = 128
_MOST_REGISTERS = 255  # of a thread, on NVIDIA's chips
_AS_IT_IS = contextlib.nullcontext()
_serial_numbers = itertools.count()

Launcher = Callable[[int, int, tuple[Any, ...]], None]  # takes a number of programs, a stream and arguments

# A CUDA graph has only a kernel's address, and Triton unloads a kernel that is collected. So these stay for good.
_captured: set[Launcher] = set()


class Kernel(NamedTuple):
    """A function for Triton to compile."""

    function: Any
    one_warp: bool
    launchers: dict[torch.device, Launcher]  # for each device that it has been compiled for


class Launch(NamedTuple):
    """A kernel's arguments are 32-bit counts and tensors, and have the same dtypes in each of its launches."""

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
    if device.index is None:
        return False
    with selected(device):
        return torch.cuda.is_current_stream_capturing()


def selected(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Selects a device. Kernels are loaded on the current one."""
    is_current = (index := device.index) is None or index == torch.cuda.current_device()
    return _AS_IT_IS if is_current else torch.cuda.device(index)


@cache
def has_fast_float64(device: torch.device) -> bool:
    """Returns whether float64 runs at about half of float32's rate. On most chips it is a 32nd or less."""
    import triton

    if is_interpreted():
        return True
    with selected(device):
        target = triton.runtime.driver.active.get_current_target()
    return target.arch in (70, 80, 90, 100) or str(target.arch).startswith("gfx9")


@lru_cache(CACHE_SIZE)
def load(source: str, one_warp: bool = False) -> Kernel:
    """Returns the kernel for the one function that the source defines."""
    import triton
    from triton.language.extra import libdevice

    if not is_interpreted() and triton.runtime.driver.active.get_current_target().backend == "hip":
        source = source.replace("tl.sqrt_rn(", "libdevice.sqrt(")  # Triton 3.6's gives NaN for a denormal there
    # Triton reads a function's text through `inspect`.
    filename = f"<fusestep kernel {next(_serial_numbers)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    library = _interpreted_libdevice() if triton.knobs.runtime.interpret else libdevice
    defined: dict[str, Any] = {}
    exec(
        compile(source, filename, "exec"), {"tl": triton.language, "libdevice": library, "__name__": __name__}, defined
    )
    (function,) = defined.values()
    weakref.finalize(function, linecache.cache.pop, filename, None)
    # One compile serves all launches, so it must assume nothing of their values or their alignment.
    return Kernel(triton.jit(function, do_not_specialize=range(function.__code__.co_argcount)), one_warp, {})


def prepare(launches: Sequence[Launch], device: torch.device) -> None:
    """Compiles and loads the kernels that are new to the device."""
    for kernel, _, arguments in launches:
        if device not in kernel.launchers:
            kernel.launchers[device] = _launcher(kernel, arguments, device)


def run(launches: Sequence[Launch], device: torch.device) -> None:
    """Launches kernels. All are prepared first, so that an interrupted compile leaves no step half done."""
    prepare(launches, device)
    if is_capturing(device):
        _captured.update(kernel.launchers[device] for kernel, _, _ in launches)
    stream = current_stream(device)
    for kernel, programs, arguments in launches:
        kernel.launchers[device](programs, stream, arguments)


def _launcher(kernel: Kernel, sample: tuple[Any, ...], device: torch.device) -> Launcher:
    """Compiles a kernel. Its launcher goes past Triton's look-up, which would take longer than a small step."""
    if device.type != "cpu" and is_interpreted():  # it would follow the device's pointers on the host
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot reach a GPU's memory")
    function, options = kernel.function, _options(kernel)
    compiled = function.run(*sample, grid=(1,), warmup=True, **options)
    if compiled is None:
        return partial(_interpret, function)
    launch = compiled.run  # asking for it loads the kernel
    if compiled.n_spills and compiled.metadata.target.backend == "cuda":
        # ptxas spills to fit one more program on a multiprocessor. With a limit it does not, but is less thrifty.
        compiled = function.run(*sample, grid=(1,), warmup=True, maxnreg=_MOST_REGISTERS, **options)
        launch = compiled.run
    fixed = compiled.packed_metadata, None, None, None  # the last three are for launch hooks
    # The launcher holds `compiled`, and so keeps its code loaded.
    return lambda programs, stream, arguments: launch(programs, 1, 1, stream, compiled.function, *fixed, *arguments)


def _interpret(function: Any, programs: int, stream: int, arguments: tuple[Any, ...]) -> None:
    import numpy

    with numpy.errstate(all="ignore"):  # or it would warn of each NaN
        function[(programs,)](*arguments)


def _options(kernel: Kernel) -> dict[str, Any]:
    import triton

    if triton.knobs.runtime.interpret:
        return {}
    target = triton.runtime.driver.active.get_current_target()
    # With neither contraction nor flushing to zero, the arithmetic is the CPU's.
    options = {"num_warps": 1 if kernel.one_warp else _THREADS // target.warp_size, "enable_fp_fusion": False}
    options["sanitize_overflow"] = False  # integers wrap on purpose, and TRITON_DEBUG would assert that they do not
    return options | ({"enable_reflect_ftz": False} if target.backend == "cuda" else {})


def _interpreted_libdevice() -> SimpleNamespace:
    """Returns NumPy's functions under libdevice's names, since the interpreter has none."""
    import numpy

    def call(function: Any, *args: Any) -> Any:
        widest = max(args, key=lambda arg: arg.handle.data.size)
        result = function(*(arg.handle.data for arg in args))
        return type(widest)(type(widest.handle)(result, widest.handle.dtype), widest.type)

    names = {"pow": "power", "atan2": "arctan2"} | {name: name for name in ("exp", "log", "tanh", "fmod")}
    return SimpleNamespace(**{name: partial(call, getattr(numpy, theirs)) for name, theirs in names.items()})
