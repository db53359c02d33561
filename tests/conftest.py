from collections import Counter

import pytest
import torch

from fusestep._backends import cpu
from fusestep._backends.operations import foreach, interpreter, norm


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
def ran(monkeypatch):
    """Counts the rows that each back end really handled."""
    counts = Counter()

    def watch(module, name, count):
        original = getattr(module, name)

        def watched(*args, **kwargs):
            result = original(*args, **kwargs)
            counts.update(+Counter(count(result, *args, **kwargs)))
            return result

        monkeypatch.setattr(module, name, watched)

    watch(cpu, "run", lambda _, table, shared: {"kernel": table.kernel_rows})
    watch(cpu, "norm", lambda total, table, column, order: {"kernel norm": 0 if total is None else table.kernel_rows})
    watch(foreach, "run", lambda _, g, n, columns, lists, widen: {"foreach" if lists else "loop": len(columns[0])})
    watch(interpreter, "run", lambda *_: {"interpreter": 1})
    watch(norm, "norm", lambda *_, **__: {"operations norm": 1})
    return counts
