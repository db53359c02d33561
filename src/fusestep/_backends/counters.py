"""Counts the entries that each back end has handled in this process. Tests and reports read it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

counts: defaultdict[str, int] = defaultdict(int)
"""By "cpu kernel", "gpu kernel", "pytorch", "foreach", "loop" and "interpreter" for updates, and for norms by
"cpu kernel norm", "gpu kernel norm" and "operations norm", the last of which counts calls.
Threads that race may lose a count."""

preparatory: Counter[str] = Counter()
"""The part of `counts` that only prepared an update, as the pass before a matrix function does."""


def run_as_preparatory(calls: Iterable[Callable[[], None]]) -> None:
    """Makes the calls, and adds what they count to `preparatory` too."""
    before = Counter(counts)
    for call in calls:
        call()
    preparatory.update(Counter(counts) - before)
