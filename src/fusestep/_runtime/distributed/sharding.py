"""What a step must know of other ranks, and the layouts that it needs of sharded tensors."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.passes.scaling import Pass
from fusestep._native import Entry, Path, Plan
from fusestep._runtime.distributed import lockstep, shards
from fusestep._runtime.distributed.collectives import Peers
from fusestep._runtime.distributed.ranks import Ranks
from fusestep._runtime.groups import Groups, name_among, name_of, params_of
from fusestep._runtime.options import StepOptions
from fusestep._runtime.planning import revise
from fusestep._runtime.state.slots import with_operands
from fusestep._torch_internals.frames import callers
from fusestep._torch_internals.tensors import is_flattened_by_fsdp

# These step whole parameters: the engine in float32, and its wrapper for 16 bits without ZeRO.
_WHOLE_UNDER_DEEPSPEED = "deepspeed.runtime.engine", "deepspeed.runtime.fp16.unfused_optimizer"


class Flattened(RuntimeError):
    """A rule needs the parameters' shapes, which an engine has taken from them."""


def localize(plan: Plan, options: StepOptions, groups: Groups, rule: Rule | None) -> Ranks | None:
    """Replaces a plan's DTensors with this rank's parts of them, and returns the ranks that hold the other parts.

    Returns None unless some parameters are sharded, or are one rank's share of a ZeroRedundancyOptimizer's.
    """
    params, measures = params_of(groups), options.measures and not options.given_norm
    graphs, partition = plan.scheduled_graphs(), None
    if graphs or measures:
        partition = _partition(groups, _refuse_reductions if graphs else _refuse_partial_norm, params)
    if partition and any(graph.totals for graph in graphs):
        raise RuntimeError(
            "this rule takes a sum over all tensors, of which a ZeroRedundancyOptimizer gives each rank only some. "
            "Use DDP alone, or fully_shard"
        )
    partition = partition if measures else None
    if not (partition or shards.any_sharded(params)):
        return None
    ranks = Ranks(params, partition)
    if found := ranks.placement_error():
        raise RuntimeError(f"cannot step {name_among(params[found[0]], groups)}: it {found[1]}")
    if partition and ranks.kinds != [None]:
        raise RuntimeError("a ZeroRedundancyOptimizer cannot deal out DTensors, which are sharded already")
    ranks.uses_norm = bool(options.passes & Pass.CLIP) or options.nonfinite == "propagate"
    ranks.is_alone = measures and _is_making_first_state()
    if ranks.kinds != [None]:
        unused = lockstep.unused_among(groups, rule) if rule and plan.size < len(params) else []
        if graphs or unused:
            exchanged = lockstep.check_gradients(plan.entries(), unused, groups, ranks.kinds)
            ranks.has_gpu_collectives = not all(param.is_cpu for param in exchanged)
        _align(plan, groups, keeps_gradients=bool(options.passes & Pass.STORE_UNSCALED))
    return ranks


def _partition(groups: Groups, refuse: Callable[[str], NoReturn], params: list[Tensor]) -> Peers | None:
    """Looks among the step's callers for an engine that deals out parameters. None of them tells the optimizer so.

    For one that hands out flattened shards, it calls `refuse`.
    """
    if params and is_flattened_by_fsdp(params[0]):
        refuse("FullyShardedDataParallel")
    for frame in callers():
        module = frame.f_globals.get("__name__", "")
        if module == "torch.distributed.optim.zero_redundancy_optimizer":
            outer: Any = frame.f_locals.get("self")
            if getattr(getattr(outer, "optim", None), "param_groups", None) is groups:
                first = params_of(outer.param_groups)[0]
                return Peers(outer.process_group, first.device)
        elif module.startswith("deepspeed.runtime.") and module not in _WHOLE_UNDER_DEEPSPEED:
            refuse("DeepSpeed")
    return None


def _is_making_first_state() -> bool:
    """Returns whether `torch.distributed.checkpoint` is taking its step on zero gradients.

    It does so only on the ranks that have no state yet, so a collective could wait for ever. The norm is zero anyway.
    """
    return any(frame.f_code.co_name == "_init_optim_state" for frame in callers())


def _refuse_partial_norm(engine: str) -> NoReturn:
    raise RuntimeError(
        f"under {engine}, a step sees only a part of the gradients, so max_grad_norm and nonfinite would go by a "
        "partial norm. Leave both to that engine, or pass the whole model's norm: `optimizer.step(grad_norm=norm)`"
    )


def _refuse_reductions(engine: str) -> NoReturn:
    raise Flattened(
        f"under {engine}, a step sees flattened parts of the parameters, but this rule takes sums over whole tensors, "
        "rows or columns. Use fully_shard, which keeps their shapes, or an element-wise optimizer"
    )


def _align(plan: Plan, groups: Groups, keeps_gradients: bool) -> None:
    """Puts local tensors into the plan, once all are known to be laid out as their parameters are.

    State has to be so already. A gradient that is not is redistributed.
    """
    entries, pending = plan.entries(), []
    for entry in entries:
        wanted, found = shards.layouts_of([entry.param, entry.grad])
        error = None
        if wanted and entry.path is Path.DIFFERENTIABLE:
            error = "it is a DTensor, whose step autograd cannot follow for differentiable=True"
        elif found != wanted and entry.grad is not None:
            error = (error := shards.gradient_error(found, wanted)) and f"its gradient {error}"
            pending.append(entry)
        for slot, (operand, *_) in with_operands(entry):
            if operand is not None and (cause := slot.sharding_error(operand, entry.param)):
                error = error or f"its state {slot.key!r} {cause}"
        if error:
            raise RuntimeError(f"cannot step {name_of(entry.param, groups, entry.group)}: {error}")
    for entry in pending:
        grad = entry.tensors[1] = shards.laid_out_like(entry.param, entry.grad)
        if keeps_gradients:
            entry.param.grad = grad
    keep_this_ranks_parts(plan, entries)


def keep_this_ranks_parts(plan: Plan, entries: list[Entry]) -> None:
    """Replaces these entries' tensors in the plan with the parts that this rank holds."""
    revise(plan, [(entry.position, shards.locals_of(entry.tensors), None) for entry in entries])
