"""All that an optimizer stores, as the functions that convert, save and load it see it."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from torch import Tensor

from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.specialization import Specialization
from fusestep._runtime.groups import Groups, name_of
from fusestep._runtime.offload.twins import Twins, blank_for
from fusestep._runtime.planning import kind_of, settings_of
from fusestep._runtime.state.packing import BadState
from fusestep._runtime.state.slots import Slot, plain_slots, slots_of
from fusestep._runtime.state.storage import IGNORES_GROUPS, Storage

States = MutableMapping[Tensor, Any]
Counters = dict[Tensor, Tensor]

SAVED_OPTIONS: Final = ("precision", "state_bits")
"""The options that follow a loaded checkpoint, unless the user has asked for a value."""


def asked_in(options: Mapping[str, Any]) -> set[str]:
    """Returns the names in `SAVED_OPTIONS` that the user has given a value other than "auto"."""
    return {name for name in SAVED_OPTIONS if options.get(name, "auto") != "auto"}


@dataclass
class Hidden:
    """What an optimizer keeps about its storage, outside its `state` and its groups."""

    asked: set[str] = field(default_factory=set)  # the options that the user chose, which a checkpoint does not change
    counters: Counters = field(default_factory=dict)  # for the random bits of a rule that counts no steps
    storages: list[Storage] = field(default_factory=list)  # of each group's state, while any group has its own
    gradient_dtypes: int = 0  # as the last plan had them. A change shows that the model may have been cast
    twins: Twins = field(default_factory=Twins)  # under `offload`


class Store(NamedTuple):
    """An optimizer's own objects, not copies."""

    rule: Rule
    groups: list[dict[str, Any]]
    states: States
    options: dict[str, Any]
    hidden: Hidden

    def model_for(self, param: Tensor) -> Tensor:
        """Returns the tensor whose shape, layout and device a parameter's state follows."""
        return blank_for(param) if self.options.get("offload") else param


def specializer(rule: Rule, group: Mapping[str, Any], index: int, storage: Storage) -> Callable[[Any], Specialization]:
    """Returns the function that specializes a rule for a group's parameters. `storage` overrides the group's own."""
    signature_for = settings_of(rule, group, storage._asdict() | {IGNORES_GROUPS: True}, index)[2]
    return lambda param: signature_for(param).specialization


def all_slots(specialization: Specialization, param: Tensor) -> dict[str, Slot]:
    """Returns a parameter's slots, with those that a step now leaves alone, as Adam's maximum without `amsgrad`."""
    return {**plain_slots(specialization.rule, kind_of(param).ndim), **slots_of(specialization)}


@contextmanager
def naming_errors(what: str, param: Tensor, groups: Groups, index: int) -> Iterator[None]:
    """Completes the message of a `BadState`, which then begins with `what`."""
    try:
        yield
    except BadState as error:
        raise ValueError(f"{what} {error.key!r} of {name_of(param, groups, index)} {error}") from None
