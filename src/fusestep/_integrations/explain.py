"""Prints the plan of an optimizer's next step."""

from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.frontend.rule_by_group import IDLE
from fusestep._compiler.frontend.slots import PerElement
from fusestep._compiler.specialization import Specialization
from fusestep._integrations.adopting import why_no_kernels
from fusestep._integrations.recorded import Recorded, foresee
from fusestep._integrations.wrappers import stepping_optimizers
from fusestep._native import PLAIN_TYPES, Entry, Path, Plan, Reason, devices
from fusestep._runtime import device_support, kernel_check, pytorch_step
from fusestep._runtime.distributed.sharding import keep_this_ranks_parts
from fusestep._runtime.groups import Groups, name_at, params_of
from fusestep._runtime.planning import plan_alone, plan_step, revise
from fusestep._runtime.program import DEVICE_REASONS, Arguments
from fusestep._runtime.routing import Route, route_of
from fusestep._runtime.state.allocation import slots_to_make, with_state
from fusestep._runtime.validation import entry_error, index_error
from fusestep.optim._base import Base
from fusestep.optim._offload import seen_from_host

_FLAGS = {Path.FOREACH: "fused=False", Path.LOOP: "foreach=False", Path.DIFFERENTIABLE: "differentiable=True"}


def explain(optimizer: torch.optim.Optimizer) -> str:
    """Returns a line for each parameter: the path of its next step, and the reason where that is not a kernel.

    A line also names the state that stays wider than `state_bits`.

    Nothing is changed. Gradients have a say in the path, so call it after `backward()`.
    For a wrapper, such as Opacus's, the lines are those of the optimizers inside it. Another package's optimizer gets
    one line, which names the operation and the place in its code that keep its step from being recorded.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but is {torch.typename(optimizer)}")
    return "\n\n".join(map(_explain, stepping_optimizers(optimizer)))


def _explain(optimizer: Any) -> str:
    title = type(optimizer).__name__
    if isinstance(optimizer, Recorded):
        count, refusal = sum(param.requires_grad for param in params_of(optimizer.param_groups)), foresee(optimizer)
        if refusal:
            return f"{title}: 0 of {count} parameters take kernels: {why_no_kernels(optimizer, refusal)}"
        return f"{title}: {count} of {count} parameters take kernels, from a recording of its own step"
    if not isinstance(optimizer, Base):
        return f"{title} runs its own step: {why_no_kernels(optimizer)}"

    groups = optimizer.param_groups
    stepped = [index for index, group in enumerate(groups) if optimizer._rule.of(group) is not IDLE]
    names = [name_at(at, groups, index) for index in stepped for at in range(len(groups[index]["params"]))]
    with seen_from_host(optimizer, has_values=False):
        plan, known = _foreseen_plan(optimizer)
    fallback = {entry.position for entry in plan.flagged()}
    lines, real = [], set(map(id, params_of(groups)))
    for name, entry in zip(names, plan.entries(), strict=True):
        path, reasons = known.get(entry.position) or _path(entry, groups, entry.position in fallback, len(fallback) > 1)
        waits = entry.grad is ... and entry.position not in known
        method = optimizer._method_of(groups[entry.group])
        where = "on the host" if id(entry.param) not in real else None
        when = "once it has a gradient" if waits else None
        wide = [] if entry.position in known else _wider_than_asked(entry.specialization)
        notes = "; ".join(filter(None, [method, where, when, *reasons, *wide]))
        lines.append((name.removeprefix("parameter ").strip("'"), _describe(entry.param), path, notes))
    on_kernels = sum(line[2] == "kernel" for line in lines)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(["", *map(str.ljust, line, widths)]).rstrip() for line in lines]
    return "\n".join([f"{title}: {on_kernels} of {len(lines)} parameters take kernels", *table])


def _foreseen_plan(optimizer: Base) -> tuple[Plan, dict[int, tuple[str, list[str]]]]:
    """Returns the step's plan, with `...` for each tensor that backward() or the step has yet to make.

    Beside it are the lines of the parameters that the step would leave out or refuse, by their position.
    """
    groups, states, counters = optimizer.param_groups, optimizer.state, optimizer._hidden.counters
    plan = plan_step(optimizer._rule, groups, states, optimizer._step_options, includes_all=True, counters=counters)
    keep_this_ranks_parts(plan, plan.flagged())
    known = {}
    changes: list[tuple[int, list[Any], Any]] = []
    for entry in plan.flagged():
        has_gradient = entry.grad is not None
        if not (has_gradient or entry.param.requires_grad):
            known[entry.position] = "none", ["it is frozen"]
        elif (
            error := (entry_error(entry, groups[entry.group]) or index_error(entry.grad))
            if has_gradient
            else entry.error
        ):
            known[entry.position] = "error", [error]
        wanted = {} if entry.position in known else slots_to_make(entry, groups[entry.group], states, counters)
        made = {slot.key: ... for slot in wanted}
        tensors = [... if entry.position in known or x is None else x for x in with_state(entry, made)]
        changes.append((entry.position, tensors, None))
    revise(plan, changes)
    return plan, known


def _path(entry: Entry, groups: Groups, is_fallback: bool, has_neighbours: bool) -> tuple[str, list[str]]:
    """Returns an entry's path, and the reasons for it."""
    failure = None if is_fallback else kernel_check.failure_of(entry)
    if not (is_fallback or failure):
        return "kernel", []
    route = route_of(entry, Arguments(groups=groups), has_neighbours)
    if route is Route.ALONE:
        alone = plan_alone(entry, entry.tensors)
        path, reasons = _path(alone.entries()[0], (), bool(alone.flagged_count), False)
        return path, [*reasons, "by itself, as it shares a range of memory with another tensor of the step"]
    reasons = [_FLAGS[entry.path]] if entry.path in _FLAGS else []
    if entry.reasons and not (reasons and not entry.reasons & ~DEVICE_REASONS):
        reasons.append(_reason(entry))
    elif not reasons:
        reasons.append(failure or device_support.unsupported_reason(0) or "a tracer is recording")
    if route is Route.PYTORCH:
        return "PyTorch's" + " fused" * (pytorch_step.form_of(entry, groups[entry.group]) == "fused"), reasons
    return route.name.lower() if route in (Route.SPARSE, Route.FOREACH) else "loop", reasons


def _wider_than_asked(specialization: Specialization) -> list[str]:
    """Names the state that the rule needs in more bits than `state_bits` asks for."""
    if not (asked := specialization.codecs.state_bits):
        return []
    dtypes = {key: codec.dtype for key, codec in specialization.encoding.state.items()}
    return [
        f"{key!r} needs more than {asked} bits"
        for key, slot in specialization.declared.items()
        if isinstance(slot, PerElement) and not ((dtype := dtypes.get(key)) and 8 * dtype.itemsize <= asked)
    ]


def _describe(param: Tensor) -> str:
    shape = "uninitialised" if torch.nn.parameter.is_lazy(param) else list(param.shape)
    return f"{str(param.dtype).removeprefix('torch.')} {shape}"


def _reason(entry: Entry) -> str:
    roles = ["it", "its gradient", *(f"its state {key!r}" for key in entry.specialization.slots)]
    tensors = {role: tensor for role, tensor in zip(roles, entry.tensors, strict=True) if isinstance(tensor, Tensor)}
    for role, tensor in tensors.items():
        if type(tensor) not in PLAIN_TYPES:
            return f"{role} is a tensor subclass, {type(tensor).__name__}"
        if tensor.is_sparse:
            return f"{role} is sparse"
        if (number := devices.number_of(tensor)) and (reason := device_support.unsupported_reason(number)):
            return f"{role} is on {tensor.device}, and {reason}"
        if not (tensor.is_cpu or number):
            return f"{role} is on {tensor.device}, and kernels run on CPUs, CUDA and ROCm"
        if tensor.is_conj() or tensor.is_neg():
            return f"{role} is a lazily {'conjugated' if tensor.is_conj() else 'negated'} view"
    if entry.reasons & Reason.OVERLAP:
        return "it, its gradient and its state are not separate in memory"
    if entry.reasons & Reason.LAYOUT:
        param = tensors["it"]
        for role, tensor in tensors.items():
            if tensor.shape == param.shape and tensor.stride() != param.stride():
                return f"{role} has strides {tensor.stride()}, but the parameter has {param.stride()}"
        return f"its strides {param.stride()} leave gaps in memory"
    return "a kernel cannot read " + ", ".join(f"{role} ({tensor.dtype})" for role, tensor in tensors.items())
