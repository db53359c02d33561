"""A program is a list of stages on one plan. All of it is compiled before its first stage runs."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from fusestep._native import Entry, Number, Plan, Reason
from fusestep._native.interrupts import Uninterrupted
from fusestep._runtime.groups import Groups

DEVICE_REASONS = Reason.NO_KERNEL | Reason.HOST_SCALAR  # with no other reason, C has found the tensors dense and alike
_DTYPE, _WRITES = attrgetter("dtype"), attrgetter("writes")
_Key = TypeVar("_Key")


class Arguments(NamedTuple):
    """What all of a plan's entries share."""

    passes: int = 0  # around each graph
    shared: tuple[Number, ...] = ()  # the first scalar arguments: a step's statistics, or an operation's numbers
    groups: Groups = ()  # a step's. Only with them can PyTorch's own step take entries

    def without(self, passes: int) -> "Arguments":
        """Returns the arguments of a plan inside this one, which leaves out some passes."""
        left = self.passes & ~passes
        return Arguments(left, self.shared if left or not self.passes else ())


class Batch(NamedTuple):
    """Entries of a plan that go the same way."""

    plan: Plan
    arguments: Arguments
    entries: list[Entry]


class Stage(NamedTuple):
    """One call: of kernels, of PyTorch's operations or of a rule's matrix function, or a collective."""

    run: Callable[[], Any]
    writes: bool = True  # to the user's tensors, and not just to a workspace


class Nested(NamedTuple):
    """Stands for the stages of another plan, such as one over a workspace."""

    plan: Plan
    arguments: Arguments
    writes: bool = True


class OnCopies(NamedTuple):
    """Work on copies of an entry's tensors. They are made only when its turn comes, so that few exist at once."""

    sample: Nested  # on empty tensors, for its kernels to be compiled ahead
    copied: Callable[[], AbstractContextManager[Stage | Nested]]  # makes the copies, and at its end stores them back


Work = Stage | Nested | OnCopies
"""What a batch becomes. `execution.py` turns all of it into stages."""


def run_program(plan: Plan, stages: Sequence[Stage]) -> Any:
    """Runs stages in turn. If any writes, Ctrl-C waits for all. If none does, it returns the last one's result."""
    if not any(map(_WRITES, stages)):
        return [stage.run() for stage in stages][-1] if stages else None
    with Uninterrupted():
        for stage in stages:
            plan.is_half_done = plan.has_written = plan.has_written or stage.writes
            stage.run()
        plan.is_half_done = False


def grouped(entries: Iterable[Entry], key_of: Callable[[Entry], _Key]) -> dict[_Key, list[Entry]]:
    """Returns the entries by a key, which is worked out only once for all that are alike."""
    groups: dict[_Key, list[Entry]] = {}
    known: dict[Any, list[Entry]] = {}
    for entry in entries:
        if (likeness := likeness_of(entry)) not in known:
            known[likeness] = groups.setdefault(key_of(entry), [])
        known[likeness].append(entry)
    return groups


def likeness_of(entry: Entry) -> Any:
    """Returns a key that entries share if they go the same way. Most miss the kernels for their flags or device."""
    if not entry.reasons:
        return entry.graph, id(entry.scalars), entry.path
    if entry.reasons & ~DEVICE_REASONS:
        return entry.position
    tensors = entry.tensors
    return entry.graph, id(entry.scalars), entry.path, entry.reasons, tensors[0].get_device(), *map(_DTYPE, tensors)
