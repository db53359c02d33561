"""Turns LLVM IR into machine code for this processor."""

import os
import threading
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding as llvm
from llvmlite import ir

_INSTRUCTION_SETS = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "sse2": "SSE2", "neon": "NEON"}

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compile that another thread is in the middle of
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_engines: list[Any] = []  # each owns the memory of its kernels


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
        """Intel's cores take some 50 times as long to multiply them. On Zen 5 a step takes only a third longer."""
        return self.triple.startswith("x86_64") and not self.cpu.startswith("znver")

    def machine(self) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.cpu, features=",".join(self.features), opt=2, jit=True)


@cache
def host() -> Target:
    try:
        features = tuple(llvm.get_host_cpu_features().flatten().split(","))
    except RuntimeError:  # some systems do not tell; the processor's name then implies them
        features = ()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def load(module: ir.Module, *names: str) -> list[int]:
    """The addresses of a module's functions. They stay valid for the life of the process."""
    with _lock:
        parsed = llvm.parse_assembly(str(module))
        parsed.triple = host().triple
        parsed.verify()
        engine = llvm.create_mcjit_compiler(parsed, host().machine())
        engine.finalize_object()
        _engines.append(engine)
        return [engine.get_function_address(name) for name in names]
