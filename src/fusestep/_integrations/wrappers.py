"""Finds the optimizers inside an optimizer that wraps others."""

from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from fusestep._integrations.foreign import in_lightning, is_instance
from fusestep._runtime.groups import params_of
from fusestep.optim._combined import Combined

ACCELERATES_WRAPPER = "accelerate.optimizer.AcceleratedOptimizer"
_LIGHTNINGS_WRAPPERS = [
    *in_lightning("core.optimizer.LightningOptimizer"),
    *(f"{package}.wrappers._FabricOptimizer" for package in ("lightning.fabric", "lightning_fabric")),
]


def innermost(optimizer: Any) -> Any:
    """Returns the optimizer inside the wrappers that are known only to pass a step on."""
    if is_instance(optimizer, "torch.distributed.optim.zero_redundancy_optimizer.ZeroRedundancyOptimizer"):
        return getattr(optimizer, "optim", None)  # with `overlap_with_ddp`, there is none at first
    if is_instance(optimizer, ACCELERATES_WRAPPER, *_LIGHTNINGS_WRAPPERS):
        return innermost(optimizer.optimizer)
    return optimizer


def stepping_optimizers(optimizer: Any, outer: tuple[int, ...] = ()) -> list[Any]:
    """Returns the optimizers that do the updates, looking through any wrapper, such as Opacus's or SAM's.

    A wrapper holds other optimizers as attributes, or in a list or dict. It is in the result itself if it has
    parameters that none of those has. `outer` has the ids of the wrappers around it, which it may refer back to.
    One that has all of its parameters and more is such a wrapper too.
    """
    optimizer = innermost(optimizer)
    if isinstance(optimizer, Combined):
        return [optimizer, *(inner for part in optimizer._apart.values() for inner in stepping_optimizers(part, outer))]
    outer, params = (*outer, id(optimizer)), _param_ids(optimizer)
    held = [inner for inner in _held_optimizers(optimizer) if not (id(inner) in outer or _param_ids(inner) > params)]
    found = {id(inner): inner for each in held for inner in stepping_optimizers(each, outer)}
    if found and params <= set().union(*map(_param_ids, found.values())):
        return list(found.values())
    return [optimizer, *found.values()]


def _held_optimizers(optimizer: Any) -> Iterator[Optimizer]:
    for value in getattr(optimizer, "__dict__", {}).values():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        yield from (item for item in items if isinstance(item, Optimizer))


def _param_ids(optimizer: Any) -> set[int]:
    return set(map(id, params_of(list(getattr(optimizer, "param_groups", ())))))
