"""Training stays right, with one warning, however a kernel is broken."""

import math
import re
import sys
import warnings
from functools import partial
from itertools import islice
from weakref import WeakKeyDictionary

import pytest
import torch
from support import ADAMW, SGD, Trio, bits, parameters, snapshot, started_scaler

import fusestep
from benchmarks import gpu as benchmark
from fusestep._backends import triton as gpu
from fusestep._backends.triton import jit
from fusestep._backends.triton.emitter import TILE
from fusestep._backends.triton.table import BLOCK
from fusestep._runtime import device_support, kernel_check, kernel_trials


@pytest.fixture
def unchecked(monkeypatch, ran):
    """No kernel has been checked or loaded, and the device has not been warned of."""

    def forget():
        gpu._sweep_kernels.cache_clear()
        gpu._norm_kernels.cache_clear()

    monkeypatch.setattr(kernel_check, "_passed", WeakKeyDictionary())
    monkeypatch.setattr(kernel_check, "_failed", WeakKeyDictionary())
    monkeypatch.setattr(kernel_check, "_norm_failures", {})
    monkeypatch.setattr(device_support, "_warned", {})
    forget()
    yield
    forget()


@pytest.fixture
def miscompile(monkeypatch, unchecked):
    """Replaces some text, or a pattern, in the source of each kernel whose name begins in a certain way."""

    def replace(name, old, new):
        def broken(source, **options):
            if source.startswith(f"def fusestep_{name}"):
                source = source.replace(old, new) if isinstance(old, str) else old.sub(new, source)
            return load(source, **options)

        load = jit.load
        monkeypatch.setattr(jit, "load", broken)

    return replace


def the_warning(function):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        function()
    (message,) = (str(warning.message) for warning in found if "fusestep" in str(warning.message))
    return message


def beside_pytorchs_step(*shapes):
    """On a device, the fallback is PyTorch's capturable step, whose bias corrections have float32's error."""
    trio = Trio(ADAMW, parameters(*shapes))
    trio.peers[0].param_groups[0]["capturable"] = trio.params[0].is_cuda
    return trio


MAP_FAULTS = {
    "arithmetic": ("elements", "tl.sqrt_rn(", "tl.abs("),
    "whole tiles": ("elements", ", None)", ", tl.arange(0, 1024) != 700)"),
    "a short tail": ("elements", "< (end - at)", "< (end - at - 1)"),
    "a write past the end": ("elements", "< (end - at)", "< (end - at + 1)"),
    "unaligned tensors": ("elements", "    at = begin", "    at = begin + tl.load(entry + 4) % 16"),
    "scalars": ("scalars", "libdevice.pow(", "tl.minimum("),
    "step counts": ("scalars", "is_entry & (", "(index == 0) & ("),
    "no compile": ("elements", "tl.sqrt_rn(", "tl.no_such_function("),
}


@pytest.mark.parametrize("fault", MAP_FAULTS)
def test_a_wrong_kernel_touches_no_weight(fault, miscompile, ran):
    miscompile(*MAP_FAULTS[fault])
    trio = beside_pytorchs_step(TILE + 5, 3)
    reason = "a kernel fails there" if fault == "no compile" else "where PyTorch gives"
    assert reason in the_warning(trio.train)
    assert set(ran) == {"pytorch"}
    assert reason in fusestep.explain(trio.ours).splitlines()[1]
    assert reason in device_support.first_failure(trio.params[0].device)


def test_a_kernel_that_does_not_skip_is_found(miscompile):
    miscompile("elements", "end = tl.where(", "unused = tl.where(")
    optimizer = fusestep.optim.SGD(params := parameters(5), nonfinite="skip")
    params[0].grad[2], before = math.inf, bits(params[0])
    the_warning(optimizer.step)
    assert optimizer.step_skipped
    assert bits(params[0]) == before


@pytest.mark.parametrize("order", [2, math.inf])
@pytest.mark.parametrize(
    "fault", [("norm_parts", "< (end - at)", "< (end - at - 1)"), ("norm_total", "tl.store(rounded", "tl.store(probe")]
)
def test_a_wrong_norm_is_not_used(fault, order, miscompile, ran):
    miscompile(*fault)
    trio = Trio(SGD, parameters(20, 3), max_grad_norm=0.5, norm_type=order)
    assert "a norm's kernel gives" in the_warning(trio.train)
    assert set(ran) == {"kernel", "operations norm"}


def test_a_wrong_sum_that_is_stored_in_no_tensor_is_found(miscompile, ran):
    miscompile("reduce", "< (end - at)", "< (end - at - 1)")
    norms = []
    assert "in a sum over all tensors" in the_warning(lambda: norms.extend(fusestep.get_norms([torch.ones(4)])))
    assert norms == [2]
    assert set(ran) == {"operations norm"}


def test_explain_knows_of_a_failure_beside_a_matrix_call(miscompile):
    miscompile("elements", "< (end - at)", "< (end - at - 1)")
    optimizer = fusestep.optim.Muon(parameters((2, 3)))
    the_warning(optimizer.step)
    assert "where PyTorch gives" in fusestep.explain(optimizer)


def test_a_failed_kernel_costs_its_neighbours_nothing(miscompile, ran):
    miscompile("elements", "<< 16", "<< 15")
    trio = Trio(ADAMW, [*parameters(20), *parameters(20, dtype=torch.bfloat16)])
    the_warning(trio.train)
    assert ran["kernel"] == 3
    assert "1 of 2 parameters take kernels" in fusestep.explain(trio.ours)


def refuse_to_load(launches, device):
    if launches:
        raise RuntimeError("out of resources")


@pytest.mark.parametrize("breakage", [("run", lambda launches, device: None), ("prepare", refuse_to_load)])
def test_operations_survive_launches_that_fail(breakage, monkeypatch, unchecked):
    monkeypatch.setattr(jit, *breakage)
    (param,), average = parameters(4), torch.zeros(4)
    param.grad.fill_(8)

    def use_everything():
        assert fusestep.clip_grad_norm_([param], 8) == 16
        fusestep.clip_grad_value_([param], 3)
        expected, scaler = param.detach() - 0.75, started_scaler(scale=4.0)
        scaler.step(fusestep.optim.SGD([param], lr=1))
        torch.testing.assert_close([param, param.grad], [expected, torch.full((4,), 0.75)])
        fusestep.ema_update_([average], [param], 0.5)
        torch.testing.assert_close(average, expected / 2)
        fusestep.zero_grad([param], set_to_none=False)
        assert not param.grad.any()

    the_warning(use_everything)


def test_the_probe_reads_what_it_launched(monkeypatch, unchecked):
    monkeypatch.setattr(jit, "run", lambda launches, device: None)
    assert "do not do what they say" in the_warning(lambda: device_support._probe(1))


def test_the_interpreter_is_never_given_a_devices_pointers(monkeypatch):
    monkeypatch.setattr(jit, "is_interpreted", lambda: True)
    launch = jit.Launch(jit.load("def fusestep_nothing(word):\n    pass\n"), 1, (torch.zeros(1),))
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
        jit.run([launch], torch.device("cuda", 0))


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_whole_check_reaches_a_second_block(is_broken, miscompile, monkeypatch, ran):
    monkeypatch.setattr(kernel_trials, "_IS_BRIEF", False)
    miscompile("", f")) * {BLOCK}", f")) * {BLOCK + is_broken}")
    with torch.inference_mode():
        step = fusestep.optim.SGD(parameters(3), max_grad_norm=1).step
        the_warning(step) if is_broken else step()
    assert set(ran) == ({"pytorch", "operations norm"} if is_broken else {"kernel", "kernel norm"})


@pytest.fixture
def thorough(monkeypatch):
    """The check tries extreme values, even in Triton's interpreter. It leaves out the larger tensors."""
    layouts = kernel_trials._layouts
    monkeypatch.setattr(kernel_trials, "_IS_BRIEF", False)
    monkeypatch.setattr(kernel_trials, "_layouts", lambda *ndim: layouts(*ndim)[:2])


ROOT = r"tl\.sqrt_rn\((\w+)\)"
EXTREME_FAULTS = {
    "a root of zero": ("zeros", ROOT, r"tl.div_rn(\1, \g<0>)"),
    "a root of a denormal": ("denormals", ROOT, r"tl.where((\1 > 0) & (\1 < 1.2e-38), float('nan'), \g<0>)"),
    "flushing": ("denormals", r"= (v\d+ \* v\d+)\n", r"= tl.where(tl.abs(\1) < 1.2e-38, 0.0, \1)\n"),
    "saturating": ("huge values", r"= (v\d+ \* v\d+)\n", r"= tl.where(\1 > 3e38, 3e38, \1)\n"),
    "an infinite load": ("NaN or infinities", r"= (tl.load\(v\d+\)).to", r"= tl.where(\1 > 3e38, 3e38, \1).to"),
    "a NaN load": ("NaN or infinities", r"= (tl.load\(v\d+\)).to", r"= tl.where(\1 != \1, 0.0, \1).to"),
}


@pytest.mark.parametrize("fault", EXTREME_FAULTS)
def test_a_kernel_that_is_wrong_only_for_extreme_values_is_found(fault, miscompile, thorough, ran):
    values, pattern, replacement = EXTREME_FAULTS[fault]
    miscompile("elements", re.compile(pattern), replacement)
    assert f", for {values}." in the_warning(beside_pytorchs_step(5).train)
    assert set(ran) == {"pytorch"}


NORM_FAULTS = {
    "an overflow in float32": (torch.float32, "norm_parts", r"(if is_in_range) == 0:", r"\1 == 2:"),
    "an overflow in float64": (torch.float64, "norm_", r"(= tl.where\(v\d+) != 0,", r"\1 == 2,"),
    "a NaN": (torch.float32, "norm_parts", r"= (tl.load\(v.*\))\.to", r"= tl.where(\1 != \1, 0.0, \1).to"),
    "a blind probe": (torch.float64, "norm_total", r"tl.store\(probe, \w+", "tl.store(probe, 1.0"),
}


@pytest.mark.parametrize("fault", NORM_FAULTS)
def test_a_norm_that_misses_extreme_values_is_not_used(fault, miscompile, thorough, monkeypatch, ran):
    dtype, name, pattern, replacement = NORM_FAULTS[fault]
    monkeypatch.setattr(jit, "has_fast_float64", lambda device: False)
    miscompile(name, re.compile(pattern), replacement)
    norms, huge = [], torch.finfo(dtype).max ** 0.75
    warning = the_warning(lambda: norms.append(fusestep.get_total_norm(torch.full((4,), huge, dtype=dtype))))
    assert re.search("a norm's kernel (gives|misses)", warning)
    assert norms[0].item() == pytest.approx(2 * huge)
    assert set(ran) == {"operations norm"}


@pytest.mark.parametrize("has_fast_float64", [False, True])
def test_right_kernels_pass_though_the_host_flushes_denormals(has_fast_float64, unchecked, thorough, monkeypatch, ran):
    monkeypatch.setattr(jit, "has_fast_float64", lambda device: has_fast_float64)
    optimizer = ADAMW.ours(parameters(3), max_grad_norm=1)
    can_flush = torch.set_flush_denormal(True)
    try:
        optimizer.step()
        assert (sys.float_info.min / 2 == 0) == can_flush
    finally:
        torch.set_flush_denormal(False)
    assert ran == {"kernel": 1, "kernel norm": 1}


def test_a_kernel_is_checked_once_and_unseen(monkeypatch, unchecked, no_waiting, ran):
    checks, failure_in = [], device_support.failure_in
    monkeypatch.setattr(device_support, "failure_in", lambda *given: checks.append(given[1]) or failure_in(*given))
    optimizer = fusestep.optim.SGD(parameters(3, dtype=torch.bfloat16), max_grad_norm=1)
    random_state = torch.get_rng_state()
    with no_waiting(), torch.device("meta"):
        optimizer.step()
        optimizer.step()
    assert checks == ["a norm's kernel", "a kernel"]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert ran == {"kernel": 2, "kernel norm": 2}


def test_a_capture_takes_operations_in_place_of_a_check(monkeypatch, unchecked, ran):
    trio = Trio(SGD, parameters(20), max_grad_norm=1.0)
    with monkeypatch.context() as patch:
        patch.setattr(device_support, "is_capturing", lambda number: True)
        patch.setattr(jit, "run", lambda launches, device: launches and pytest.fail("a kernel ran"))
        assert "take such a step before" in the_warning(trio.step)
    before = snapshot(trio.ours)
    trio.step()
    assert snapshot(trio.ours) != before
    assert (ran["kernel"], ran["kernel norm"]) == (1, 1)


@pytest.mark.hardware
def test_the_benchmark_times_each_check_again(monkeypatch, unchecked):
    monkeypatch.setattr(benchmark, "STEPS", {"SGD": (partial(fusestep.optim.SGD, max_grad_norm=1), torch.float32)})
    rows = list(islice(benchmark.gpu_checks(None), 2))
    assert [(row["step"], row["check of"]) for row in rows] == [("SGD", "a norm's kernel"), ("SGD", "a kernel")]
