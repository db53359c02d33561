"""What a step must know of other ranks, and the layouts that it needs of sharded tensors."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from fusestep._native import Batch, Path
from fusestep._runtime.checks import Groups, name_among, name_of, params_of
from fusestep._runtime.distributed import shards
from fusestep._runtime.distributed.ranks import Partition, Ranks
from fusestep._torch_internals import is_flattened_by_fsdp


def ranks_of(groups: Groups, measures: bool) -> Ranks | None:
    """None unless some parameters are sharded, or are one rank's share of a ZeroRedundancyOptimizer's."""
    params = params_of(groups)
    partition = _partition(groups) if measures else None
    if measures and params and is_flattened_by_fsdp(params[0]):
        _refuse_partial_norm("FullyShardedDataParallel")
    if not (partition or shards.any_sharded(params)):
        return None
    ranks = Ranks(params, partition)
    if found := ranks.placement_fault():
        raise RuntimeError(f"cannot step {name_among(params[found[0]], groups)}: it {found[1]}")
    if partition and ranks.kinds != [None]:
        raise RuntimeError("a ZeroRedundancyOptimizer cannot deal out DTensors, which are sharded already")
    return ranks


def _partition(groups: Groups) -> Partition | None:
    """Engines that deal out parameters tell the optimizer inside them nothing, but it is they who call the step."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module == "torch.distributed.optim.zero_redundancy_optimizer":
            outer: Any = frame.f_locals.get("self")
            if getattr(getattr(outer, "optim", None), "param_groups", None) is groups:
                first = params_of(outer.param_groups)[0]
                return Partition(outer.process_group, first.device)
        elif module.startswith("deepspeed.runtime.") and module != "deepspeed.runtime.engine":
            _refuse_partial_norm("DeepSpeed")
        frame = frame.f_back
    return None


def _refuse_partial_norm(engine: str) -> NoReturn:
    raise RuntimeError(
        f"under {engine}, a step sees only a part of the gradients, so max_grad_norm and nonfinite would go by a "
        "partial norm. Leave both to that engine, or pass the whole model's norm: `optimizer.step(grad_norm=norm)`"
    )


def align(groups: Groups, batches: list[Batch], ranks: Ranks, keeps_gradients: bool) -> None:
    """Requires state to be laid out as its parameter, and redistributes each gradient that is not."""
    pending: list[tuple[list[Tensor], int, Tensor]] = []
    for batch in batches:
        params, grads, *state = batch.columns[: batch.graph.elements]
        variant, index = batch.origin
        wanted = ranks.kinds * len(params) if len(ranks.kinds) == 1 else shards.layouts_of(params)

        def refuse(position: int, fault: str, params: list[Tensor] = params, index: int = index) -> NoReturn:
            raise RuntimeError(f"cannot step {name_of(params[position], groups, index)}: {fault}")

        if batch.path is Path.DIFFERENTIABLE and any(wanted):
            position = next(place for place, layout in enumerate(wanted) if layout)
            refuse(position, "it is a DTensor, whose step autograd cannot follow for differentiable=True")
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
