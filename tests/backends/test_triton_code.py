"""The GPU kernels as Triton compiles them for real chips, which needs neither a GPU nor a driver."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusestep._backends.triton.axes import divisor_words

TARGETS = ["sm_80", "sm_90", "sm_100", "gfx942"]
BRIEF = {"sm_80", "sm_100"}  # these get each kind of kernel, but not each optimizer
FAMILIES = {"fusestep_scalars", "fusestep_elements", "fusestep_norm_parts", "fusestep_norm_total"}
FAMILIES |= {"fusestep_reduce", "fusestep_rows", "fusestep_join"}

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton, which has wheels for Linux only")


def python(*arguments, **environment):
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | environment
    command = [sys.executable, "-W", "error:::fusestep", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """For each target, the name of each kernel and the path of its files, less their suffix."""
    script, cache = Path(__file__).with_name("compile_ahead.py"), str(tmp_path_factory.mktemp("triton"))
    arguments = {target: [target, "brief"] if target in BRIEF else [target] for target in TARGETS}
    runs = {
        target: python(script, *arguments[target], FUSESTEP_BACKEND="triton", TRITON_CACHE_DIR=cache)
        for target in TARGETS
    }
    return {
        target: [(name, Path(folder, name)) for name, folder in json.loads(output_of(run))]
        for target, run in runs.items()
    }


def loops(ptx):
    """The text of each innermost loop."""
    jumps = re.finditer(r"bra(?:\.uni)?\s+(\$\w+);", ptx)
    bodies = [ptx[start : jump.end()] for jump in jumps if (start := ptx.index(f"\n{jump[1]}:")) < jump.start()]
    return [body for body in bodies if not any(other != body and other in body for other in bodies)]


def access_widths(text):
    accesses = re.findall(r"\b(?:ld|st)\.global(?:\.\w+)*?(?:\.v(\d))?\.[bfsu](\d+)\s", text)
    return {int(lanes or 1) * int(size) for lanes, size in accesses}


@needs_triton
@pytest.mark.parametrize("target", TARGETS[:3])
def test_nvidia_code(target, compiled):
    import triton

    assert {name for name, _ in compiled[target]} == FAMILIES
    for name, stem in compiled[target]:
        ptx = stem.with_suffix(".ptx").read_text()
        assert f".target {target}" in ptx
        if name in ("fusestep_elements", "fusestep_norm_parts"):
            assert ".local" not in ptx, stem
            widths = [access_widths(body) for body in loops(ptx)]
            has_codes = any(8 in found for found in widths)  # a thread's 8 codes, and a block's scale, are narrower
            gathers = "mul.hi.u64" in ptx  # it finds each element's row or column, to load its float64
            assert {128, *((32, 64) if has_codes else ()), *((64,) if gathers else ())} in widths, stem
            assert any(found and max(found) <= 64 for found in widths), stem  # and a loop for unaligned tensors
        assert not re.search(r"(div|rem)\.[su]64", ptx), stem  # which would call a subroutine
        if name == "fusestep_elements":
            assert not re.search(r"\.ftz|\.approx|div\.full|fma\.", ptx), stem
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", stem.with_suffix(".cubin")], text=True)
        assert re.search(r"STACK:0 .*LOCAL:0", usage), (stem, usage)  # no register was spilled


@needs_triton
def test_a_consumer_chip_sums_norms_in_float32(tmp_path):
    script = Path(__file__).with_name("compile_ahead.py")
    run = python(script, "sm_86", "norms", FUSESTEP_BACKEND="triton", TRITON_CACHE_DIR=str(tmp_path), TRITON_DEBUG="1")
    kernels = [Path(folder, f"{name}.ptx").read_text() for name, folder in json.loads(output_of(run))]
    parts = [ptx for ptx in kernels if "fusestep_norm_parts" in ptx]
    assert len(parts) == 4
    for ptx in parts:
        assert any(access_widths(body) == {128} and ".f64" not in body for body in loops(ptx))
        assert "fma." not in ptx  # which would spoil the error terms
    assert not any("assertfail" in ptx for ptx in kernels)  # TRITON_DEBUG adds no checks of overflow


@needs_triton
def test_the_benchmark_counts_what_lambs_three_passes_move(tmp_path):
    code = "import json, benchmarks.gpu_code as c; print(json.dumps(c.counts_on('sm_90', ['Lamb, clipped'])))"
    (counts,) = json.loads(output_of(python("-c", code, FUSESTEP_BACKEND="triton", TRITON_CACHE_DIR=tmp_path))).values()
    # The norm reads the gradient, the trust ratio reads all four tensors, and the update also writes three.
    assert (counts["launches"], counts["passes"], counts["bytes an element"]) == (7, 3, 4 * (1 + 4 + 7))
    assert counts["instructions an element"] > 2 * 14  # the rule's arithmetic, in two of the passes
    assert counts["bits an access"].endswith("128")


@needs_triton
def test_amd_code(compiled):
    assert {name for name, _ in compiled["gfx942"]} == FAMILIES
    for name, stem in compiled["gfx942"]:
        assembly = stem.with_suffix(".amdgcn").read_text()
        assert re.search(r"\.private_segment_fixed_size: 0\b", assembly), stem
        # These instructions take a denormal for zero, so what is small has to be scaled up first.
        roots = len(re.findall("v_(sqrt|rsq)_f32", assembly))
        assert "v_rsq_f32" not in assembly and (not roots or "0xf800000" in assembly), stem  # 2**-96
        if name in ("fusestep_elements", "fusestep_norm_parts"):
            assert re.search("(global|buffer)_(load|store)_dwordx4", assembly), stem


STEP = """
import torch, fusestep
param = torch.zeros(3)
param.grad = torch.ones(3)
optimizer = fusestep.optim.Adam([param], lr=0.5, max_grad_norm=1, nonfinite="skip")
print(fusestep.explain(optimizer))
optimizer.step()
torch.testing.assert_close(param, torch.full((3,), -0.5))
"""


def test_without_triton_a_gpu_takes_operations():
    run = python("-c", f"import sys; sys.modules['triton'] = None\n{STEP}", FUSESTEP_BACKEND="triton")
    assert re.search("PyTorch's +it is on cpu, and Triton is not installed", output_of(run))


@needs_triton
def test_where_triton_cannot_run_a_gpu_takes_operations_and_warns():
    breaks = "import triton, warnings; warnings.simplefilter('always'); triton.runtime.driver.set_active(object())"
    output, errors = python("-c", breaks + STEP, FUSESTEP_BACKEND="triton").communicate()
    assert re.search("PyTorch's +it is on cpu, and Triton fails there", output)
    assert errors.count("fusestep will use PyTorch operations on cpu") == 1
    assert "Traceback" not in errors


def test_an_unknown_back_end_is_an_error():
    assert "FUSESTEP_BACKEND must be" in python("-c", "import fusestep", FUSESTEP_BACKEND="cuda").communicate()[1]


@given(st.integers(0, 2**63 - 1), st.integers(1, 2**63 - 1) | st.sampled_from([2**power for power in range(63)]))
def test_dividing_by_multiplying_is_exact(number, divisor):
    multiplier, shift = divisor_words(divisor)
    assert -(2**63) <= multiplier < 2**63
    for x in (number, number // divisor * divisor, max(number // divisor * divisor - 1, 0)):
        assert ((x * (multiplier % 2**64) >> 64) + x) % 2**64 >> shift == x // divisor


@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1) | st.sampled_from([2**power for power in range(31)]))
def test_the_multipliers_high_half_divides_short_numbers(number, divisor):
    multiplier, shift = divisor_words(divisor)
    for x in (number, number // divisor * divisor, max(number // divisor * divisor - 1, 0), 2**31 - 1):
        assert ((x * (((multiplier >> 32) + 1) % 2**32) >> 32) + x) % 2**32 >> shift == x // divisor
