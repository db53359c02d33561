"""What a step must know of other ranks, and the layouts that it needs of sharded tensors."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from torch import Tensor

from fusestep._host import Batch
from fusestep._routing import shards
from fusestep._routing.ranks import Partition, Ranks
from fusestep._step.checks import Groups, name_at, name_of


def ranks_of(groups: Groups) -> Ranks | None:
    """None unless some parameters are sharded, or are one rank's share of a ZeroRedundancyOptimizer's."""
    params = [param for group in groups for param in group["params"]] if len(groups) != 1 else groups[0]["params"]
    partition = _zero_partition(groups)
    if not (partition or shards.any_sharded(params)):
        return None
    ranks = Ranks(params, partition)
    for kind in ranks.kinds:
        if fault := shards.placement_fault(kind, may_be_partial=False):
            places = [
                (position, groups, index) for index, g in enumerate(groups) for position in range(len(g["params"]))
            ]
            raise RuntimeError(f"cannot step {name_at(*places[ranks.layouts.index(kind)])}: it {fault}")
    return ranks


def _zero_partition(groups: Groups) -> Partition | None:
    """ZeroRedundancyOptimizer tells the optimizer inside it nothing, but it is the one that calls the step."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame: FrameType | None = sys._getframe() if module else None  # noqa: SLF001
    while frame and module:
        if frame.f_globals is vars(module):
            outer = frame.f_locals.get("self")
            if isinstance(outer, module.ZeroRedundancyOptimizer) and outer.optim.param_groups is groups:
                first = next(param for group in outer.param_groups for param in group["params"])
                return Partition(outer.process_group, first.device)
        frame = frame.f_back
    return None


def align(groups: Groups, batches: list[Batch], ranks: Ranks, keeps_gradients: bool) -> None:
    """Checks that state is laid out as its parameter, and puts gradients that are into the batches."""
    pending: list[tuple[list[Tensor], int, Tensor]] = []
    for batch in batches:
        params, grads, *state = batch.columns[: batch.graph.elements]
        variant, index = batch.origin
        wanted = ranks.kinds * len(params) if len(ranks.kinds) == 1 else shards.layouts_of(params)

        def refuse(position: int, fault: str, params: list[Tensor] = params, index: int = index) -> NoReturn:
            raise RuntimeError(f"cannot step {name_of(params[position], groups, index)}: {fault}")

        pending += [(grads, position, params[position]) for position in misplaced(grads, wanted, refuse)]
        for key, column in zip(variant.state_keys, state, strict=False):
            found = shards.layouts_of(column)
            for position in range(len(params)) if found != wanted else ():
                if found[position] != wanted[position] and column[position] is not None:
                    theirs, own = shards.describe(found[position]), shards.describe(wanted[position])
                    refuse(position, f"its state {key!r} is {theirs}, but the parameter is {own}")
    for grads, position, param in pending:
        grads[position] = shards.redistributed(grads[position], param.placements)  # type: ignore[attr-defined]
        if keeps_gradients:
            param.grad = grads[position]


def misplaced(grads: list[Tensor], wanted: list[shards.Layout], refuse: Callable[[int, str], NoReturn]) -> list[int]:
    """The gradients that have to be redistributed: `Partial` ones, mostly."""
    found = shards.layouts_of(grads)
    positions = [] if found == wanted else [place for place, layout in enumerate(found) if layout != wanted[place]]
    for position in positions:
        if fault := shards.gradient_fault(found[position], wanted[position]):
            refuse(position, f"its gradient {fault}")
    return positions
