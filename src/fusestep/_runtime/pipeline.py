"""Validate, measure, decide, update. Nothing is written until every group has passed."""

from torch import Tensor

from fusestep._native import Batch, Path, Table, devices
from fusestep._runtime import has_gpu_kernels, provisional, survey
from fusestep._runtime.checks import Groups, name_of, row_fault
from fusestep._runtime.collecting import apart
from fusestep._runtime.decision import GRAD_COLUMN, NO_EVIDENCE, NOTHING_TO_TELL, Outcome, examine, is_set
from fusestep._runtime.distributed import sharding, shards
from fusestep._runtime.evidence import Decision, Evidence
from fusestep._runtime.norms import kernel_norm
from fusestep._runtime.numbers import TINY, clip_factor, is_tiny
from fusestep._runtime.request import PLAIN, Request
from fusestep._runtime.route import is_captured
from fusestep._runtime.rule import Rule
from fusestep._runtime.updating import Work, table_of, update, update_with_care
from fusestep._runtime.upkeep import States
from fusestep._runtime.variant import Mode
from fusestep._torch_internals import has_no_values

AS_IS = Decision(skip=0.0)


def step(rule: Rule, groups: Groups, states: States, batches: list[Batch], request: Request, mode: int) -> Outcome:
    """Updates batches that were collected in `mode`. New state goes into `states` and their columns."""
    ranks = sharding.ranks_of(groups, request.measures and not request.given_norm) if shards.is_distributed() else None
    is_sharded = ranks is not None and ranks.kinds != [None]
    if ranks and is_sharded:
        batches = apart(rule, groups, states, mode, batches)
        sharding.align(groups, batches, ranks, keeps_gradients=bool(mode & Mode.STORE_UNSCALED))
    table = table_of(batches, True) if is_sharded else survey(batches)
    is_usual = ranks is None and table.is_all_on_host and mode == request.mode and not provisional.pending
    if is_usual and (outcome := _step_briefly(table, request)):
        return outcome
    if table.leftovers:
        if (separate := apart(rule, groups, states, mode, batches)) is not batches:
            batches, table = separate, table_of(separate, is_sharded)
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
        update_with_care(Work(rule, groups, states, batches, is_sharded), table, shared, mode, mode != collected_mode)
    else:
        update(table, shared)
    if is_sharded:
        shards.note_writes(batches)
    return outcome


def _step_briefly(table: Table, request: Request) -> Outcome | None:
    """What the rest of `step` comes to with host kernels alone, no scaler, and nothing wrong with the gradients.

    On a small model the rest takes as long as the kernels do. Returns None, and has written nothing, in any other case.
    """
    if request is PLAIN:
        update(table, AS_IS)
        return NOTHING_TO_TELL
    norm = kernel_norm(table, GRAD_COLUMN, request.order) if request.only_measures else None
    if norm is None or not (factor := clip_factor(request.max_norm, norm.value)) >= TINY:
        return None  # a non-finite norm gives a factor of NaN or 0
    update(table, (1.0, factor, 0.0))  # a Decision, less the cost of making one
    return Outcome(NO_EVIDENCE, norm)


def _can_defer(table: Table, evidence: Evidence) -> bool:
    """Whether to leave the decision to the device.

    Operations can obey a flag only out of place and a tensor at a time, which costs more than waiting for it. So they
    do that only for the odd tensor beside kernels, and where the host may not wait.
    """
    if table.devices & devices.HOST or not (table.devices or table.leftovers):
        return False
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
