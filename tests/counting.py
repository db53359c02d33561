"""A view of the runtime's counters, by which a test shows that a kernel ran, and not a fallback."""

from collections import Counter
from collections.abc import Mapping

from fusestep._backends.counters import counts


class Ran(Mapping):
    """The entries that each back end has handled since `clear()`. "kernel" is the back end under test."""

    def __init__(self, tested="cpu"):
        self.prefix = f"{tested} "
        self.clear()

    def clear(self):
        self.before = Counter(counts)

    def counter(self):
        return Counter({name.removeprefix(self.prefix): n for name, n in (Counter(counts) - self.before).items()})

    def updates(self):
        """Leaves out the passes that only measure."""
        return {name: count for name, count in self.items() if "norm" not in name}

    def elements(self):
        return self.counter().elements()

    def __getitem__(self, name):
        return self.counter()[name]

    def __contains__(self, name):
        return name in self.counter()

    def __iter__(self):
        return iter(self.counter())

    def __len__(self):
        return len(self.counter())

    def __repr__(self):
        return repr(dict(self))
