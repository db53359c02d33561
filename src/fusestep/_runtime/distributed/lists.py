"""Puts this rank's parts of DTensors into the plans of operations on lists, such as clipping and `foreach`."""

from typing import Any

from torch import Tensor

from fusestep._native import Entry, Plan, Signature
from fusestep._runtime.distributed import shards
from fusestep._runtime.distributed.ranks import Ranks
from fusestep._runtime.planning import revise
from fusestep._torch_internals.tensors import increment_versions


def ranks_of(tensors: list[Tensor]) -> Ranks | None:
    """Returns the ranks that hold parts of some tensors, or None if all of them are whole here."""
    return Ranks(tensors) if shards.is_split_over_ranks(tensors) else None


def summed(ranks: Ranks) -> Ranks:
    """Returns the same with each `Partial` placement reduced, so that the tensors can be measured."""
    if found := ranks.placement_error(may_be_partial=True):
        raise RuntimeError(f"tensor {found[0]} {found[1]}")
    return Ranks(list(map(shards.summed, ranks.tensors, ranks.layouts)))


def localize(plan: Plan, ranks: Ranks, aligns: bool) -> None:
    """Replaces the tensors of a plan of one operand.

    With `aligns` they are gradients. One in another layout than its parameter's is first replaced, so that a step need
    not do so again.
    """
    params, grads = plan.params_and_gradients()
    if aligns:
        if found := ranks.placement_error():
            raise RuntimeError(f"parameter {found[0]} {found[1]}")
        layouts = enumerate(zip(shards.layouts_of(grads), shards.layouts_of(params), strict=True))
        errors = {position: shards.gradient_error(*pair) for position, pair in layouts if pair[0] != pair[1]}
        for position, error in errors.items():
            if error:
                raise RuntimeError(f"for parameter {plan.entries()[position].group}, its gradient {error}")
        for position in errors:
            params[position].grad = grads[position] = shards.laid_out_like(params[position], grads[position])
    revise(plan, [(position, [local], None) for position, local in enumerate(shards.locals_of(grads))])


def localize_alike(plan: Plan) -> None:
    """Replaces the tensors of each entry whose DTensors are laid out alike. Others keep their own operations."""
    changes: list[tuple[int, list[Any], Signature | None]] = []
    for entry in plan.flagged():
        first, *others = shards.layouts_of(entry.tensors)
        if first and others.count(first) == len(others) and not shards.placement_error(first):
            # Autograd watches a DTensor's own version, not its local tensor's.
            increment_versions([entry.tensors[position] for position in entry.graph.written])
            changes.append((entry.position, shards.locals_of(entry.tensors), None))
        elif entry.graph.needs_schedule and shards.any_sharded(entry.tensors):
            raise RuntimeError(f"the tensors at index {entry.position} must be sharded alike, for sums to span them")
    revise(plan, changes)


def part_to_measure(entry: Entry) -> Tensor:
    """Returns this rank's part of an entry's one tensor, in a shape that reductions over ranks can follow."""
    if error := shards.placement_error(shards.layouts_of([entry.param])[0]):
        raise RuntimeError(f"tensor {entry.position} {error}")
    local = shards.local_part(entry.param)
    return local.abs() if local is not entry.param and local.is_complex() else local
