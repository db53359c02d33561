"""Runs the entries whose graphs have reductions, and so take several sweeps.

A *total* is a sum over all entries, and each entry contributes one *term* to it. A stage that writes nothing finds the
terms first. The stage that updates the entries then reads the totals.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from fusestep._backends.aten import sweeps as on_operations
from fusestep._backends.table import backends_of
from fusestep._compiler.passes.scaling import Pass
from fusestep._compiler.schedule import Schedule, Temporary
from fusestep._native import Entry, Number, Plan
from fusestep._runtime.distributed import reductions
from fusestep._runtime.program import Batch, Stage


class Sweeps(Protocol):
    """One back end's entries, ready to run.

    A back end makes them from `of_terms`, which asks for schedules that find terms, and `wholes`: the whole shape of
    each of the plan's parameters, or None unless some are sharded.
    """

    @property
    def positions(self) -> list[int]:
        """The entries' positions in the plan."""

    @property
    def schedules(self) -> list[Schedule]: ...

    @property
    def terms(self) -> Any:
        """For schedules of terms that have run: a row for each entry, with its term of each total."""

    def run(self, sweep: int | None, totals: Tensor | None, /) -> None:
        """Runs the sweep with this number for each entry that has one, or with None all sweeps."""

    def values_of(self, index: int, temporary: Temporary) -> Tensor:
        """Returns the memory of one entry's temporary, between two sweeps of a sharded plan."""


def build(batch: Batch) -> Iterator[Stage]:
    """Compiles a plan's scheduled entries, and the batch's, which no kernel takes. Totals go to `plan.totals`."""
    plan, (passes, shared, _), others = batch
    if counts := {len(graph.totals) for graph in plan.scheduled_graphs()} - {0}:
        _check_totals(counts, others)
        yield Stage(partial(_sum_terms, plan, _sweeps_of(plan, others, passes, shared, True)), False, is_early=True)
    yield Stage(partial(_run, plan, _sweeps_of(plan, others, passes, shared, False)))


def _sum_terms(plan: Plan, parts: list[Sweeps]) -> None:
    terms = _terms_of(plan, parts)
    plan.totals = terms.cumsum(0)[-1] if terms.is_cpu else terms.sum(0)  # a CPU's `sum` may vary with its threads


def _check_totals(counts: set[int], others: list[Entry]) -> None:
    if len(counts) > 1:
        raise RuntimeError(
            f"calls of sum_over_tensors are matched by their order, but some tensors make {min(counts)} and others "
            f"{max(counts)}. Make the same calls for each, with `torch.zeros_like(x)` for one that is to add nothing"
        )
    for entry in (entry for entry in others if any(isinstance(x, Tensor) and x.is_sparse for x in entry.tensors)):
        raise RuntimeError(f"a tensor at index {entry.position} is sparse, which sum_over_tensors cannot take")


def terms_of(plan: Plan) -> Tensor:
    """Returns a row for each entry, in the plan's order, with its term of each total. It writes nothing."""
    return _terms_of(plan, _sweeps_of(plan, plan.flagged(), 0, (), True))


def _terms_of(plan: Plan, parts: list[Sweeps]) -> Tensor:
    _run(plan, parts)
    first, *rest = (part.terms for part in parts)
    rows: Tensor = torch.cat([first, *(terms.to(first) for terms in rest)]) if rest else first
    positions = [position for part in parts for position in part.positions]
    if positions == sorted(positions):
        return rows
    return rows[torch.tensor(positions, device="cpu").argsort().to(rows.device, non_blocking=True)]


def _sweeps_of(
    plan: Plan, others: list[Entry], passes: int, shared: tuple[Number, ...], of_terms: bool
) -> list[Sweeps]:
    wholes = [param.shape for param in plan.params_and_gradients()[0]] if reductions.spans_ranks(plan) else None
    kernels = backends_of(plan.scheduled_devices)
    parts: list[Sweeps] = [
        backend.sweeps(plan, device, passes, shared, of_terms, wholes) for device, backend in kernels
    ]
    if others:
        parts.append(on_operations.Sweeps(others, passes & ~Pass.STORE_UNSCALED, shared, of_terms, wholes))
    return parts


def _run(plan: Plan, parts: list[Sweeps]) -> None:
    if not reductions.spans_ranks(plan):
        for part in parts:
            part.run(None, plan.totals)
        return
    # Ranks go from sweep to sweep together, and in between complete the reductions that span them.
    params = plan.params_and_gradients()[0]
    entries = {
        position: (part, index, schedule)
        for part in parts
        for index, (position, schedule) in enumerate(zip(part.positions, part.schedules, strict=True))
    }
    for number in range(max(len(schedule.sweeps) for _, _, schedule in entries.values())):
        for part in parts:
            part.run(number, plan.totals)
        reductions.complete(
            reductions.LocalResult(part.values_of(index, temporary), temporary.op, groups)
            for position, (part, index, schedule) in sorted(entries.items())
            for sweep in schedule.sweeps[number : number + 1]
            for temporary, groups in reductions.spanning_ranks(sweep, params[position])
        )
