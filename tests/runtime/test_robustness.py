"""A step among interrupts, signals, forks and other threads, and over a long life."""

import subprocess
import sys
import textwrap
import weakref

import pytest
import torch
from support import ADAMW, bits, every_optimizer, forget_kernels, parameters, snapshot, with_grad

import fusestep
from fusestep import optim
from fusestep._backends.llvm import jit


def run(code):
    program = "import os, signal, threading, torch, fusestep\n" + textwrap.dedent(code)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture
def during_compile(monkeypatch):
    """Has a function run in the middle of the nth compile from now on."""

    def arrange(function, nth=1):
        forget_kernels()
        load, calls = jit.load, []

        def interrupted(*args):
            calls.append(args)
            if len(calls) == nth:
                function()
            return load(*args)

        monkeypatch.setattr(jit, "load", interrupted)

    return arrange


def press_ctrl_c():
    raise KeyboardInterrupt


def test_a_first_step_that_is_interrupted_is_still_the_first(during_compile, ran):
    param = with_grad(torch.ones(1))
    param.data.fill_(1)
    optimizer = optim.SGD([param], lr=0.1, momentum=0.9, dampening=0.9)
    during_compile(press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert not optimizer.state
    optimizer.step()
    assert param.item() == pytest.approx(0.9)
    assert ran == {"kernel": 1}


@every_optimizer
def test_no_kernel_writes_before_the_last_is_compiled(case, during_compile):
    optimizer = case.ours([*parameters(3), *parameters(3, dtype=torch.float64)])
    before = snapshot(optimizer)
    during_compile(press_ctrl_c, nth=2)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_a_step_holds_memory_that_its_tensors_give_up(during_compile, ran):
    model = torch.nn.Linear(4000, 4000)  # so large that freeing it unmaps it
    model(torch.ones(4000)).sum().backward()
    before = model.weight.detach().bfloat16()
    during_compile(lambda: model.to(torch.bfloat16))
    optim.AdamW(model.parameters()).step()
    assert torch.equal(model.weight, before)  # the kernel wrote to the old memory
    assert ran == {"kernel": 2}


def test_another_thread_may_replace_data_while_kernels_run():
    run("""
        params = [torch.zeros(9_000_000) for _ in range(2)]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer, done = fusestep.optim.SGD(params), threading.Event()

        def replace():
            while not done.is_set():
                params[1].data = torch.empty(9_000_000)

        thread = threading.Thread(target=replace)
        thread.start()
        for _ in range(30):
            optimizer.step()
        done.set()
        thread.join()
        assert fusestep._backends.counters.counts["cpu kernel"] == 60
    """)


@pytest.mark.unix
def test_a_signal_handler_or_a_fork_may_come_in_the_middle_of_a_compile():
    run("""
        from fusestep._backends.llvm import jit

        def step(kind):
            param = torch.zeros(3)
            param.grad = torch.ones(3)
            kind([param], lr=1).step()
            assert param[0] < 0

        def fork_and_step(kind):
            if not (child := os.fork()):
                signal.alarm(60)
                step(kind)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        def handler(*_):
            fork_and_step(fusestep.optim.Adam)
            step(fusestep.optim.RMSprop)
            forking.start()  # it has to wait for the compile that is under way

        forking = threading.Thread(target=fork_and_step, args=[fusestep.optim.Adamax])
        signal.signal(signal.SIGUSR1, handler)
        parse, signals = jit.llvm.parse_assembly, [signal.SIGUSR1]

        def parse_with_signal(*args):
            while signals:
                signal.raise_signal(signals.pop())
            return parse(*args)

        threading.excepthook = lambda error: (threading.__excepthook__(error), os._exit(1))
        jit.llvm.parse_assembly = parse_with_signal
        step(fusestep.optim.SGD)
        forking.join()
    """)


def test_a_first_step_imports_nothing_that_a_fork_could_catch_half_done():
    run("""
        import sys
        param = torch.zeros(3)
        param.grad = torch.ones(3)
        optimizer = fusestep.optim.AdamW([param], max_grad_norm=1.0)
        before = set(sys.modules)
        optimizer.step()
        assert set(sys.modules) == before, set(sys.modules) - before
    """)


def test_throwaway_kernels_are_unloaded_and_warned_of(monkeypatch, ran):
    libraries, load = [], jit.load
    monkeypatch.setattr(jit, "load", lambda *args: libraries.append(load(*args)) or libraries[-1])
    tensors = [torch.ones(3)]
    with pytest.warns(UserWarning, match="Pass the number as an argument") as caught:
        for rate in range(10):
            fusestep.foreach(lambda x, rate=rate: x + rate)(tensors)
    assert (len(caught), len(libraries), tensors[0][0], ran) == (1, 10, 46, {"kernel": 10})
    forget_kernels()  # as the cache does with its oldest
    library = weakref.ref(libraries.pop())
    assert library() is None


def test_a_usual_step_makes_few_python_calls_however_many_tensors_and_groups(ran):
    def calls(count, **options):
        optimizer = ADAMW.ours([{"params": parameters(3, dtype=torch.bfloat16)} for _ in range(count)], **options)
        optimizer.step()
        optimizer.step()
        names = []
        sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
        optimizer.step()
        sys.setprofile(None)
        return names

    assert calls(1) == calls(200) == calls(200, precision="full")
    assert len(calls(1)) <= 15
    assert len(calls(200, max_grad_norm=1.0)) <= 25
    assert set(ran) == {"kernel", "kernel norm"}


@pytest.mark.parametrize("flags", [{}, {"foreach": False}], ids=str)
def test_a_sparse_gradient_rounds_with_the_random_bits_of_its_dense_equivalent(flags):
    results = []
    for convert in (torch.clone, lambda grad: grad.to_sparse(1)):
        param, grad = torch.ones(60, 8, dtype=torch.bfloat16), torch.zeros(60, 8, dtype=torch.bfloat16)
        grad[5:55] = 1
        param.grad = convert(grad)
        optim.SGD([param], lr=0.002, precision="stochastic", **flags).step()
        results.append(param)
    assert bits(results[0]) == bits(results[1])
    assert len(param[5:55].unique(dim=0)) > 25


def test_explain_foresees_that_state_follows_a_new_layout(ran):
    model = torch.nn.Conv2d(3, 4, 3)
    optimizer = optim.Adam(model.parameters())
    for layout in (torch.contiguous_format, torch.channels_last):
        model.to(memory_format=layout)(torch.ones(1, 3, 5, 5)).sum().backward()
        assert fusestep.explain(optimizer).startswith("Adam: 2 of 2 parameters take kernels")
        optimizer.step()
    assert ran == {"kernel": 4}
