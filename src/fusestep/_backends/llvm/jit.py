"""Turns LLVM IR into machine code for this processor."""

import itertools
import os
import threading
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from llvmlite import ir

load_error = None
"""Why LLVM's own library cannot be loaded, if so. `host` raises it, so the host's probe fails and training goes on."""
try:
    from llvmlite import binding as llvm
except (ImportError, OSError) as error:
    load_error = error

_INSTRUCTION_SETS = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "sse2": "SSE2", "neon": "NEON"}

# llvmlite holds this lock in each call into LLVM, also when it frees code. It is reentrant, so a signal handler may
# fork, or need a kernel, in the middle of a compile. A child must not inherit it from another thread.
_lock = threading.RLock() if load_error else llvm.ffi.lib._lock  # noqa: SLF001
if hasattr(os, "register_at_fork"):
    _release = partial(_lock.__exit__, None, None, None)
    os.register_at_fork(before=_lock.__enter__, after_in_parent=_release, after_in_child=_release)

_LIBRARIES_A_LINKER = 256  # a linker remembers some 10 kB of each, until the last of them is freed
_serial_numbers = itertools.count()


class Target(NamedTuple):
    triple: str
    cpu: str
    features: tuple[str, ...]  # as LLVM spells them: "+avx2", "-avx512f"

    @property
    def instruction_set(self) -> str:
        names = (name for feature, name in _INSTRUCTION_SETS.items() if f"+{feature}" in self.features)
        return next(names, self.triple.split("-")[0])

    @property
    def converts_float16(self) -> bool:
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    @property
    def stalls_on_denormals(self) -> bool:
        """Whether denormals are slow. Intel's cores take some 50 times as long to multiply them."""
        return self.triple.startswith("x86_64") and not self.cpu.startswith("znver")

    def machine(self) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.cpu, features=",".join(self.features), opt=2, jit=True)


@cache
def host() -> Target:
    if load_error:
        raise load_error
    try:
        features = tuple(llvm.get_host_cpu_features().flatten().split(","))
    except RuntimeError:  # some systems do not tell; the processor's name then implies them
        features = ()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def _machine(target: Target) -> Any:
    return target.machine()


@lru_cache(1)
def _linker(generation: int) -> Any:
    return llvm.create_lljit_compiler(host().machine())


def parse(module: ir.Module, target: Target) -> Any:
    """Returns a module as LLVM's own object, ready for code generation."""
    text = str(module)
    parsed = llvm.parse_assembly(text, llvm.create_context())  # the global context would keep every constant
    parsed.triple = target.triple
    parsed.verify()
    if " = alloca " in text:  # llvmlite leaks a kilobyte or two each time that it runs passes
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # which moves variables, such as accumulators, from the stack into registers
        passes.run(parsed, llvm.create_pass_builder(_machine(target), llvm.create_pipeline_tuning_options()))
    return parsed


def load(module: ir.Module, *names: str) -> Any:
    """Compiles a module. Returns a mapping from names to functions' addresses, which unloads them when it is freed.

    Whoever keeps an address must keep the mapping. A cache is not enough: of two threads that miss at once, it keeps
    only one's result.
    """
    with _lock:
        code = _machine(host()).emit_object(parse(module, host()))
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            library.export_symbol(name)
        serial_number = next(_serial_numbers)
        return library.link(_linker(serial_number // _LIBRARIES_A_LINKER), f"kernel{serial_number}")
