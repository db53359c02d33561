"""State that is kept in the parameter groups: one number for a group, or for the whole optimizer."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.operations import evaluate, on_numbers
from fusestep._backends.dtypes import widest_dtype
from fusestep._compiler.frontend.rule import Rule, group_update
from fusestep._compiler.frontend.slots import PerOptimizer
from fusestep._compiler.ir import CACHE_SIZE, Graph, Node, Op
from fusestep._native import Limit, Number, Plan
from fusestep._runtime.device_support import is_captured, is_on_host
from fusestep._runtime.groups import Groups
from fusestep._runtime.planning import settings_of


def first_values(rule: Rule, group: Mapping[str, Any], earlier: Groups = ()) -> dict[str, Any]:
    """Returns the state that a group lacks. What belongs to the whole optimizer comes from the earlier groups."""
    if not rule.group_slots:
        return {}
    values = {}
    rule, members = next(part for part in rule.partition([*earlier, group]) if part[1][-1] is group)
    for key, slot in rule.group_slots.items():
        if isinstance(slot, PerOptimizer) and len(members) > 1:
            values[key] = members[0][key]
        elif key not in group:
            values[key] = group[slot.first] if isinstance(slot.first, str) else slot.first
    return values


def prepare(rule: Rule, groups: Groups) -> None:
    """Puts the state of capturable groups on their device, where each replay of a CUDA graph can change it."""
    for group in groups:
        first = next(iter(group["params"]), None)
        if first is None or first.is_cpu:
            continue
        for key in (
            key for key in rule.of(group).group_slots if not isinstance(group[key], Tensor) or group[key].is_cpu
        ):
            if is_captured(first):
                raise RuntimeError(
                    f"a CUDA graph is being captured, but the group's state {key!r} is on the CPU: construct with "
                    "capturable=True, and step before capturing"
                )
            if group.get("capturable"):
                group[key] = torch.full((), float(group[key]), dtype=widest_dtype(first.device), device=first.device)


def after_step(rule: Rule, groups: Groups, totals: Sequence[Number]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Returns each group with the state that follows a step, given the step's sums over all tensors."""
    changes = []
    for part, members in rule.partition(groups):
        if part.group_slots:
            new = [_new_values(part, group, index, totals) for index, group in enumerate(members)]
            shared = [key for key, slot in part.group_slots.items() if isinstance(slot, PerOptimizer)]
            common = {key: new[0].get(key, members[0][key]) for key in shared}
            changes += [(group, values | common) for group, values in zip(members, new, strict=True)]
    return changes


def advance(rule: Rule, groups: Groups, plan: Plan | None = None, skips: Tensor | bool = False) -> None:
    """Stores the state that follows a plan's step. Where only a device knows the result, the state stays there."""
    totals: Any = [0.0] * Limit.MAX_TOTALS if plan is None or plan.totals is None else plan.totals
    if isinstance(totals, Tensor) and is_on_host(totals) and not totals.requires_grad:
        totals = totals.tolist()
    for group, values in () if skips is True else after_step(rule, groups, totals):
        for key, value in values.items():
            old = group[key]
            if isinstance(skips, Tensor):
                value = torch.where(skips, _on_device_of(skips, old), _on_device_of(skips, value))
            if isinstance(old, Tensor) and is_captured(old):
                old.copy_(value)
            else:
                group[key] = value


def _on_device_of(flag: Tensor, value: Number) -> Tensor:
    if isinstance(value, Tensor) and value.device == flag.device:
        return value.to(widest_dtype(flag.device))
    return flag.new_full((), float(value), dtype=widest_dtype(flag.device))


def _new_values(rule: Rule, group: Mapping[str, Any], index: int, totals: Sequence[Number]) -> dict[str, Any]:
    scalars = settings_of(rule, group, index=index)[0]
    graph = group_update(rule, rule.signs_of(scalars))
    inputs = [*scalars, *totals]
    if set(map(type, inputs)) == {float}:
        values = _evaluated(graph, inputs, on_numbers)
    else:
        with torch.set_grad_enabled(bool(group.get("differentiable"))):
            values = _evaluated(graph, inputs, _on_numbers_or_tensors)
    for key, value in values.items():
        if isinstance(rule.group_slots[key].first, int) and isinstance(value, float) and value.is_integer():
            values[key] = int(value)  # a count
    return values


def _evaluated(graph: Graph, inputs: list[Any], apply: Callable[[Node, list[Any]], Any]) -> dict[str, Any]:
    """Returns a graph's outputs by their keys. `inputs` are its scalar arguments, and then the totals."""
    values: list[Any] = []
    for node, place in _places(graph):
        if place is not None:
            values.append(inputs[place])
        else:
            values.append(apply(node, list(map(values.__getitem__, node.args))) if node.args else node.constant)
    # A copy, since a value that merely passes through would change with its source.
    return {operand.key: values[at] + 0 for operand, at in graph.outputs}


@lru_cache(CACHE_SIZE)
def _places(graph: Graph) -> list[tuple[Node, int | None]]:
    """Returns each node with its place among the inputs, or with None if it is computed."""
    places = {(Op.SCALAR, name): place for place, name in enumerate(graph.scalars)}
    places |= {(Op.TOTAL, str(number)): len(graph.scalars) + number for number in range(Limit.MAX_TOTALS)}
    return [(node, places.get((node.op, node.label))) for node in graph.nodes]


def _on_numbers_or_tensors(node: Node, args: list[Any]) -> Any:
    return evaluate(node, args, next((x.dtype for x in args if isinstance(x, Tensor)), torch.float64))
