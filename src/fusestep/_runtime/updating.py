"""The part of a step that writes."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, cast

import torch

from fusestep import _runtime
from fusestep._native import Batch, Number, Obstacle, Table, devices
from fusestep._runtime import TensorList, provisional, survey
from fusestep._runtime.checks import Groups
from fusestep._runtime.decision import gradient_path
from fusestep._runtime.distributed import shards
from fusestep._runtime.evidence import Decision, Evidence
from fusestep._runtime.rule import Rule
from fusestep._runtime.upkeep import Rows, States, follow_parameters, start_state
from fusestep._runtime.variant import Mode


class Work(NamedTuple):
    rule: Rule
    groups: Groups
    states: States
    batches: list[Batch]
    is_sharded: bool


@dataclass
class Tally:
    steps: int = 0
    kernel_steps: int = 0
    tensors: int = 0
    kernel_tensors: int = 0


tally: Tally | None = None  # for whoever wants updates counted


def table_of(batches: list[Batch], is_sharded: bool) -> Table:
    return survey(shards.localised(batches) if is_sharded else batches)


def update(table: Table, shared: tuple[Number, ...]) -> None:
    _runtime.run(table, shared)
    if tally:
        tally.steps += 1
        tally.kernel_steps += bool(table.kernel_rows)
        tally.tensors += table.kernel_rows + len(table.leftovers)
        tally.kernel_tensors += table.kernel_rows


def update_with_care(work: Work, table: Table, shared: Decision | Evidence, mode: int, must_specialise: bool) -> None:
    """For a step that is in another mode than expected, may be a parameter's first, or has tensors off the kernels."""
    (rule, groups, states, batches, is_sharded), local = work, table.batches
    unstarted = {(index, row) for index, row, obstacles in table.leftovers if obstacles & Obstacle.MISSING}
    # Off the kernels, gradients may be shared, expanded or sparse. Those are unscaled afterwards, each element once.
    unscaled_later: Rows = set()
    if mode & Mode.STORE_UNSCALED:
        unscaled_later = {(index, row) for index, row, obstacles in table.leftovers if obstacles != Obstacle.MISSING}

    first_steps: Rows = set()
    if unstarted:
        made = start_state(groups, states, batches, unstarted)
        # A parameter that lacked only what a new `precision` adds has started already.
        made = {row: keys for row, keys in made.items() if _is_all_of(rule, batches[row[0]], keys)}
        first_steps = set(made)
        if isinstance(shared, Evidence) and shared.hides_skip:
            provisional.enrol(batches, made)
    has_moved = follow_parameters(states, batches, table)
    flags, cohorts = provisional.flags_of(batches) if provisional.pending else ({}, ())
    if must_specialise or has_moved or unstarted or unscaled_later or flags:
        table = table_of(_specialise(batches, mode, first_steps, flags, unscaled_later), is_sharded)
    if (unstarted or flags) and table.devices > devices.HOST:  # the next step's kernels differ, and may be captured
        _runtime.prepare(table_of(_specialise(batches, mode, set(), {}, unscaled_later), is_sharded), shared)
    update(table, shared)
    for cohort in cohorts:
        cohort.send()
    if unscaled_later:
        grads = [local[index].columns[1][row] for index, row in sorted(unscaled_later)]
        TensorList(grads, TensorList.SCALE, gradient_path(batches)).rewrite(_unscaling_factor(shared))


def _is_all_of(rule: Rule, batch: Batch, keys: Collection[str]) -> bool:
    variant, _ = batch.origin
    return all(key in keys for key in variant.state_keys if key in rule.state)


def _unscaling_factor(shared: Decision | Evidence) -> Number:
    inverse_scale, _, skip = shared.decision(clips=False) if isinstance(shared, Evidence) else shared
    is_unknown = isinstance(shared, Evidence) and shared.hides_skip
    return torch.where(skip, 1.0, inverse_scale) if is_unknown else cast(Number, inverse_scale)


def _specialise(
    batches: list[Batch], mode: int, first_steps: Rows, flags: provisional.Flags, unscaled_later: Rows
) -> list[Batch]:
    """Gives each row its graph. Rows keep their order, which matters where they share memory."""

    def mode_of(row: tuple[int, int]) -> int:
        own = mode | (Mode.MAYBE_FIRST if row in flags else Mode.FIRST if row in first_steps else 0)
        return own & ~Mode.STORE_UNSCALED if row in unscaled_later else own

    result = []
    for index, batch in enumerate(batches):
        (variant, _), start = batch.origin, 0
        for own_mode, run in groupby(mode_of((index, position)) for position in range(len(batch.columns[0]))):
            stop = start + len(list(run))
            columns = [column[start:stop] for column in batch.columns]
            if own_mode & Mode.MAYBE_FIRST:
                columns.append([flags[index, position] for position in range(start, stop)])
            row_numbers = batch.row_numbers and batch.row_numbers[start:stop]
            result.append(batch._replace(graph=variant[own_mode], columns=columns, row_numbers=row_numbers))
            start = stop
    return result
