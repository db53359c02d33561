"""Collect, validate, measure, decide, update. Nothing is written until every group has passed."""

from collections.abc import Mapping, MutableMapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from fusestep import _routing
from fusestep._host import Batch, Obstacle, Path, Table, gather, survey
from fusestep._routing import TensorList
from fusestep._step.checks import Groups, name_of, row_fault
from fusestep._step.decision import (
    AS_IS,
    NOTHING_TO_TELL,
    PLAIN,
    Outcome,
    Request,
    decide,
    gradient_path,
    gradients,
    is_set,
)
from fusestep._step.numbers import is_tiny
from fusestep._step.rule import Rule, Settings
from fusestep._step.variant import Decision, Mode

States = MutableMapping[Tensor, Any]
Rows = set[tuple[int, int]]  # batches, and places within them


def collect(rule: Rule, groups: Groups, states: States, mode: int) -> list[Batch]:
    """A batch for each group, of the parameters that have a gradient."""
    batches: list[Batch] = []
    cursor = 0
    for index, group in enumerate(groups):
        variant, numbers, path = settings_of(rule, group, index)
        columns, cursor = gather(group["params"], variant.state_keys, states, cursor)
        batches.append(Batch(variant[mode], numbers, columns, path))
    return batches


def settings_of(rule: Rule, group: Mapping[str, Any], index: int) -> Settings:
    try:
        return rule.settings(group)
    except (TypeError, ValueError, RuntimeError) as error:
        raise type(error)(f"in parameter group {index}, {error}") from None


def step(rule: Rule, groups: Groups, states: States, batches: list[Batch], request: Request) -> Outcome:
    """Updates batches that were collected in the request's mode. New state goes into `states` and their columns."""
    table = survey(batches)
    if table.leftovers:
        _validate(rule, groups, table)
    decision, outcome = AS_IS, NOTHING_TO_TELL
    if request is not PLAIN:
        decision, norm = decide(request, groups, table)
        outcome = Outcome(norm, decision.skip)
    if not table.leftovers and decision.skip is False and not is_tiny(decision.clip_factor):
        _routing.run(table, decision)
    else:
        _update_with_care(rule, groups, states, table, request.mode, decision)
    return outcome


def _validate(rule: Rule, groups: Groups, table: Table) -> None:
    recorded = {index for index, batch in enumerate(table.batches) if batch.path is Path.DIFFERENTIABLE}
    for index, position, obstacles in table.leftovers:
        if obstacles or index in recorded:
            batch = table.batches[index]
            row = batch.row(position)
            if fault := row_fault(rule, groups[index], batch, row, obstacles):
                raise RuntimeError(f"cannot step {name_of(row[0], groups, index)}: {fault}")


def _update_with_care(rule: Rule, groups: Groups, states: States, table: Table, mode: int, decision: Decision) -> None:
    """For a step that may be skipped, has a tiny factor, is a parameter's first, or has tensors off the kernels."""
    batches, collected_mode = table.batches, mode
    unstarted = {(index, position) for index, position, obstacles in table.leftovers if obstacles & Obstacle.MISSING}
    # Only the host can leave state unmade, so a first step waits for the flag.
    if isinstance(decision.skip, Tensor) and not unstarted and _routing.should_stay_on_device(decision.skip):
        mode |= Mode.GUARD
    elif is_set(decision.skip):
        return
    # Off the kernels, gradients may be shared, expanded or sparse. They are unscaled afterwards, each element once.
    if any(obstacles != Obstacle.MISSING for _, _, obstacles in table.leftovers):
        mode &= ~Mode.STORE_UNSCALED
    if is_tiny(decision.clip_factor):
        mode |= Mode.TINY_FACTOR
    if unstarted:
        _start_state(rule, groups, states, batches, unstarted)
    if unstarted or mode != collected_mode:
        table = survey(_specialise(rule, batches, mode, unstarted))
    _routing.run(table, decision)
    if mode & Mode.UNSCALE and not mode & Mode.STORE_UNSCALED:
        TensorList(gradients(batches), TensorList.SCALE, gradient_path(batches)).rewrite(decision.inverse_scale)


def _start_state(rule: Rule, groups: Groups, states: States, batches: list[Batch], rows: Rows) -> None:
    made: dict[Tensor, dict[str, Tensor]] = {}
    for index, position in sorted(rows):
        batch = batches[index]
        keys = rule.variant(batch.numbers).state_keys
        param, grad = batch.row(position)[:2]
        if param not in made:
            made[param] = new_state(rule, keys, param, grad, groups[index])
        for column, key in zip(batch.columns[2:], keys, strict=True):
            column[position] = made[param][key]
    for param, state in made.items():
        states.setdefault(param, {}).update(state)


@torch.inference_mode(False)  # or only a step in inference mode could write to it
@torch.no_grad()
def new_state(
    rule: Rule, keys: tuple[str, ...], param: Tensor, grad: Tensor | None, group: Mapping[str, Any]
) -> dict[str, Tensor]:
    return {key: slot.start(param, grad, group) for key, slot in rule.state.items() if key in keys}


def _specialise(rule: Rule, batches: list[Batch], mode: int, first_steps: Rows) -> list[Batch]:
    """Gives each row its graph. Rows keep their order, which matters where they share memory."""
    result = []
    for index, batch in enumerate(batches):
        variant, start = rule.variant(batch.numbers), 0
        for first, run in groupby((index, position) in first_steps for position in range(len(batch.columns[0]))):
            stop = start + len(list(run))
            columns = [column[start:stop] for column in batch.columns]
            result.append(Batch(variant[mode | Mode.FIRST if first else mode], batch.numbers, columns, batch.path))
            start = stop
    return result
