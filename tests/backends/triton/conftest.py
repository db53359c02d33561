from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusestep import _native
from fusestep._backends.triton import jit, table
from fusestep._native import devices
from fusestep._runtime import device_support


def unchecked_list(monkeypatch):
    """A list that forgets what is added while a kernel is checked."""
    notes, failure_in = [], device_support.failure_in

    def forgetting(*arguments):
        count = len(notes)
        try:
            return failure_in(*arguments)
        finally:
            del notes[count:]

    monkeypatch.setattr(device_support, "failure_in", forgetting)
    return notes


@pytest.fixture
def launched(monkeypatch, ran):
    """The name of each kernel that is launched, other than by its check."""
    names, run = unchecked_list(monkeypatch), jit.run

    def watched(launches, device):
        names.extend(launch.kernel.function.__name__.removeprefix("fusestep_") for launch in launches)
        run(launches, device)

    monkeypatch.setattr(jit, "run", watched)
    return names


@pytest.fixture
def uploaded(monkeypatch, ran):
    """The size of each table that is copied to the device."""
    sizes, copy = unchecked_list(monkeypatch), table._copy_to
    monkeypatch.setattr(table, "_copy_to", lambda *given: sizes.append(len(given[1])) or copy(*given))
    return sizes


class Operations(TorchDispatchMode):
    """Notes PyTorch's own operations."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


@pytest.fixture
def no_waiting(pytestconfig, ran):
    """A context in which the host must not read a tensor. It gives the names of PyTorch's operations."""

    @contextmanager
    def context():
        set_mode = torch.cuda.set_sync_debug_mode if pytestconfig.getoption("--gpu") else str
        set_mode("error")
        try:
            with Operations() as operations:
                yield operations.names
        finally:
            set_mode("default")
        if operations.names & {"_local_scalar_dense", "is_nonzero", "item", "nonzero", "equal"}:
            raise RuntimeError("called a synchronizing operation")

    return context


@pytest.fixture
def on_the_cpu(monkeypatch):
    """A context in which new tensors take the CPU's kernels."""

    @contextmanager
    def context():
        pytest.importorskip("llvmlite")
        with monkeypatch.context() as patch, torch.device("cpu"):
            patch.setattr(devices, "EMULATED", False)
            _native._connect()
            try:
                yield
            finally:
                patch.undo()
                _native._connect()

    return context
