"""Collect, validate, decide, update. Nothing is written until every group has passed."""

from collections.abc import Mapping, MutableMapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from fusestep import _routing
from fusestep._host import Batch, Number, Obstacle, Path, Table, gather
from fusestep._routing import TensorList
from fusestep._step.checks import Groups, name_of, row_fault
from fusestep._step.rule import Rule, Settings

States = MutableMapping[Tensor, Any]


def collect(rule: Rule, groups: Groups, states: States) -> list[Batch]:
    """A batch for each group, of the parameters that have a gradient."""
    batches: list[Batch] = []
    cursor = 0
    for index, group in enumerate(groups):
        graph, keys, numbers, path = settings_of(rule, group, index)
        columns, cursor = gather(group["params"], keys, states, cursor)
        batches.append(Batch(graph, numbers, columns, path))
    return batches


def settings_of(rule: Rule, group: Mapping[str, Any], index: int) -> Settings:
    try:
        return rule.settings(group)
    except (TypeError, ValueError, RuntimeError) as error:
        raise type(error)(f"in parameter group {index}, {error}") from None


def step(
    rule: Rule,
    groups: Groups,
    states: States,
    batches: list[Batch],
    grad_scale: Number | None,
    found_inf: Number | None,
) -> None:
    """Updates the batches' parameters. New state goes into both `states` and the batches' columns."""
    table = Table(batches)
    if table.leftovers:
        _validate(rule, groups, table)
    if grad_scale is not None:
        grad_scale = _one_number("grad_scale", grad_scale)
    if found_inf is not None and _one_number("found_inf", found_inf):
        return
    first_steps = _start_state(rule, groups, states, table) if table.leftovers else None

    if grad_scale is not None:
        table = Table(_specialise(rule, batches, first_steps, unscale=True))
        if not table.leftovers:
            _routing.run(table, (grad_scale,))
            return
        # Gradients that are shared, expanded or sparse cannot be rewritten row by row.
        grads = [grad for batch in batches for grad in batch.columns[1]]
        TensorList(grads, TensorList.UNSCALE, Path.KERNEL).rewrite(grad_scale)
    if first_steps or grad_scale is not None:
        table = Table(_specialise(rule, batches, first_steps, unscale=False))
    _routing.run(table)


def _validate(rule: Rule, groups: Groups, table: Table) -> None:
    recorded = {index for index, batch in enumerate(table.batches) if batch.path is Path.DIFFERENTIABLE}
    for index, position, obstacles in table.leftovers:
        if obstacles or index in recorded:
            batch = table.batches[index]
            row = batch.row(position)
            if fault := row_fault(rule, groups[index], batch, row, obstacles):
                raise RuntimeError(f"cannot step {name_of(row[0], groups, index)}: {fault}")


def _one_number(name: str, value: Number) -> float:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} must have one element, but has shape {tuple(value.shape)}")
    return float(value)


def _start_state(rule: Rule, groups: Groups, states: States, table: Table) -> set[tuple[int, int]]:
    """Makes state for the parameters that have none. Returns their batches and rows."""
    rows = [(index, position) for index, position, obstacles in table.leftovers if obstacles & Obstacle.MISSING]
    made: dict[Tensor, dict[str, Tensor]] = {}
    for index, position in rows:
        batch = table.batches[index]
        keys = rule.variant(batch.numbers).keys
        param, grad = batch.row(position)[:2]
        if param not in made:
            made[param] = new_state(rule, keys, param, grad, groups[index])
        for column, key in zip(batch.columns[2:], keys, strict=True):
            column[position] = made[param][key]
    for param, state in made.items():
        states.setdefault(param, {}).update(state)
    return set(rows)


@torch.no_grad()
def new_state(
    rule: Rule, keys: tuple[str, ...], param: Tensor, grad: Tensor | None, group: Mapping[str, Any]
) -> dict[str, Tensor]:
    return {key: slot.start(param, grad, group) for key, slot in rule.state.items() if key in keys}


def _specialise(
    rule: Rule, batches: list[Batch], first_steps: set[tuple[int, int]] | None, unscale: bool
) -> list[Batch]:
    """Gives each row its variant. Rows keep their order, which matters where they share memory."""
    result = []
    for index, batch in enumerate(batches):
        count, start = len(batch.columns[0]), 0
        runs = [(False, count)]
        if first_steps:
            flags = ((index, position) in first_steps for position in range(count))
            runs = [(first, len(list(run))) for first, run in groupby(flags)]
        for first, length in runs:
            graph = rule.variant(batch.numbers, first=first, unscale=unscale).graph
            columns = [column[start : start + length] for column in batch.columns]
            result.append(Batch(graph, batch.numbers, columns, batch.path))
            start += length
    return result
