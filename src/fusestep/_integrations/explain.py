"""Tells which path each parameter takes, by routing it as a step would."""

import torch
from torch import Tensor

from fusestep._integrations.wrappers import innermost
from fusestep._native import PLAIN_TYPES, Batch, Obstacle, Path, devices
from fusestep._runtime import route_of, survey
from fusestep._runtime.checks import name_at, row_fault
from fusestep._runtime.collecting import settings_of
from fusestep._runtime.distributed import shards
from fusestep._runtime.kernels import gpu_refusal
from fusestep._runtime.pipeline import AS_IS
from fusestep._runtime.storage import storage_fault, storage_of
from fusestep.optim._base import Base

_CHOICES = {
    Path.FOREACH: "fused=False",
    Path.LOOP: "foreach=False",
    Path.DIFFERENTIABLE: "differentiable=True",
}


def explain(optimizer: torch.optim.Optimizer) -> str:
    """A line for each parameter: the path of its next step, and the reason where that is not a kernel.

    Nothing is changed. Gradients have a say in the path, so call it after `backward()`.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but is {torch.typename(optimizer)}")
    optimizer = innermost(optimizer)
    title = type(optimizer).__name__
    if not isinstance(optimizer, Base):
        is_pytorchs = type(optimizer).__module__.startswith("torch.")
        owner = "PyTorch's own, and not one" if is_pytorchs else "not one"
        return f"{title} is {owner} of fusestep's optimizers: it runs its own step, with no fusestep kernel."

    groups = optimizer.param_groups
    places = [(index, position) for index, group in enumerate(groups) for position in range(len(group["params"]))]
    batches = shards.localised([_batch(optimizer, *place) for place in places])
    hindered = {number: obstacles for number, _, obstacles in survey(batches).leftovers}
    lines = []
    for number, (index, position) in enumerate(places):
        batch, name = batches[number], name_at(position, groups, index).removeprefix("parameter ").strip("'")
        is_frozen = batch.columns[0][0] is None
        verdict = ("none", "it is frozen") if is_frozen else _verdict(optimizer, batch, hindered.get(number, 0))
        lines.append((name, _describe(groups[index]["params"][position]), *verdict))
    on_kernels = sum(line[2] == "kernel" for line in lines)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(["", *map(str.ljust, line, widths)]).rstrip() for line in lines]
    return "\n".join([f"{title}: {on_kernels} of {len(lines)} parameters take kernels", *table])


def _batch(optimizer: Base, index: int, position: int) -> Batch:
    """One parameter's. What is not there yet is None, as is a frozen parameter."""
    group = optimizer.param_groups[index]
    param = group["params"][position]
    variant, numbers, path = settings_of(optimizer._rule, group, index)
    variant = variant.stored_in(storage_of(optimizer._extras["precision"], param.dtype))
    state = map(optimizer.state.get(param, {}).get, variant.state_keys)
    row = [param if param.requires_grad or param.grad is not None else None, param.grad, *state]
    return Batch(variant[0], numbers, [[tensor] for tensor in row], path, (variant, index))


def _describe(param: Tensor) -> str:
    shape = "uninitialised" if torch.nn.parameter.is_lazy(param) else list(param.shape)
    return f"{str(param.dtype).removeprefix('torch.')} {shape}"


def _verdict(optimizer: Base, batch: Batch, obstacles: int) -> tuple[str, str]:
    row, (variant, index) = batch.row(0), batch.origin
    group, has_grad = optimizer.param_groups[index], row[1] is not None
    fault = storage_fault(optimizer._extras["precision"], row[0].dtype, group)
    if fault or (has_grad and (fault := row_fault(optimizer._rule, group, batch, row, obstacles))):
        return "error", fault
    notes = [] if has_grad else ["once it has a gradient"]
    if obstacles & Obstacle.OVERLAP:
        notes.append("by itself, as it shares a range of memory with another tensor of the step")
        obstacles = sum(alone for _, _, alone in survey([batch]).leftovers)
    obstacles &= ~(Obstacle.MISSING | Obstacle.DEVICE)  # the step will make that state, and move those scalars
    if batch.path is Path.KERNEL and gpu_refusal(row[0]):
        obstacles |= Obstacle.INDIRECT
    if not obstacles and batch.path is Path.KERNEL:
        return "kernel", "; ".join(notes)

    roles = ["it", "its gradient", *(f"its state {key!r}" for key in variant.state_keys)]
    present = {role: tensor for role, tensor in zip(roles, row, strict=True) if isinstance(tensor, Tensor)}
    reasons = [_CHOICES[batch.path]] if batch.path in _CHOICES else []
    reasons += [_reason(present, obstacles)] if obstacles and not (reasons and obstacles == Obstacle.INDIRECT) else []
    filled = [present.get(role, torch.empty(0, device="cpu")) for role in roles]
    route = route_of(batch._replace(numbers=AS_IS + batch.numbers), filled, obstacles)
    return "loop" if route == "interpreter" else route, "; ".join(reasons + notes)


def _reason(tensors: dict[str, Tensor], obstacles: int) -> str:
    for role, tensor in tensors.items():
        if type(tensor) not in PLAIN_TYPES:
            return f"{role} is a tensor subclass, {type(tensor).__name__}"
        if tensor.is_sparse:
            return f"{role} is sparse"
        if refusal := gpu_refusal(tensor):
            return f"{role} is on {tensor.device}, and {refusal}"
        if not (tensor.is_cpu or devices.number_of(tensor)):
            return f"{role} is on {tensor.device}, and kernels run on CPUs, CUDA and ROCm"
        if tensor.is_conj() or tensor.is_neg():
            return f"{role} is a lazily {'conjugated' if tensor.is_conj() else 'negated'} view"
    if obstacles & Obstacle.OVERLAP:
        return "it, its gradient and its state are not separate in memory"
    if obstacles & Obstacle.LAYOUT:
        param = tensors["it"]
        for role, tensor in tensors.items():
            if tensor.shape == param.shape and tensor.stride() != param.stride():
                return f"{role} has strides {tensor.stride()}, but the parameter has {param.stride()}"
        return f"its strides {param.stride()} leave gaps in memory"
    return "a kernel cannot read " + ", ".join(f"{role} ({tensor.dtype})" for role, tensor in tensors.items())
