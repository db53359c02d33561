"""The same bits from any processor's code, and vector code for each."""

import math
import re

import pytest
import torch
from llvmlite import binding as llvm
from support import ADAMW, CASES, FLOATS, every_float, forget_kernels, parameters, snapshot

import fusestep
from fusestep._backends.llvm import jit, map_kernel
from fusestep._backends.llvm.loops import sum_of_powers

X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "SSE2": jit.Target(X86, "x86-64", ("+sse2",)),
    "AVX2": jit.Target(X86, "x86-64-v3", ("+avx2", "+f16c", "+fma")),
    "AVX-512": jit.Target(X86, "x86-64-v4", ("+avx512f", "+avx512bw", "+avx512dq", "+avx512vl", "+f16c")),
    "NEON": jit.Target("aarch64-unknown-linux-gnu", "generic", ("+neon",)),
}


def results():
    torch.manual_seed(0)
    found = []
    for case in CASES[3::4]:
        params = [param for dtype in FLOATS for param in parameters(101, 9000, dtype=dtype)]
        params[0].grad[:3] = torch.tensor([0.0, -0.0, 1e-42])
        optimizer = case.ours(params, max_grad_norm=1.0)
        optimizer.step()
        optimizer.step()
        norms = [fusestep.get_total_norm(params, order).item() for order in (1, 2, 3, math.inf)]
        found.append((snapshot(optimizer), optimizer.grad_norm.item(), norms))
    small = ADAMW.ours([param for dtype in FLOATS[:3] for param in parameters(4500, dtype=dtype)], state_bits=8)
    small.step()
    small.step()
    factored = fusestep.optim.Adafactor(parameters((37, 53), (53, 7), (5, 4, 3, 3), (300, 301), 1001))
    factored.step()
    factored.step()
    return found, snapshot(small), snapshot(factored)


@pytest.mark.parametrize("name", [name for name in TARGETS if set(TARGETS[name].features) <= set(jit.host().features)])
def test_bits_are_those_of_this_processors_own_code(name, monkeypatch, request, ran):
    expected, target = results(), TARGETS[name]._replace(triple=jit.host().triple)
    request.addfinalizer(forget_kernels)
    forget_kernels()
    monkeypatch.setattr(jit, "host", lambda: target)
    assert results() == expected
    assert set(ran) == {"kernel", "kernel norm"}


@every_float
@pytest.mark.parametrize(
    ("name", "root", "sum_"),
    [
        ("SSE2", r"\bsqrtp[sd].*xmm", r"\baddpd.*xmm"),
        ("AVX2", r"vsqrtp[sd].*ymm", r"v(add|fmadd\d+)pd.*ymm"),
        ("AVX-512", r"vsqrtp[sd].*zmm", r"v(add|fmadd\d+)pd.*zmm"),
        ("NEON", r"fsqrt\s+v\d+\.(4s|2d)", r"f(add|mla)\s+v\d+\.2d"),
    ],
    ids=list(TARGETS),
)
def test_vector_code_without_contraction_or_helpers(name, root, sum_, dtype):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target, graph = TARGETS[name], ADAMW.graph()
    squares, loops = sum_of_powers(2)
    step = map_kernel.build(graph, [dtype] * len(graph.operands), target)
    norm = map_kernel.build(squares, [dtype], target, False, loops)
    step, norm = (target.machine().emit_assembly(jit.parse(module, target)) for module in (step, norm))
    assert re.search(root, step)
    assert re.search(sum_, norm)
    assert not re.search(r"fn?m(add|sub|la|ls)", step)
    assert not re.search(r"__(extend|trunc|gnu)", step + norm)
