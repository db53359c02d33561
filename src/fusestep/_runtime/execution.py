"""Runs a plan: kernels for the entries that they can take, PyTorch operations for each of the others."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse

from torch import Tensor

from fusestep._backends import llvm
from fusestep._native import Number, Plan, devices
from fusestep._runtime import fallback, kernel_check, matrices, pytorch_step, staged
from fusestep._runtime.groups import Groups
from fusestep._runtime.interrupts import Uninterrupted
from fusestep._runtime.planning import plan_alone

Write = Callable[[], None]


def run(plan: Plan, passes: int = 0, shared: tuple[Number, ...] = (), groups: Groups = ()) -> Tensor | None:
    """Applies each entry's graph with `passes` around it. Its scalars are `shared`, followed by the entry's own.

    Every kernel is compiled, and on a GPU checked, before the first write. With a step's `groups`, PyTorch's own step
    may take entries. Returns the graphs' sums over all entries, if they have any.
    """
    if plan.host_count == plan.size:  # one call into C, which Ctrl-C cannot split
        if plan.size:
            llvm.run(plan, passes, shared)
        return None
    writes, totals = _prepare_others(plan, passes, shared, groups)
    if plan.host_count:
        llvm.prepare(plan, passes)
    calls = matrices.prepare(plan, passes, shared, prepare, groups) if plan.matrix_count else []
    with Uninterrupted():
        for call in calls:  # first, since the rule's function may raise
            call()
        if plan.host_count:
            llvm.run(plan, passes, shared)
        for write in writes:
            plan.has_written = True
            write()
    return totals


def run_kernels(plan: Plan) -> None:
    """Does the same for the entries that kernels take, and leaves the others to the caller."""
    others = plan.fallback()
    writes = [kernel_check.prepare(plan, number, 0, ()) for number in devices.gpus_in(plan.devices)]
    if plan.fallback_count > len(others):  # a kernel has failed its check
        known = {entry.position for entry in others}
        refused = [entry for entry in plan.fallback() if entry.position not in known]
        writes += [write for entry in refused for write in prepare(plan_alone(entry, entry.tensors), 0, ())]
    llvm.run(plan, 0, ())
    for write in writes:
        write()


def prepare(plan: Plan, passes: int, shared: tuple[Number, ...]) -> list[Write]:
    """Compiles all that `run` would. Returns the calls that remain, in order."""
    llvm.prepare(plan, passes)
    on_host = [partial(llvm.run, plan, passes, shared)] if plan.host_count else []
    on_matrices = matrices.prepare(plan, passes, shared, prepare) if plan.matrix_count else []
    return [*on_matrices, *on_host, *_prepare_others(plan, passes, shared)[0]]


def _prepare_others(
    plan: Plan, passes: int, shared: tuple[Number, ...], groups: Groups = ()
) -> tuple[Sequence[Write], Tensor | None]:
    writes = [kernel_check.prepare(plan, number, passes, shared) for number in devices.gpus_in(plan.mapped_devices)]
    if plan.staged_devices > devices.HOST:
        kernel_check.admit_staged(plan, passes)
    by_pytorch, others = (
        pytorch_step.prepare(plan.fallback(), groups, passes, shared) if plan.fallback_count else ([], [])
    )
    if plan.matrix_count:
        others = [entry for entry in others if not entry.graph.matrix_call]
    in_stages, totals = list(filter(staged.takes, others)), None
    if in_stages or plan.staged_devices:
        write, totals = staged.prepare(plan, in_stages, passes, shared)
        writes.append(write)
        others = list(filterfalse(staged.takes, others))
    return writes + by_pytorch + fallback.prepare(plan, others, passes, shared, prepare), totals
