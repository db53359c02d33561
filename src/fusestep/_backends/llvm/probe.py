"""Tries one small kernel, to see whether this system can compile, load and run kernels at all."""

import torch

from fusestep._backends import llvm
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.ir import Operand, Role
from fusestep._native import _C, Path, Signature, devices
from fusestep._native._C import HostStage

_LENGTH = 70  # some whole vectors, and a few elements more


def probe() -> str | None:
    """Returns what is wrong with the kernel's result, or None."""
    tracer, target, source = Tracer(), Operand(Role.TENSOR, "target"), Operand(Role.TENSOR, "source")
    factor = 2 ** tracer.scalar("exponent")  # which the C library has to be found for
    graph = tracer.graph([target, source], ["exponent"], {target: tracer.load(source).sqrt() * factor})
    operands = tuple((None, True, is_written, -1, 0, 0) for is_written in (True, False))
    signature = Signature(graph, None, None, operands, 1, False, False, 0)

    roots = torch.arange(_LENGTH + 1, dtype=torch.float32, device="cpu")
    results = torch.zeros_like(roots, dtype=torch.bfloat16)
    plan = _C.plan_lists(signature, [[results[1:]], [roots.square()[1:]]], (3.0,), Path.KERNEL, False, devices.HOST)
    plan.run(((HostStage.MAP, llvm.map_kernel_for, 0),), ())
    return None if torch.equal(results, (8 * roots).bfloat16()) else "gives kernels that do not do what they say"
