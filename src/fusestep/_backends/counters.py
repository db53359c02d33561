"""Counts the entries that each back end has handled in this process. Tests read it."""

from collections import defaultdict

counts: defaultdict[str, int] = defaultdict(int)
"""By "cpu kernel", "gpu kernel", "pytorch", "foreach", "loop" and "interpreter" for updates, and for norms by
"cpu kernel norm", "gpu kernel norm" and "operations norm", the last of which counts calls.
Threads that race may lose a count."""
