"""A program is the list of stages that carries out a plan. All of it is compiled before its first stage runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, NamedTuple

from fusestep._native import Entry, Number, Plan, Reason
from fusestep._runtime.groups import Groups

DEVICE_REASONS = Reason.NO_KERNEL | Reason.HOST_SCALAR  # with no other reason, C has found the tensors dense and alike
_DTYPE = attrgetter("dtype")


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

    run: Callable[[], None]
    writes: bool = True  # to the user's tensors, and not just to a workspace
    is_early: bool = False  # it reads entries as they were, so it runs before all others


class Nested(NamedTuple):
    """Stands for the stages of another plan, such as one over a workspace."""

    plan: Plan
    arguments: Arguments
    writes: bool = True


class OnCopies(NamedTuple):
    """Work on copies of an entry's tensors. They are made only when its turn comes, so that few exist at once."""

    sample: Nested  # on empty tensors, for its kernels to be compiled ahead
    copied: Callable[[], AbstractContextManager[Stage | Nested]]  # makes the copies, and at its end stores them back


class Part(NamedTuple):
    """Some of a plan's entries, between two stages of their own, such as the copies that bring and return them."""

    before: Stage
    plan: Plan
    after: Stage


Work = Stage | Nested | OnCopies
"""What a batch becomes. `execution.py` turns all of it into stages."""


def likeness_of(entry: Entry) -> Any:
    """Returns a key that entries share if they go the same way. Most miss the kernels for their flags or device."""
    if not entry.reasons:
        return entry.graph, id(entry.scalars), entry.path
    if entry.reasons & ~DEVICE_REASONS:
        return entry.position
    tensors = entry.tensors
    return entry.graph, id(entry.scalars), entry.path, entry.reasons, tensors[0].get_device(), *map(_DTYPE, tensors)
