"""Runs the aarch64 kernels under qemu-user, and compares whole steps with this processor's, bit for bit.

`make test-aarch64` runs this file. Python, PyTorch and the C extension stay on this processor: each call of a kernel
is sent, with the memory that it may touch, to an emulated process that has the kernel's aarch64 code.
"""

import ctypes
import math
import shutil
import struct
import subprocess
from collections import Counter
from ctypes import CFUNCTYPE, POINTER, c_int64, c_void_p
from pathlib import Path

import pytest
import torch
from llvmlite import binding as llvm
from support import ADAMW, FLOATS, PACKAGED_TYPICAL, TYPICAL, Case, bits, forget_kernels, parameters, randomise_grads

import fusestep
from fusestep._backends.llvm import jit, map_kernel
from fusestep._compiler.ir import Domain, Op
from fusestep._native import Limit

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# The baseline that every ARM processor runs, and a server's core whose SVE instructions LLVM may choose.
TARGETS = {
    "cortex-a53": jit.Target("aarch64-unknown-linux-gnu", "generic", ("+neon",)),
    "neoverse-v1": jit.Target("aarch64-unknown-linux-gnu", "neoverse-v1", ("+neon", "+sve", "+bf16", "+fullfp16")),
}
EMULATED_CPUS = {"cortex-a53": "cortex-a53", "neoverse-v1": "max,sve256=on"}
FUNCTIONS = "prologue", "element_loop"  # in the order of the driver's enum

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")  # as from a callback


def map_calls(call, graph, dtypes, target, on_rows=False, loops=None):
    """Returns the callbacks that stand in for a module's functions. A span is (pointer, first item, end, item size)."""
    result_count = map_kernel.result_count(graph, on_rows)
    item_sizes = [dtype.itemsize for dtype in dtypes] + [8] * Limit.MAX_TEMPORARIES
    touched = graph.written | {graph.positions[node.label] for node in graph.nodes if node.op is Op.LOAD}

    @CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)
    def prologue(scalars, state, results):
        counts = len(graph.scalars), len(graph.operands) + on_rows, result_count
        call("prologue", [(at, 0, count, 8) for at, count in zip((scalars, state, results), counts, strict=True)])

    @CFUNCTYPE(None, POINTER(c_void_p), c_void_p, c_int64, c_int64, c_int64)
    def element_loop(data, results, begin, end, first_index):
        blocks = begin // (graph.block_size or 1), math.ceil(end / (graph.block_size or 1))
        ranges = {Domain.ELEMENT: (begin, end), Domain.BLOCK: blocks}
        spans = [
            (data[at], *ranges.get(own.domain, (0, int(on_rows and own.domain.is_partial))), item_sizes[at])
            for at, own in enumerate(graph.operands)
        ]
        if loops and not data[len(spans)]:  # a norm, which has one result and needs no extents
            spans[1:] = (data[1], 0, 1, 8), (0, 0, 0, 8)
        elif loops:
            spans.append((extents := data[len(spans)], 0, loops.depth * (1 + len(loops.temporaries)), 8))
            lengths, *strides = torch.tensor((c_int64 * spans[-1][2]).from_address(extents)).view(-1, loops.depth)
            for own, steps in zip(loops.temporaries, strides, strict=True):
                last = ((lengths - 1) * steps * torch.tensor(own.varies)).sum().item()
                spans[own.position] = data[own.position], 0, last + 1, 8
            for at in set(graph.operands_in(Domain.ELEMENT)) - touched - {own.position for own in loops.temporaries}:
                spans[at] = data[at], 0, 0, 1  # such as the parameter, in a pass over its rows
        call("element_loop", [(results, 0, result_count, 8), *spans], begin, end, first_index)

    return {"prologue": prologue, "element_loop": element_loop}


class Emulator:
    """Stands in for `jit.load`, with a process for each module."""

    def __init__(self, name, driver, folder):
        self.name, self.driver, self.folder = name, driver, folder
        self.processes, self.callbacks, self.calls = [], [], Counter()

    def describing(self, build):
        """Returns a `build` whose module knows which memory its functions touch."""

        def build_described(*args):
            module = build(*args)
            module.calls = lambda call: map_calls(call, *args)
            return module

        return build_described

    def load(self, module, *names):
        target, program = TARGETS[self.name], self.folder / f"kernel{len(self.processes)}"
        parsed = jit.parse(module, target)
        program.with_suffix(".o").write_bytes(target.machine().emit_object(parsed))
        subprocess.run([COMPILER, "-no-pie", self.driver, program.with_suffix(".o"), "-lm", "-o", program], check=True)
        command = EMULATOR, "-cpu", EMULATED_CPUS[self.name], "-L", "/usr/aarch64-linux-gnu", program
        self.processes.append(process := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self.callbacks.append(callbacks := module.calls(lambda *args: self.call(process, *args)))
        return {name: ctypes.cast(callbacks[name], c_void_p).value for name in names}

    def call(self, process, function, spans, *integers):
        self.calls[function] += 1
        process.stdin.write(struct.pack("5q", FUNCTIONS.index(function), len(spans), *(*integers, 0, 0, 0)[:3]))
        sent = []
        for pointer, first, end, item_size in spans:
            address = ((pointer or 0) + first * item_size) % 2**64
            sent.append((address, data := ctypes.string_at(address, (end - first) * item_size)))
            process.stdin.write(struct.pack("2q", first * item_size, len(data)) + data)
        process.stdin.flush()
        for address, data in sent:
            if (new := process.stdout.read(len(data))) != data:
                ctypes.memmove(address, new, len(new))

    def close(self):
        for process in self.processes:
            process.communicate()
        assert not any(process.returncode for process in self.processes)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.exit("this needs `apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross`", 1)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    path = tmp_path_factory.mktemp("aarch64") / "driver.o"
    subprocess.run([COMPILER, "-O2", "-c", Path(__file__).with_name("aarch64_driver.c"), "-o", path], check=True)
    return path


@pytest.fixture(params=TARGETS)
def compare(request, driver, tmp_path, monkeypatch, threads, ran):
    """Runs a function on both processors, compares its tensors, and returns which functions were emulated."""

    def results_of(function):
        """All NaNs are made alike, since the sign of a new one is the processor's choice."""
        torch.manual_seed(0)
        forget_kernels()
        return [x.detach().where(x == x, math.nan) if x.is_floating_point() else x for x in function()]

    def compare(function, roundings=0):
        expected = results_of(function)
        monkeypatch.setattr(jit, "host", lambda: TARGETS[request.param])
        monkeypatch.setattr(jit, "load", emulator.load)
        monkeypatch.setattr(map_kernel, "build", emulator.describing(map_kernel.build))
        for ours, theirs in zip(results_of(function), expected, strict=True):
            if roundings:
                torch.testing.assert_close(ours, theirs, rtol=roundings * torch.finfo(ours.dtype).eps, atol=0)
            else:
                assert bits(ours) == bits(theirs)
        assert set(ran) <= {"kernel", "kernel norm"}
        return set(emulator.calls)

    threads(1)
    emulator = Emulator(request.param, driver, tmp_path)
    yield compare
    forget_kernels()
    emulator.close()


def trained(optimizer, params, new_gradients=randomise_grads):
    """Takes three steps, and returns the norms, the weights and the state."""
    norms = []
    for _ in range(3):
        new_gradients(params)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    return [*norms, *params, *(torch.as_tensor(x) for param in params for x in optimizer.state[param].values())]


def with_zeros_and_denormals(params):
    for param in randomise_grads(params):
        param.grad.view(-1)[:3] = torch.tensor([0.0, -0.0, 1e-42])
        param.grad.view(-1)[1000:3000] = 0


@pytest.mark.parametrize("case", [*TYPICAL, *PACKAGED_TYPICAL, Case("Muon", {})], ids=lambda case: case.name)
def test_each_optimizer_with_clipping(case, compare):
    def run():
        dtypes = FLOATS if case in TYPICAL[:4] or case.name == "Adafactor" else [torch.float32]
        params = [param for dtype in dtypes for param in parameters((5, 7), (67, 131), (4, 5, 3, 3), dtype=dtype)]
        return trained(case.ours(params, max_grad_norm=1.0), params, with_zeros_and_denormals)

    assert compare(run) == set(FUNCTIONS)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"precision": "full"}),
        (torch.float16, {"precision": "full"}),
        (torch.bfloat16, {"precision": "stochastic", "state_bits": 8}),
        (torch.float32, {"state_bits": 8}),
        (torch.float32, {"state_bits": 16}),
    ],
    ids=str,
)
def test_precisions_and_small_state(dtype, options, compare):
    def run():
        params = parameters(4501, dtype=dtype)
        return trained(ADAMW.ours(params, max_grad_norm=1.0, **options), params, with_zeros_and_denormals)

    assert compare(run) == set(FUNCTIONS)


@pytest.mark.parametrize("case", [ADAMW, Case("RowWiseAdagrad", {})], ids=lambda case: case.name)
def test_lazy_steps(case, compare):
    def sparse_gradients(params):
        rows, values = torch.randint(50, (1, 40)), torch.randn(40, 23)
        params[0].grad = torch.sparse_coo_tensor(rows, values, (50, 23), check_invariants=True)

    def run():
        params = parameters((50, 23))
        return trained(case.ours(params, max_grad_norm=1.0, lazy=True), params, sparse_gradients)

    assert compare(run) == set(FUNCTIONS)


def test_norms(compare):
    def run():
        tensors = [torch.randn(9001).to(dtype) for dtype in FLOATS]
        return [fusestep.get_total_norm(tensor, order) for tensor in tensors for order in (1, 2, 3, math.inf)]

    assert compare(run) == {"element_loop"}


@pytest.mark.parametrize("options", [{}, {"state_bits": 8}], ids=str)
def test_infinities_and_nans(options, compare):
    def spoiled(params):
        for param in randomise_grads(params):
            param.grad[:1200:300] = torch.tensor([math.inf, -math.inf, math.nan, 3e38])

    def run():
        params = [param for dtype in FLOATS for param in parameters(4501, dtype=dtype)]
        return trained(ADAMW.ours(params, max_grad_norm=math.inf, **options), params, spoiled)

    assert compare(run) == set(FUNCTIONS)


@pytest.mark.parametrize(
    "function",
    [lambda x, y: x.exp(), lambda x, y: x.log(), lambda x, y: x**y, lambda x, y: x.tanh(), lambda x, y: x.atan2(y)],
    ids=["exp", "log", "pow", "tanh", "atan2"],
)
def test_the_c_librarys_functions_agree_within_its_error(function, compare):
    """Kernels call the C library for these in float64. Its results differ by processor, by up to two roundings."""

    def run():
        xs, ys = ([3 * torch.rand(1001, dtype=dtype) for dtype in FLOATS[:2]] for _ in range(2))
        fusestep.foreach(function)(xs, ys)
        return xs

    assert compare(run, roundings=4) == set(FUNCTIONS)
