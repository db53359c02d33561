"""What the blocks around `backward()` cannot do right. All of these are found before anything is written."""

import gc
import math
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusestep._integrations.wrappers import stepping_optimizers
from fusestep._native import Path
from fusestep._runtime.distributed.shards import is_distributed, is_split_over_ranks
from fusestep._runtime.groups import params_of
from fusestep._runtime.offload.twins import can_have_twin
from fusestep._runtime.planning import checked_settings
from fusestep._torch_internals.optimizers import has_step_pre_hooks, loss_scale, scalar_factors, unwrapped_step
from fusestep.optim._base import Base
from fusestep.optim._parts import is_part

_claimed: dict[object, set[int]] = {}  # the parameters of each open block
_harmless_factors: weakref.WeakKeyDictionary[Base, set[float]] = weakref.WeakKeyDictionary()  # known to be no scale


def _refuse(reason: str, name: str = "step_in_backward") -> NoReturn:
    raise RuntimeError(f"{name} cannot be used: {reason}")


def claim(params: list[Tensor], block: object, name: str = "step_in_backward") -> None:
    """Reserves parameters for a block, until `release`. Raises if another block has one of them."""
    if not all(others.isdisjoint(map(id, params)) for others in list(_claimed.values())):
        _refuse("some of these parameters are in such a block already, which will free their gradients", name)
    _claimed[block] = set(map(id, params))


def release(block: object) -> None:
    _claimed.pop(block, None)


def check_optimizer(optimizer: Base) -> None:
    """Raises if the optimizer's step needs all gradients at once, or has other code before it."""
    if optimizer._step_options["max_grad_norm"] is not None:
        _refuse("max_grad_norm needs the norm of all gradients before the first update")
    if optimizer._step_options["nonfinite"] != "propagate":
        _refuse(
            f"nonfinite={optimizer._step_options['nonfinite']!r} needs to see all gradients before the first update"
        )
    if optimizer._step_options["offload"]:
        _refuse("backward() would wait for each step on the host. With offload=True, use fusestep.offload_gradients")
    _check_owner(optimizer, params_of(optimizer.param_groups), "step_in_backward")
    if has_step_pre_hooks(optimizer) or unwrapped_step(optimizer) is not Base.step:
        _refuse("a pre-hook, a wrapper or a subclass has its own code around `step`, which would come too late")
    if getattr(optimizer, "_apart", None):
        _refuse("one of the combined optimizers has a step of its own, which would come too late")
    settings = checked_settings(optimizer._rule, optimizer.param_groups, optimizer._step_options)
    if any(path is Path.DIFFERENTIABLE for _, path, _ in settings):
        _refuse("with differentiable=True, a step must be recorded outside backward()")
    specializations = {
        signature_for(param).specialization
        for group, (_, _, signature_for) in zip(optimizer.param_groups, settings, strict=True)
        for param in group["params"]
    }
    if any(each.graph.totals or each.first_graph.totals for each in specializations):
        _refuse("the rule takes a sum over all tensors, so it needs all gradients before the first update")
    optimizer._check_groups()


def check_offloading(optimizer: Any) -> None:
    """Raises unless the optimizer steps on the host, and is the only one to need its gradients."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but is {torch.typename(optimizer)}")
    if not getattr(optimizer, "_step_options", {}).get("offload"):
        if stepping_optimizers(optimizer)[0] is not optimizer:
            _refuse(f"{type(optimizer).__name__} wraps another optimizer, and may read p.grad", "offload_gradients")
        remedy = "Pass offload=True to its constructor, or call fusestep.convert(optimizer, offload=True)"
        _refuse(f"the optimizer does not step on the host. {remedy}", "offload_gradients")
    _check_owner(optimizer, list(filter(can_have_twin, params_of(optimizer.param_groups))), "offload_gradients")


def _check_owner(optimizer: Any, params: list[Tensor], name: str) -> None:
    """Raises if other code will want these gradients after autograd's hooks. FSDP2 calls those when it is done."""
    if is_part(optimizer):
        _refuse("this optimizer is a part of a Combined: pass that", name)
    if is_distributed() and not all(is_split_over_ranks([param]) for param in params if param.requires_grad):
        _refuse(
            "a process group is running, and some parameters are not sharded by fully_shard. DDP and the older FSDP "
            "average gradients only after they would be gone",
            name,
        )


def check_backward(optimizer: Base, losses: Any, options: Mapping[str, Any]) -> None:
    """Raises for a `backward()` with `create_graph=True`, or of a loss that a scaler has scaled."""
    if options.get("create_graph"):
        _refuse("create_graph=True keeps gradients that depend on the old weights")
    for loss in losses if isinstance(losses, tuple | list) else [losses]:
        for factor in scalar_factors(loss) if isinstance(loss, Tensor) else ():
            if _is_loss_scale(factor.item(), _harmless_factors.setdefault(optimizer, set())):
                _refuse("the loss was scaled by a GradScaler, which needs to see all gradients before the first update")


def _is_loss_scale(factor: float, known: set[float]) -> bool:
    """Returns whether an enabled scaler has this scale. `known` holds the factors that were found not to be one.

    Finding the scalers takes a walk over all objects. It is made for an optimizer's first factor, and then only for
    each new power of two: a user's own factor may change at every step, and a scale is nearly always such a power.
    """
    is_power = math.frexp(factor)[0] == 0.5
    if factor in known or (known and not is_power):
        return False
    if is_power and factor >= 1024 and gc.get_freeze_count():  # a frozen scaler cannot be found
        return True
    scalers = [found for found in gc.get_objects() if issubclass(type(found), torch.amp.GradScaler)]
    if any(scaler.is_enabled() and loss_scale(scaler) == factor for scaler in scalers):
        return True
    known.add(factor)
    return False
