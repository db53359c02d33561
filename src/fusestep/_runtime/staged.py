"""Runs the entries whose graphs have reductions, and so take several stages.

A *total* is a sum over all entries, and each entry contributes one *term* to it. Programs that write nothing find the
terms first. The programs that update the entries then read the totals.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from fusestep._backends.aten import stages as on_operations
from fusestep._backends.llvm import stages as on_host
from fusestep._backends.triton import stages as on_gpu
from fusestep._compiler.passes.scaling import Pass
from fusestep._compiler.schedule import Schedule, Temporary
from fusestep._native import Entry, Number, Plan, devices
from fusestep._runtime.distributed import reductions
from fusestep._runtime.distributed.shards import any_sharded, is_distributed, layouts_of


class Stages(Protocol):
    """One back end's entries, ready to run.

    A back end makes them from `of_terms`, which asks for the programs that find terms, and `wholes`: the whole shape of
    each of the plan's parameters, or None unless some are sharded.
    """

    @property
    def positions(self) -> list[int]:
        """The entries' positions in the plan."""

    @property
    def programs(self) -> list[Schedule]: ...

    @property
    def terms(self) -> Any:
        """For programs of terms that have run: a row for each entry, with its term of each total."""

    def run(self, stage: int | None, totals: Tensor | None) -> None:
        """Runs the stage with this number for each entry that has one, or with None all stages."""

    def values_of(self, index: int, temporary: Temporary) -> Tensor:
        """Returns the memory of one entry's temporary, between two stages of a sharded plan."""


def prepare(
    plan: Plan, fallback: list[Entry], passes: int, shared: tuple[Number, ...]
) -> tuple[Callable[[], None], Tensor | None]:
    """Compiles the programs of a plan's staged entries, and of some that no kernel takes.

    Returns the function that runs them, and their sums over all entries, which are taken now, or None.
    """
    totals = None
    if counts := {len(graph.totals) for graph in plan.staged_graphs() | {entry.graph for entry in fallback}} - {0}:
        _check_totals(counts, fallback)
        terms = terms_of(plan, fallback, passes, shared)
        totals = terms.cumsum(0)[-1] if terms.is_cpu else terms.sum(0)  # a CPU's `sum` may vary with its threads
    return partial(_run, plan, _stages_of(plan, fallback, passes, shared, False), totals), totals


def _check_totals(counts: set[int], fallback: list[Entry]) -> None:
    if len(counts) > 1:
        raise RuntimeError(
            f"calls of sum_over_tensors are matched by their order, but some tensors make {min(counts)} and others "
            f"{max(counts)}. Make the same calls for each, with `torch.zeros_like(x)` for one that is to add nothing"
        )
    for entry in (entry for entry in fallback if any(isinstance(x, Tensor) and x.is_sparse for x in entry.tensors)):
        raise RuntimeError(f"a tensor at index {entry.position} is sparse, which sum_over_tensors cannot take")


def terms_of(plan: Plan, fallback: list[Entry], passes: int = 0, shared: tuple[Number, ...] = ()) -> Tensor:
    """Returns a row for each staged entry, in the plan's order, with its term of each total. It writes nothing."""
    parts = _stages_of(plan, fallback, passes, shared, True)
    _run(plan, parts, None)
    first, *others = (part.terms for part in parts)
    rows: Tensor = torch.cat([first, *(terms.to(first) for terms in others)]) if others else first
    positions = [position for part in parts for position in part.positions]
    if positions == sorted(positions):
        return rows
    return rows[torch.tensor(positions, device="cpu").argsort().to(rows.device, non_blocking=True)]


def _sharded_params(plan: Plan) -> list[Tensor] | None:
    params = plan.params_and_gradients()[0] if is_distributed() else []
    return params if any_sharded(params) else None


def _stages_of(
    plan: Plan, fallback: list[Entry], passes: int, shared: tuple[Number, ...], of_terms: bool
) -> list[Stages]:
    params = _sharded_params(plan)
    wholes = None if params is None else [param.shape for param in params]
    parts: list[Stages] = [on_host.Stages(plan, passes, shared, of_terms, wholes)] if plan.staged_devices & 1 else []
    parts += [
        on_gpu.Stages(plan, gpu, passes, shared, of_terms, wholes) for gpu in devices.gpus_in(plan.staged_devices)
    ]
    if fallback:
        parts.append(on_operations.Stages(fallback, passes & ~Pass.STORE_UNSCALED, shared, of_terms, wholes))
    return parts


def _run(plan: Plan, parts: list[Stages], totals: Tensor | None) -> None:
    if (params := _sharded_params(plan)) is None:
        for part in parts:
            part.run(None, totals)
        return
    # Ranks go from stage to stage together, and in between complete the reductions that span them.
    layouts = layouts_of(params)
    entries = {
        position: (part, index, program)
        for part in parts
        for index, (position, program) in enumerate(zip(part.positions, part.programs, strict=True))
    }
    for number in range(max(len(program.sweeps) for _, _, program in entries.values())):
        for part in parts:
            part.run(number, totals)
        reductions.complete(
            reductions.LocalResult(part.values_of(index, temporary), temporary.op, groups)
            for position, (part, index, program) in sorted(entries.items())
            for stage in program.sweeps[number : number + 1]
            for temporary, groups in reductions.spanning_ranks(stage, layouts[position], params[position].dim())
        )
