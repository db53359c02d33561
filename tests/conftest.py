"""The suite runs on the CPU by default. With `--gpu`, or under FUSESTEP_BACKEND=triton, the tests that are marked `gpu`
run on the GPU back end instead, and so do those in backends/triton/. SIMULATED_GPU gives `--gpu` its devices."""

import gc
import os

import pytest
import simulator  # before torch
import torch
from counting import Ran

from fusestep import _native
from fusestep._native import Path, devices
from fusestep._runtime.device_support import has_gpu_kernels, unsupported_reason

COSTLY_FIXTURES = {"compiled", "on"}
# `make check` runs the tests in these files and folders, and any others that are marked `core`.
CORE = {"releases", "ops", "test_contract.py", "test_agreement.py", "test_ir.py", "test_rules.py", "test_bad_input.py"}
CORE |= {"test_layouts.py", "test_checkpoints.py", "test_explain.py"}
# CI leaves the GPU tests in these to the simulator. The others compile many kernels and launch each a few times,
# for which Triton's interpreter is quicker.
SIMULATED = {"simulator", "triton", "integrations", "test_contract.py", "test_layouts.py", "test_lazy.py"}
SIMULATED |= {"test_averaging.py", "test_clipping.py", "test_norms.py", "test_zeroing.py"}
SIMULATED |= {"test_state_edits.py", "test_storage.py"}
# Most of a GPU test's time goes into compiling, so CI runs only these with every optimizer.
FOR_EVERY_OPTIMIZER = {"test_follows_the_reference", "test_every_optimizer_offloaded_with_clipping"}
FOR_EVERY_OPTIMIZER |= {"test_scaling_clipping_and_skipping"}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="make every tensor on the GPU")


def is_gpu_run(config):
    return config.getoption("--gpu") or devices.EMULATED


def pytest_configure(config):
    if config.getoption("--gpu"):
        torch.set_default_device("cuda")


def pytest_collection_finish():
    unsupported_reason(0)  # the host's probe compiles a kernel, which is no test's
    gc.freeze()  # or each full collection would walk all that was imported, and thousands of tests
    gc.set_threshold(20_000)  # Triton's interpreter makes and drops small objects by the million


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "triton" and not is_gpu_run(config):
        return True
    if collection_path.name == "simulator" and not simulator.CHIP:
        return True
    return None


def is_variation(item):
    """Returns whether a GPU test has an optimizer or a dtype that CI leaves out."""
    import support  # it needs the default device to be set

    given = item.callspec.params if hasattr(item, "callspec") else {}
    dtype, chosen = given.get("dtype", torch.float32), [support.ADAMW, support.ADAFACTOR]
    if item.originalname in FOR_EVERY_OPTIMIZER:
        chosen = support.TYPICAL + support.PACKAGED_TYPICAL
    elif dtype not in (torch.float32, torch.bfloat16) and item.path.parent.name != "triton":
        return True
    left_out = set(map(id, support.CASES + support.PACKAGED))
    return id(given.get("case")) in left_out - set(map(id, chosen if dtype is torch.float32 else [support.ADAMW]))


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    def is_for_gpu(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_off_kernels = (
            given.get("path", "kernel") not in ("kernel", Path.KERNEL)
            or given.get("foreach") is False
            or False in given.get("flags", {}).values()
        )
        is_marked = item.path.parent.name in ("triton", "simulator") or item.get_closest_marker("gpu")
        lacks_hardware = item.get_closest_marker("hardware") and not config.getoption("--gpu")
        return is_marked and not (is_off_kernels or lacks_hardware or item.get_closest_marker("cpu"))

    items[:] = [item for item in items if not is_gpu_run(config) or is_for_gpu(item)]
    for item in items:
        places = {item.path.name, item.path.parent.name}
        if CORE & places:
            item.add_marker(pytest.mark.core)
        if SIMULATED & places or item.get_closest_marker("hardware"):
            item.add_marker(pytest.mark.simulated)
        if is_gpu_run(config) and is_variation(item):
            item.add_marker(pytest.mark.exhaustive)
        if os.name == "nt" and item.get_closest_marker("unix"):
            item.add_marker(pytest.mark.skip("needs Unix"))
        for name in COSTLY_FIXTURES.intersection(item.fixturenames):  # their tests stay in one process
            item.add_marker(pytest.mark.xdist_group(name))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def idle_devices():
    """Makes a device's error fail the test that caused it."""
    yield
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        torch.cuda.synchronize(index)


@pytest.fixture
def threads():
    """Sets PyTorch's thread count for one test."""

    def set_threads(count):
        torch.set_num_threads(count)
        _native._connect()  # so that kernels use the threads, even if those have lost time on a busy machine

    before = torch.get_num_threads()
    yield set_threads
    torch.set_num_threads(before)


@pytest.fixture
def ran(pytestconfig):
    """Counts the entries that each back end really handled."""
    has_gpu_kernels(torch.empty(0))  # its probe is not the test's
    return Ran("gpu" if is_gpu_run(pytestconfig) else "cpu")
