"""Runs the entries whose graphs have reductions, and so take several sweeps.

A *total* is a sum over all entries, and each entry contributes one *term* to it. Stages that write nothing find the
terms first. Those that update the entries then read the totals.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from fusestep._backends.aten import sweeps as on_operations
from fusestep._backends.table import backends_of
from fusestep._compiler.ir import Op
from fusestep._compiler.passes.scaling import Pass
from fusestep._compiler.schedule import Schedule, Temporary
from fusestep._native import Entry, Plan
from fusestep._runtime.distributed import reductions
from fusestep._runtime.distributed.collectives import Peers
from fusestep._runtime.program import Arguments, Batch, Stage, run_program

_NO_ARGUMENTS = Arguments()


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


def build(batch: Batch) -> list[Stage]:
    """Returns the stages that update a plan's scheduled entries, and the batch's, which no kernel takes."""
    return _compiled(batch.plan, batch.entries, batch.arguments)[1]


def build_totals(batch: Batch) -> Iterator[Stage]:
    """Yields the stages that sum over the same entries, into `plan.totals`."""
    if counts := {len(graph.totals) for graph in batch.plan.scheduled_graphs()} - {0}:
        _check_totals(counts, batch.entries)
        parts, stages = _compiled(batch.plan, batch.entries, batch.arguments, of_terms=True)
        yield from stages
        yield Stage(partial(_sum_terms, batch.plan, parts), writes=False)


def _sum_terms(plan: Plan, parts: list[Sweeps]) -> None:
    terms = _in_order(parts)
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
    parts, stages = _compiled(plan, plan.flagged(), of_terms=True)
    run_program(plan, stages)
    return _in_order(parts)


def _in_order(parts: list[Sweeps]) -> Tensor:
    first, *rest = (part.terms for part in parts)
    rows: Tensor = torch.cat([first, *(terms.to(first) for terms in rest)]) if rest else first
    positions = [position for part in parts for position in part.positions]
    if positions == sorted(positions):
        return rows
    return rows[torch.tensor(positions, device="cpu").argsort().to(rows.device, non_blocking=True)]


def _compiled(
    plan: Plan, others: list[Entry], arguments: Arguments = _NO_ARGUMENTS, of_terms: bool = False
) -> tuple[list[Sweeps], list[Stage]]:
    """Returns each back end's sweeps, and the stages that run them: just one, unless there are other ranks."""
    passes, shared, _ = arguments
    wholes = [param.shape for param in plan.params_and_gradients()[0]] if reductions.spans_ranks(plan) else None
    kernels = backends_of(plan.scheduled_devices)
    parts: list[Sweeps] = [
        backend.sweeps(plan, device, passes, shared, of_terms, wholes) for device, backend in kernels
    ]
    if others:
        parts.append(on_operations.Sweeps(others, passes & ~Pass.STORE_UNSCALED, shared, of_terms, wholes))
    if wholes is None:
        return parts, [Stage(partial(_run, plan, parts, None), not of_terms)]
    return parts, list(_in_lockstep(plan, parts, not of_terms))


def _in_lockstep(plan: Plan, parts: list[Sweeps], writes: bool) -> Iterator[Stage]:
    """Yields a stage for each sweep, and after it those that complete its reductions over the ranks."""
    params = plan.params_and_gradients()[0]
    entries = {
        position: (part, index, schedule.sweeps)
        for part in parts
        for index, (position, schedule) in enumerate(zip(part.positions, part.schedules, strict=True))
    }
    for number in range(max(len(sweeps) for _, _, sweeps in entries.values())):
        yield Stage(partial(_run, plan, parts, number), writes)
        # All sums of a process group share one all-reduce, as do all maxima.
        exchanges: dict[tuple[Peers, bool], list[Callable[[], Tensor]]] = defaultdict(list)
        for position, (part, index, sweeps) in sorted(entries.items()):
            for temporary, peers in reductions.spanning_ranks(sweeps[number : number + 1], params[position]):
                exchanges[peers, temporary.op is Op.AMAX].append(partial(part.values_of, index, temporary))
        for (peers, is_maximum), results in exchanges.items():
            yield Stage(partial(reductions.complete, peers, is_maximum, results), writes=False)


def _run(plan: Plan, parts: list[Sweeps], number: int | None) -> None:
    for part in parts:
        part.run(number, plan.totals)
