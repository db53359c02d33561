"""Validate, measure, decide, update. Nothing is written until every group has passed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import groupby
from typing import cast

import torch
from torch import Tensor

from fusestep import _routing
from fusestep._host import Batch, Number, Obstacle, Path, Table, devices
from fusestep._routing import TensorList, has_gpu_kernels, shards, survey
from fusestep._routing.route import is_captured
from fusestep._step import provisional, sharding
from fusestep._step.checks import Groups, name_of, row_fault
from fusestep._step.collecting import apart
from fusestep._step.decision import NOTHING_TO_TELL, Outcome, examine, gradient_path, is_set
from fusestep._step.evidence import Decision, Evidence
from fusestep._step.numbers import is_tiny
from fusestep._step.request import PLAIN, Request
from fusestep._step.rule import Rule
from fusestep._step.upkeep import Rows, States, follow_parameters, start_state
from fusestep._step.variant import Mode
from fusestep._torch_internals import has_no_values

AS_IS = Decision()


@dataclass
class Tally:
    steps: int = 0
    kernel_steps: int = 0
    tensors: int = 0
    kernel_tensors: int = 0


tally: Tally | None = None  # for whoever wants updates counted


def step(rule: Rule, groups: Groups, states: States, batches: list[Batch], request: Request, mode: int) -> Outcome:
    """Updates batches that were collected in `mode`. New state goes into `states` and their columns."""
    ranks = sharding.ranks_of(groups, request.measures and not request.given_norm) if shards.is_distributed() else None
    is_sharded = ranks is not None and ranks.kinds != [None]
    if ranks and is_sharded:
        batches = apart(rule, groups, states, mode, batches)
        sharding.align(groups, batches, ranks, keeps_gradients=bool(mode & Mode.STORE_UNSCALED))
    look = _survey_shards if is_sharded else survey
    table = look(batches)
    if table.leftovers:
        if (separate := apart(rule, groups, states, mode, batches)) is not batches:
            batches, table = separate, look(separate)
        _validate(rule, groups, batches, table)
    outcome, collected_mode, mode = NOTHING_TO_TELL, mode, request.mode
    shared: Decision | Evidence = AS_IS
    if request is not PLAIN:
        outcome = examine(request, groups, batches, table, ranks)
        evidence = outcome.evidence
        if _can_defer(table, evidence):
            if not evidence.hides_skip and evidence.skip():
                return outcome
            shared, mode = evidence, mode | Mode.DEFERRED
        else:
            shared = _decide(table, evidence, mode)
            if shared.skip is not False and is_set(shared.skip):
                return outcome
            mode |= Mode.TINY_FACTOR * is_tiny(shared.clip_factor)
    if table.leftovers or mode != collected_mode or (provisional.pending and provisional.concerns(batches)):
        _update_with_care(rule, groups, states, batches, table, look, shared, mode, mode != collected_mode)
    else:
        _update(table, shared)
    if is_sharded:
        shards.note_writes(batches)
    return outcome


def _update(table: Table, shared: Decision | Evidence) -> None:
    _routing.run(table, shared)
    if tally:
        tally.steps += 1
        tally.kernel_steps += bool(table.kernel_rows)
        tally.tensors += table.kernel_rows + len(table.leftovers)
        tally.kernel_tensors += table.kernel_rows


def _survey_shards(batches: list[Batch]) -> Table:
    return survey(shards.localised(batches))


def _can_defer(table: Table, evidence: Evidence) -> bool:
    """Whether to leave the decision to the device.

    Operations can obey a flag only out of place and a tensor at a time, which costs more than waiting for it. So they
    do that only for the odd tensor beside kernels, and where the host may not wait.
    """
    if table.devices & devices.HOST or not table.leftovers:
        return table.devices > devices.HOST and not table.devices & devices.HOST
    for index, position, _ in table.leftovers:
        batch = table.batches[index]
        param, grad = batch.columns[0][position], batch.columns[1][position]
        suits_kernels = batch.path is Path.KERNEL and has_gpu_kernels(param) and not grad.is_sparse
        if not (suits_kernels or (evidence.hides_skip and is_captured(param))):
            return False
    return True


def _decide(table: Table, evidence: Evidence, mode: int) -> Decision:
    if table.devices & devices.HOST and Tensor in map(type, evidence):  # the host's kernels need the values anyway
        evidence = Evidence(*(x if isinstance(x, Tensor) and has_no_values(x) else float(x) for x in evidence))
    return evidence.decision(clips=bool(mode & Mode.CLIP))


def _validate(rule: Rule, groups: Groups, batches: list[Batch], table: Table) -> None:
    recorded = {index for index, batch in enumerate(table.batches) if batch.path is Path.DIFFERENTIABLE}
    for index, position, obstacles in table.leftovers:
        if obstacles or index in recorded:
            batch = table.batches[index]
            row = batch.row(position)
            _, group = batch.origin
            if fault := row_fault(rule, groups[group], batch, row, obstacles):
                raise RuntimeError(
                    f"cannot step {name_of(batches[index].columns[0][position], groups, group)}: {fault}"
                )


def _update_with_care(
    rule: Rule,
    groups: Groups,
    states: States,
    batches: list[Batch],
    table: Table,
    look: Callable[[list[Batch]], Table],
    shared: Decision | Evidence,
    mode: int,
    must_specialise: bool,
) -> None:
    """For a step that is in another mode than expected, may be a parameter's first, or has tensors off the kernels."""
    local = table.batches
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
        table = look(_specialise(batches, mode, first_steps, flags, unscaled_later))
    if (unstarted or flags) and table.devices > devices.HOST:  # the next step's kernels differ, and may be captured
        _routing.prepare(look(_specialise(batches, mode, set(), {}, unscaled_later)), shared)
    _update(table, shared)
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
