"""Checks a recording against the class's real step, on small copies of some parameters.

That also shows work that no mode can see, such as a C extension's, before any rehearsal could do it to real tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._integrations.recorded.recordings import record
from fusestep._integrations.recorded.rehearsals import Actor
from fusestep._integrations.recorded.storing import Keeper, new_state, signature_of
from fusestep._runtime import execution
from fusestep._runtime.distributed.shards import local_part
from fusestep._runtime.planning import plan_kinds

LONGEST_SIDE = 136  # of a copy. Many optimizers treat matrices otherwise from 128 on
_GRADIENT_SIZE = 0.01
_SHARE_OF_CHANGE = 0.05  # a translation that is wrong, or a call that went unseen, is off by far more
_ROUGH_SHARE_OF_CHANGE = 0.3  # after matrix products, which are most often in bfloat16
_OUTLIERS = 0.03  # a rounding can flip a sign, or a comparison


def try_out(
    optimizer: Any, samples: Sequence[Actor], keeper: Keeper, varying: set[Any], has_closure: bool, has_gradients: bool
) -> None:
    """Raises unless kernels do to copies of these parameters what the class does. It makes up the gradients."""

    def copies() -> list[Actor]:
        generator = torch.Generator("cpu").manual_seed(0)
        return [_copy(sample, keeper, generator, has_gradients) for sample in samples]

    recording = record(optimizer, copies, keeper, varying, has_closure, [sample.param for sample in samples])
    ours, kinds = copies(), list[Any]()
    before = [{name: tensor.detach().clone() for name, tensor in _tensors_of(actor).items()} for actor in ours]
    for actor, part in zip(ours, recording.parts, strict=True):
        signature, arguments = signature_of(part.formula), recording.recorder.arguments
        actor.state.update(new_state(part.formula, signature, actor.param))
        kinds.append((signature, tuple(float(arguments[at]) for at in part.positions), actor.group))
    states = {actor.param: actor.state for actor in ours}
    with torch.no_grad():
        execution.run(plan_kinds(list(states), list(range(len(kinds))), kinds, states))
        for actor, old, part in zip(ours, before, recording.parts, strict=True):
            theirs = _tensors_of(part.actor)
            has_products = bool(signature_of(part.formula).graph.matrix_calls)
            for name, value in _tensors_of(actor).items():
                is_number = id(theirs[name]) in recording.recorder.host_values
                if not (is_number or _agree(value, theirs[name], old.get(name), has_products)):
                    raise Unrecordable(f"its result for {name} is not what its PyTorch calls give")


@torch.inference_mode(False)
@torch.no_grad()
def _copy(sample: Actor, keeper: Keeper, generator: torch.Generator, has_gradients: bool) -> Actor:
    original = sample.param
    param = _corner(original).requires_grad_(original.requires_grad)
    if isinstance(original, torch.nn.Parameter):
        param = torch.nn.Parameter(param, original.requires_grad)
    vars(param).update(vars(original))
    if original.grad is not None or (original.requires_grad and not has_gradients):
        # The real gradient may be scaled, zero or infinite.
        values = torch.randn(param.shape, generator=generator, device="cpu", dtype=torch.float32) * _GRADIENT_SIZE
        param.grad_dtype = dtype = param.dtype if original.grad is None else original.grad.dtype
        param.grad = torch.empty_like(param, dtype=dtype).copy_(values)
    state = {key: keeper.plain(original, key, value) for key, value in sample.state.items()}
    return Actor(sample.group, param, {k: _corner(x) if isinstance(x, Tensor) else x for k, x in state.items()})


def _corner(tensor: Tensor) -> Tensor:
    local = local_part(tensor).detach()
    return local[(slice(LONGEST_SIDE),) * local.dim()].clone()


def _tensors_of(actor: Actor) -> dict[str, Tensor]:
    state = {f"its state {key!r}": value for key, value in actor.state.items()}
    found = {"a parameter": actor.param, "a gradient": actor.param.grad, **state}
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def _agree(ours: Tensor, theirs: Tensor, old: Tensor | None, is_rough: bool) -> bool:
    if not theirs.is_floating_point():
        return bool(torch.equal(ours, theirs))
    if not theirs.numel():
        return True
    limits = torch.finfo(theirs.dtype)
    ours, theirs = ours.cpu().double(), theirs.cpu().double()
    change = (theirs - (0 if old is None else old.cpu().double())).nan_to_num(0, 0, 0).abs()
    allowed = (_ROUGH_SHARE_OF_CHANGE if is_rough else _SHARE_OF_CHANGE) * (change + change.mean())
    allowed += 4 * limits.eps * (theirs.abs() + limits.tiny)
    is_close = ((ours - theirs).abs() <= allowed) | (ours == theirs) | (ours.isnan() & theirs.isnan())
    return int((~is_close).sum()) <= _OUTLIERS * theirs.numel() + (theirs.numel() > 8)
