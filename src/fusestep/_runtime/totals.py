"""Keeps optimizers that step as one from sharing their totals: a plan has only one set of sums over all tensors."""

from collections.abc import Mapping
from typing import Any

from fusestep._compiler.frontend.rule import Rule, group_update
from fusestep._compiler.frontend.rule_by_group import RuleByGroup
from fusestep._native import Signature
from fusestep._runtime.groups import Groups
from fusestep._runtime.planning import settings_of


def takes_totals(rule: Rule, group: Mapping[str, Any]) -> bool:
    """Returns whether a group's rule calls `sum_over_tensors`, with the values that the group has now."""
    rule = rule.of(group)
    scalars, _, signature_for = settings_of(rule, group)
    if rule.group_slots and group_update(rule, rule.signs_of(scalars)).totals:
        return True
    return any(map(_has_totals, set(map(signature_for, group["params"]))))


def _has_totals(signature: Signature) -> bool:
    return bool(signature.specialization.graph.totals or signature.specialization.first_graph.totals)


def refuse_sharing(rule: RuleByGroup, groups: Groups) -> None:
    """Raises if the groups of two optimizers take totals, as can happen when a flag is changed between steps."""
    # Planning has traced every rule that has a gradient to step. One with state in its groups steps without any.
    suspects = {part for part, each in rule.rules.items() if each.has_traced_totals or each.group_slots}
    if len(suspects) < 2:
        return
    parts = {group[rule.key] for group in groups if group[rule.key] in suspects and takes_totals(rule, group)}
    if len(parts) > 1:
        first, second, *_ = sorted(parts)
        raise RuntimeError(
            f"optimizers[{first}] and optimizers[{second}] both call sum_over_tensors now, and would share their sums. "
            "Set the hyperparameter that turns it on before you combine them"
        )
