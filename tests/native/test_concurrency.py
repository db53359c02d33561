"""Threads and worker processes."""

import math
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from llvmlite import ir
from support import CASES, parameters, plan_of, snapshot, with_grad

import fusestep
from fusestep._backends import llvm as cpu
from fusestep._backends.llvm import jit
from fusestep._backends.llvm.emitter import F64, I32, POINTER, Emitter
from fusestep._native._C import HostStage
from fusestep._runtime.norms import READ


def norm_by(kernel_for, tensors):
    return plan_of(READ, [tensors]).run(((HostStage.NORM, kernel_for, 2.0, math.inf),), ())


def test_threads_that_compile_and_step_at_once_get_the_bits_of_one_after_the_other():
    def optimizers():
        torch.manual_seed(0)
        return [case.ours(parameters(70_000, *[9] * 50), max_grad_norm=1.0) for case in CASES[3::4]]

    def train(optimizer, wait=lambda: None):
        wait()
        for _ in range(50):
            optimizer.step()
        return snapshot(optimizer)

    expected = list(map(train, optimizers()))
    cpu.map_kernel_for.cache_clear()
    barrier = threading.Barrier(len(expected))
    with ThreadPoolExecutor(len(expected)) as pool:
        assert list(pool.map(lambda optimizer: train(optimizer, barrier.wait), optimizers())) == expected


FIRST_STEPS = """
import threading, torch
from concurrent.futures import ThreadPoolExecutor
from fusestep import optim
from fusestep._backends.counters import counts
from fusestep._backends.llvm import jit

def train(kind, wait=lambda: None):
    param = torch.linspace(-1, 1, 600).view(30, 20).clone()
    optimizer = kind([param], max_grad_norm=1.0)
    wait()
    for _ in range(3):
        param.grad = param.cos()
        optimizer.step()
    return param

def load_in_both_threads(*args, load=jit.load):
    try:
        barrier.wait(5)  # so that both miss every cache
    except threading.BrokenBarrierError:
        pass
    return load(*args)

jit.load = load_in_both_threads
for kind in optim.Adafactor, optim.Lamb, optim.Prodigy, optim.Muon:
    barrier = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(train, [kind] * 2, [barrier.wait] * 2)
    assert torch.equal(first, second) and torch.equal(first, train(kind)), kind
assert set(counts) == {"cpu kernel", "cpu kernel norm"}
"""


def test_two_threads_that_compile_the_same_kernels_get_equal_weights():
    subprocess.run([sys.executable, "-c", FIRST_STEPS], check=True)


def test_a_norm_holds_its_kernel_while_it_runs():
    """No cache holds these, as after a lost race. The second dtype's look-up sees whether the first's code is gone."""
    libraries, loaded = [], []

    def kernel_for(code):
        loaded.append([library() is not None for library in libraries])
        address, library = cpu._norm_kernel.__wrapped__(2.0, code)
        libraries.append(weakref.ref(library))
        return address, library

    assert norm_by(kernel_for, [torch.ones(4), torch.ones(5, dtype=torch.float64)]) == 3
    assert loaded == [[], [True]]
    assert [library() for library in libraries] == [None, None]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("size", "holds_the_gil"), [(100, True), (1_000_000, False)])
def test_long_kernels_release_the_gil(count, size, holds_the_gil, threads):
    threads(count)
    module = ir.Module()
    e = Emitter(module, "ask", ir.VoidType(), [POINTER])
    answer = e.call(ir.Function(module, ir.FunctionType(I32, []), "PyGILState_Check"), [])
    e.store(e.sitofp(answer, F64), e.item(e.function.args[0], POINTER, 1))
    e.ret_void()
    library = jit.load(module, "ask")
    assert bool(norm_by(lambda _: (library["ask"],), [torch.empty(size)])) == holds_the_gil


WORKERS = """
import multiprocessing, os, sys, torch
from fusestep import optim

if os.name == "nt":  # a data loader's worker calls it, and Python's own needs a function that wine 8 lacks
    os.getppid = lambda: multiprocessing.parent_process().pid

def make(count):
    # No tensor is large enough for PyTorch to use threads, but together they are.
    params = [torch.zeros(1000) for _ in range(count)]
    return params, optim.Adagrad(params, lr=1, eps=0)

def step(params, optimizer):
    for param in params:
        param.grad = torch.ones(1000)
    optimizer.step()

class Stepping(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        params, optimizer = make(100)
        step(params, optimizer)
        return params[-1][-1]

if __name__ == "__main__":
    torch.set_num_threads(3)
    context = torch.multiprocessing.get_context(sys.argv[1])
    params, optimizer = make(40)
    for param in params:
        param.share_memory_()
    optimizer.share_memory()
    step(params, optimizer)
    for _ in range(2):
        worker = context.Process(target=step, args=(params, optimizer), daemon=True)
        worker.start()
        worker.join(120)
        assert worker.exitcode == 0, worker.exitcode
    step(params, optimizer)
    assert torch.get_num_threads() == 3
    expected = -sum(count**-0.5 for count in (1, 2, 3, 4))
    assert all(torch.allclose(param, torch.tensor(expected)) for param in params)
    loader = torch.utils.data.DataLoader(Stepping(), num_workers=1, multiprocessing_context=context, timeout=120)
    assert [batch.item() for batch in loader] == [-1, -1]
"""


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.unix), "spawn"])
def test_hogwild_and_data_loader_workers(method, tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    subprocess.run([sys.executable, tmp_path / "workers.py", method], check=True)


LATE_IMPORT = """
import os, signal, torch

def in_child(work):
    pid = os.fork()
    if not pid:
        signal.alarm(60)
        work()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

def step():
    from fusestep import optim
    params = [torch.zeros(1000) for _ in range(100)]
    for param in params:
        param.grad = torch.ones(1000)
    optim.SGD(params, lr=1).step()
    assert params[-1][-1] == -1

torch.set_num_threads(2)
torch.ones(2000, 2000).sum()
in_child(lambda: (step(), in_child(step)))
"""


@pytest.mark.unix
def test_a_forked_worker_may_be_the_first_to_import_fusestep():
    subprocess.run([sys.executable, "-c", LATE_IMPORT], check=True)


@pytest.mark.parametrize("size", [2**17, 2**23])
def test_every_thread_flushes_denormals_if_the_caller_does(size, threads, ran):
    def moved():
        param = with_grad(torch.full((size,), 1e-37))
        fusestep.optim.SGD([param], lr=1e-3).step()
        return param.detach().view(torch.int32).count_nonzero()

    threads(2)
    assert moved() == size  # which starts the threads, so that they do not inherit the flag
    assert torch.set_flush_denormal(True)
    try:
        assert moved() == 0
    finally:
        torch.set_flush_denormal(False)
    assert (torch.full((size,), 1e-37) * 1e-3).view(torch.int32).count_nonzero() == size  # they are as they were
    assert ran == {"kernel": 2}
