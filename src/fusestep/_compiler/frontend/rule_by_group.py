"""The rules of several optimizers that step as one."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, TypeVar

from fusestep._compiler.frontend.rule import Rule

_Group = TypeVar("_Group", bound=Mapping[str, Any])


def _unchanged(param: Any, grad: Any, state: Any) -> Any:
    return param


IDLE: Final = Rule(_unchanged, {}, lambda group: None)
"""In a `RuleByGroup`: other code steps these groups and keeps their state, so a plan leaves them out."""


class RuleByGroup(Rule):
    """Gives each group one of some rules, by the group's value for `key`. It declares all of their state."""

    def __init__(self, key: str, rules: Mapping[Any, Rule]) -> None:
        super().__init__(_unchanged, {}, lambda group: None)
        self.key, self.rules = key, dict(rules)
        for rule in rules.values():
            self.slots |= rule.slots
            self.group_slots |= rule.group_slots
        self._changing = [rule for rule in rules.values() if rule.captured or getattr(rule, "_changing", None)]

    def of(self, group: Mapping[str, Any]) -> Rule:
        return self.rules[self._choice_of(group)].of(group)

    def partition(self, groups: Sequence[_Group]) -> list[tuple[Rule, Sequence[_Group]]]:
        chosen: dict[Any, list[_Group]] = {}
        for group in groups:
            chosen.setdefault(self._choice_of(group), []).append(group)
        return [part for choice, members in chosen.items() for part in self.rules[choice].partition(members)]

    def forget_stale_traces(self) -> None:
        for rule in self._changing:
            rule.forget_stale_traces()
            self.cache = {}  # another optimizer of that rule may have seen the change first

    def _choice_of(self, group: Mapping[str, Any]) -> Any:
        if (choice := group.get(self.key)) not in list(self.rules):
            choices = ", ".join(map(repr, self.rules))
            raise ValueError(f"a parameter group's {self.key} must be one of {choices}, but is {choice!r}")
        return choice
