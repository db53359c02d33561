import sys

import pytest

from fusestep._integrations import notices


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(notices, "_warned", set())


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(autouse=True)
def no_bitsandbytes_overrides():
    """bitsandbytes keeps the `Trainer`'s 32-bit embeddings by position, for all optimizers of the process."""
    yield
    if package := sys.modules.get("bitsandbytes.optim"):
        package.GlobalOptimManager.get_instance().initialize()
