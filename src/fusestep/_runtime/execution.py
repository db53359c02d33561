"""Compiles a plan into a program, and runs that. `_BUILDERS` has what each route makes of its entries."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from fusestep._backends.aten import foreach, interpreter
from fusestep._backends.llvm import program as on_host
from fusestep._backends.table import backends_of
from fusestep._compiler.passes.scaling import Pass, with_passes
from fusestep._native import Entry, Number, Path, Plan, devices
from fusestep._runtime import kernel_check, matrices, pytorch_step, sparse, sweeps
from fusestep._runtime.distributed.reductions import spans_ranks
from fusestep._runtime.groups import Groups
from fusestep._runtime.planning import plan_alone
from fusestep._runtime.program import Arguments, Batch, Nested, OnCopies, Stage, Work, run_program
from fusestep._runtime.routing import Route, route


def run(
    plan: Plan,
    passes: int = 0,
    shared: tuple[Number, ...] = (),
    groups: Groups = (),
    left_out: Collection[int] = (),
    then: Sequence[Stage] = (),
    parts: Sequence[Work] = (),
) -> None:
    """Applies each entry's graph, as `Arguments` describes, and `then` runs some more stages.

    `left_out` has the positions of flagged entries that the caller handles. `parts` take the whole plan's place.
    """
    if plan.is_on_host and not (then or parts) and not (plan.scheduled_devices and spans_ranks(plan)):
        on_host.run(plan, passes, shared)
        if plan.has_written:
            return
    if parts:
        program = [stage for part in parts for stage in _stages_of(part)]
    else:
        program = compile_plan(plan, Arguments(passes, shared, groups), left_out)
    run_program(plan, [*program, *then])


def compile_plan(plan: Plan, arguments: Arguments, left_out: Collection[int] = ()) -> list[Stage]:
    """Returns a plan's program. Every kernel in it is compiled by now, and on a GPU checked."""
    on_kernels = list(_on_kernels(plan, arguments))  # first, since a kernel that fails its check hands its entries back
    routes = route(plan, arguments)
    if plan.scheduled_devices or Route.REDUCTIONS in routes:
        routes[Route.TOTALS] = routes.setdefault(Route.REDUCTIONS, [])
    work: dict[Route, Iterable[Work]] = {Route.KERNEL: on_kernels}
    for way, entries in routes.items():
        taken = [entry for entry in entries if entry.position not in left_out] if left_out else entries
        work[way] = _BUILDERS[way](Batch(plan, arguments, taken))
    return [stage for way in sorted(work) for item in work[way] for stage in _stages_of(item)]


def _stages_of(work: Work) -> list[Stage]:
    if isinstance(work, Nested):
        stages = compile_plan(work.plan, work.arguments)
        return stages if work.writes else [stage._replace(writes=False) for stage in stages]
    if isinstance(work, OnCopies):
        _stages_of(work.sample)
        return [Stage(partial(_run_on_copies, work))]
    return [work]


def _run_on_copies(work: OnCopies) -> None:
    with work.copied() as inner:
        for stage in _stages_of(inner):
            stage.run()


def _on_kernels(plan: Plan, arguments: Arguments) -> Iterator[Stage]:
    passes, shared, _ = arguments
    for device, backend in backends_of(plan.mapped_devices):
        yield Stage(backend.prepare(plan, device, passes, shared, partial(kernel_check.admit, plan, device, passes)))
    if plan.scheduled_devices > devices.HOST:
        kernel_check.admit_scheduled(plan, passes)


def _alone(batch: Batch) -> Iterator[Nested]:
    for entry in batch.entries:
        yield Nested(plan_alone(entry, entry.tensors), batch.arguments.without(Pass.STORE_UNSCALED))


def _as_operations(way: Route, batch: Batch) -> Iterator[Stage]:
    alike: dict[Any, list[Entry]] = {}
    for entry in batch.entries:
        alike.setdefault((entry.graph, id(entry.scalars), entry.path), []).append(entry)
    for entries in alike.values():
        yield Stage(partial(_run_operations, way, entries, batch.arguments.without(Pass.STORE_UNSCALED)))


def _run_operations(way: Route, entries: list[Entry], arguments: Arguments) -> None:
    graph, path = with_passes(entries[0].graph, arguments.passes), entries[0].path
    scalars = arguments.shared + entries[0].scalars
    with torch.set_grad_enabled(path is Path.DIFFERENTIABLE):
        if way is Route.INTERPRETER:
            for entry in entries:
                interpreter.run(graph, scalars, entry.tensors)
        else:
            lists = [list(tensors) for tensors in zip(*[entry.tensors for entry in entries], strict=True)]
            foreach.run(graph, scalars, lists, multi_tensor=way is Route.FOREACH, widen=path is Path.KERNEL)


# Only kernels, and PyTorch's fused step, write an unscaled gradient back: elsewhere one may serve several entries.
_BUILDERS: dict[Route, Callable[[Batch], Iterable[Work]]] = {
    Route.TOTALS: sweeps.build_totals,
    Route.MATRICES: matrices.build,
    Route.REDUCTIONS: sweeps.build,
    Route.PYTORCH: pytorch_step.build,
    Route.ALONE: _alone,
    Route.SPARSE: sparse.build,
    **{way: partial(_as_operations, way) for way in (Route.INTERPRETER, Route.LOOP, Route.FOREACH)},
}
