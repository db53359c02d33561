"""The suite runs on the CPU by default. With `--gpu`, or under FUSESTEP_BACKEND=triton, the tests that are marked `gpu`
run on the GPU back end instead, and so do those in gpu/."""

from collections import Counter

import pytest
import torch

from fusestep._backends import llvm as cpu
from fusestep._backends import triton as gpu
from fusestep._backends.aten import foreach, interpreter, norm
from fusestep._native import Path, devices
from fusestep._runtime import has_gpu_kernels

COSTLY_FIXTURES = {"compiled", "on"}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="make every tensor on the GPU")


def is_gpu_run(config):
    return config.getoption("--gpu") or devices.EMULATED


def pytest_configure(config):
    if config.getoption("--gpu"):
        torch.set_default_device("cuda")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "triton" and not is_gpu_run(config):
        return True
    return None


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    def is_for_gpu(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_off_kernels = (
            given.get("path", "kernel") not in ("kernel", Path.KERNEL)
            or given.get("foreach") is False
            or False in given.get("flags", {}).values()
        )
        is_marked = item.path.parent.name == "triton" or item.get_closest_marker("gpu")
        lacks_hardware = item.get_closest_marker("hardware") and not config.getoption("--gpu")
        return is_marked and not (is_off_kernels or lacks_hardware or item.get_closest_marker("cpu"))

    items[:] = [item for item in items if not is_gpu_run(config) or is_for_gpu(item)]
    for item in items:  # tests that share a costly fixture stay in one process
        for name in COSTLY_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets PyTorch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def ran(monkeypatch, pytestconfig):
    """Counts the rows that each back end really handled."""
    counts = Counter()
    on_cpu = "CPU kernel" if is_gpu_run(pytestconfig) else "kernel"
    has_gpu_kernels(torch.empty(0))  # its trial is not the test's

    def watch(module, name, count):
        original = getattr(module, name)

        def watched(*args, **kwargs):
            result = original(*args, **kwargs)
            counts.update(+Counter(count(result, *args, **kwargs)))
            return result

        monkeypatch.setattr(module, name, watched)

    watch(cpu, "run", lambda _, table, shared: {on_cpu: table.kernel_rows})
    watch(gpu, "run", lambda _, table, number, shared: {"kernel": table.kernel_rows})
    watch(gpu, "norm", lambda _, table, number, column, order: {"kernel norm": table.kernel_rows})
    watch(cpu, "norm", lambda total, table, *_: {f"{on_cpu} norm": 0 if total is None else table.kernel_rows})
    watch(foreach, "run", lambda _, g, n, columns, lists, widen: {"foreach" if lists else "loop": len(columns[0])})
    watch(interpreter, "run", lambda *_: {"interpreter": 1})
    watch(norm, "norm", lambda *_, **__: {"operations norm": 1})
    return counts
