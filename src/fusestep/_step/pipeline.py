"""Collect, validate, measure, decide, update. Nothing is written until every group has passed."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from torch import Tensor

from fusestep import _routing
from fusestep._host import Batch, Obstacle, Path, Table, gather, survey
from fusestep._routing import TensorList
from fusestep._step.checks import Groups, name_of, row_fault
from fusestep._step.decision import AS_IS, NOTHING_TO_TELL, Outcome, decide, gradient_path, is_set
from fusestep._step.numbers import is_tiny
from fusestep._step.request import PLAIN, Request
from fusestep._step.rule import Rule, Settings
from fusestep._step.upkeep import Rows, States, match_layouts, start_state
from fusestep._step.variant import Decision, Mode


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
    unstarted = {(index, row) for index, row, obstacles in table.leftovers if obstacles & Obstacle.MISSING}
    # Only the host can leave state unmade, so a first step waits for the flag.
    if isinstance(decision.skip, Tensor) and not unstarted and _routing.should_stay_on_device(decision.skip):
        mode |= Mode.GUARD
    elif is_set(decision.skip):
        return
    if is_tiny(decision.clip_factor):
        mode |= Mode.TINY_FACTOR
    # Off the kernels, gradients may be shared, expanded or sparse. Those are unscaled afterwards, each element once.
    unscaled_later: Rows = set()
    if mode & Mode.STORE_UNSCALED:
        unscaled_later = {(index, row) for index, row, obstacles in table.leftovers if obstacles != Obstacle.MISSING}

    if unstarted:
        start_state(rule, groups, states, batches, unstarted)
    if match_layouts(rule, states, table) or unstarted or unscaled_later or mode != collected_mode:
        table = survey(_specialise(rule, batches, mode, unstarted, unscaled_later))
    _routing.run(table, decision)
    if unscaled_later:
        grads = [batches[index].columns[1][row] for index, row in sorted(unscaled_later)]
        TensorList(grads, TensorList.SCALE, gradient_path(batches)).rewrite(decision.inverse_scale)


def _specialise(rule: Rule, batches: list[Batch], mode: int, first_steps: Rows, unscaled_later: Rows) -> list[Batch]:
    """Gives each row its graph. Rows keep their order, which matters where they share memory."""

    def mode_of(row: tuple[int, int]) -> int:
        own = mode | Mode.FIRST if row in first_steps else mode
        return own & ~Mode.STORE_UNSCALED if row in unscaled_later else own

    result = []
    for index, batch in enumerate(batches):
        variant, start = rule.variant(batch.numbers), 0
        for own_mode, run in groupby(mode_of((index, position)) for position in range(len(batch.columns[0]))):
            stop = start + len(list(run))
            columns = [column[start:stop] for column in batch.columns]
            result.append(Batch(variant[own_mode], batch.numbers, columns, batch.path))
            start = stop
    return result
