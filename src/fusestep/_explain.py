"""Tells which path each parameter takes, by routing it as a step would."""

from typing import Any

import torch
from torch import Tensor

from fusestep._host import PLAIN_TYPES, Batch, Obstacle, Path, Table
from fusestep._routing import route_of
from fusestep._step.checks import name_at, row_fault
from fusestep._step.decision import AS_IS
from fusestep._step.pipeline import settings_of
from fusestep.optim._base import Base

_CHOICES = {
    Path.FOREACH: "fused=False",
    Path.LOOP: "foreach=False",
    Path.DIFFERENTIABLE: "differentiable=True",
}


def explain(optimizer: torch.optim.Optimizer) -> str:
    """A line for each parameter: the path of its next step, and the reason where that is not a kernel.

    Nothing is changed or compiled. Gradients have a say in the path, so call it after `backward()`.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but is {torch.typename(optimizer)}")
    title = type(optimizer).__name__
    if not isinstance(optimizer, Base):
        return f"{title} is not one of fusestep's optimizers: it runs its own step, with no fusestep kernel."

    groups = optimizer.param_groups
    batches = [_batch(optimizer, index) for index in range(len(groups))]
    leftovers = {(index, row): obstacles for index, row, obstacles in Table(batches).leftovers}
    lines = []
    for index, batch in enumerate(batches):
        for position, param in enumerate(batch.columns[0]):
            verdict = _verdict(optimizer, index, batch, batch.row(position), leftovers.get((index, position), 0))
            name = name_at(position, groups, index).removeprefix("parameter ").strip("'")
            lines.append((name, _describe(param), *verdict))
    on_kernels = sum(line[2] == "kernel" for line in lines)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(["", *map(str.ljust, line, widths)]).rstrip() for line in lines]
    return "\n".join([f"{title}: {on_kernels} of {len(lines)} parameters take kernels", *table])


def _batch(optimizer: Base, index: int) -> Batch:
    """Unlike a step's, it includes the parameters that have no gradient."""
    group = optimizer.param_groups[index]
    variant, numbers, path = settings_of(optimizer._rule, group, index)
    params = list(group["params"])
    state = [[optimizer.state.get(param, {}).get(key) for param in params] for key in variant.state_keys]
    return Batch(variant[0], numbers, [params, [param.grad for param in params], *state], path)


def _describe(param: Tensor) -> str:
    shape = "uninitialised" if torch.nn.parameter.is_lazy(param) else list(param.shape)
    return f"{str(param.dtype).removeprefix('torch.')} {shape}"


def _verdict(optimizer: Base, index: int, batch: Batch, row: list[Any], obstacles: int) -> tuple[str, str]:
    param, grad = row[:2]
    if grad is None and not param.requires_grad:
        return "none", "it is frozen"
    if grad is not None:
        fault = row_fault(optimizer._rule, optimizer.param_groups[index], batch, row, obstacles)
        if fault:
            return "error", fault
    keys = optimizer._rule.variant(batch.numbers).state_keys
    roles = ["it", "its gradient", *(f"its state {key!r}" for key in keys)]
    present = {role: tensor for role, tensor in zip(roles, row, strict=True) if isinstance(tensor, Tensor)}
    obstacles &= ~Obstacle.MISSING
    reasons = [_CHOICES[batch.path]] if batch.path in _CHOICES else []
    reasons += [_reason(present, obstacles)] if obstacles else []
    path = (
        route_of(
            batch._replace(numbers=AS_IS + batch.numbers),
            [t if isinstance(t, Tensor) else _ABSENT for t in row],
            obstacles,
        )
        if reasons
        else None
    )
    if grad is None:
        reasons.append("once it has a gradient")
    label = "kernel" if path is None else "loop" if path == "interpreter" else path
    return label, "; ".join(reasons)


_ABSENT = torch.empty(0, device="cpu")


def _reason(tensors: dict[str, Tensor], obstacles: int) -> str:
    for role, tensor in tensors.items():
        if type(tensor) not in PLAIN_TYPES:
            return f"{role} is a tensor subclass, {type(tensor).__name__}"
        if tensor.is_sparse:
            return f"{role} is sparse"
        if not tensor.is_cpu:
            return f"{role} is on {tensor.device}, and kernels run on the CPU"
        if tensor.is_conj() or tensor.is_neg():
            return f"{role} is a lazily {'conjugated' if tensor.is_conj() else 'negated'} view"
    if obstacles & Obstacle.OVERLAP:
        return "it, its gradient or its state shares a range of memory with another tensor of the step"
    if obstacles & Obstacle.LAYOUT:
        param = tensors["it"]
        for role, tensor in tensors.items():
            if tensor.shape == param.shape and tensor.stride() != param.stride():
                return f"{role} has strides {tensor.stride()}, but the parameter has {param.stride()}"
        return f"its strides {param.stride()} leave gaps in memory"
    return "a kernel cannot read " + ", ".join(f"{role} ({tensor.dtype})" for role, tensor in tensors.items())
