"""Hands entries to the PyTorch optimizer that a rule stands in for, on a device where no kernel takes them.

There, nothing made of PyTorch's operations does less work than PyTorch's own step, and only that has a fused operation.
Validation, state, the norm and the decision to skip stay with fusestep's step.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import runs_within
from fusestep._backends.counters import counts
from fusestep._compiler.ir import Domain
from fusestep._compiler.passes.precision import AS_IN_PYTORCH
from fusestep._compiler.passes.scaling import TINY, Pass, Statistics, clip_factor, reciprocal
from fusestep._native import Entry, Number, Path, Reason
from fusestep._runtime.device_support import suits_foreach
from fusestep._runtime.program import DEVICE_REASONS, Batch, Stage, grouped
from fusestep._torch_internals.stepping import has_capturable_step, has_fused_step, step_as
from fusestep._torch_internals.tensors import foreach_operation, has_no_values, increment_versions

Form = Literal["fused", "capturable", "plain"]

_COPIED_ELEMENTS = 1 << 26  # at most, of scaled gradients. One launch of PyTorch's covers fewer


def form_of(entry: Entry, group: Mapping[str, Any]) -> Form | None:
    """Returns which form of PyTorch's step takes a flagged entry, or None if fusestep's operations do."""
    reasons, specialization, tensors = entry.reasons, entry.specialization, entry.tensors
    is_opaque = reasons == Reason.OPAQUE and not (tensors[0].is_cpu or tensors[0].is_cuda)  # on MPS, say
    if not (is_opaque or (reasons & Reason.NO_KERNEL and not reasons & ~DEVICE_REASONS)):
        return None
    kind = specialization.rule.pytorch_class(group)
    is_usual = entry.graph is specialization.graph and specialization.codecs is AS_IN_PYTORCH
    if kind is None or not is_usual or entry.path is Path.DIFFERENTIABLE:
        return None

    param, dtype = tensors[0], tensors[0].dtype
    # PyTorch would take sums over one shard or in 16 bits, and it reads their values.
    if entry.graph.needs_schedule and (param is not entry.param or dtype.itemsize < 4 or has_no_values(param)):
        return None
    are_on_host, can_fuse = set(), not dtype.is_complex  # for each step count and tensor lr
    for operand, tensor in zip(entry.graph.operands, tensors, strict=True):
        if tensor is ...:  # it will be made to suit
            continue
        if is_opaque and not _is_ordinary(tensor):
            return None
        if operand.domain is Domain.TENSOR:
            are_on_host.add(tensor.is_cpu)
            can_fuse = can_fuse and tensor.dtype is torch.float32 and tensor.is_cpu == param.is_cpu
        elif tensor.dtype is not dtype:
            return None
        elif is_opaque:
            can_fuse = can_fuse and tensor.stride() == param.stride() and _is_dense(tensor)
    if (names := _tensor_scalars(entry)) == ["lr"]:
        are_on_host.add(False)
    elif names:
        return None

    if can_fuse and group.get("fused") and has_fused_step(kind, param.device.type):
        return "fused"
    if group.get("fused") and not specialization.rule.pytorch_class({**group, "fused": None}):
        return None
    if False not in are_on_host:
        return "plain"
    return "capturable" if True not in are_on_host and has_capturable_step(kind, param.device.type) else None


def may_fuse(entry: Entry, group: Mapping[str, Any]) -> bool:
    """Returns whether an entry's group, codecs and device allow PyTorch's fused step, whatever its state is like."""
    specialization, param = entry.specialization, entry.param
    kind = specialization.rule.pytorch_class(group) if group.get("fused") else None
    is_usual = kind is not None and specialization.codecs is AS_IN_PYTORCH and not param.is_complex()
    return bool(is_usual and has_fused_step(kind, param.device.type))


def takes(entry: Entry, group: Mapping[str, Any], passes: int) -> bool:
    """Returns whether PyTorch's step takes a flagged entry, with these passes around it."""
    form = form_of(entry, group) if entry.reasons & (Reason.NO_KERNEL | Reason.OPAQUE) else None
    return form is not None and (not passes & Pass.SKIP or _obeys_scalers(form, entry.local))


def build(batch: Batch) -> Iterator[Stage]:
    """Yields a call of PyTorch's step for each group, device, dtype and form."""
    passes, shared, groups = batch.arguments
    calls = grouped(batch.entries, lambda e: (form_of(e, groups[e.group]), e.group, e.local.device, e.local.dtype))
    for (form, index, _, _), entries in calls.items():
        yield Stage(partial(_run, form, groups[index], passes, shared, entries))


def _obeys_scalers(form: Form, param: Tensor) -> bool:
    """Returns whether the step takes a loss scale and a skip flag that stay on the device."""
    return form == "fused" and not param.is_mps


def _run(form: Any, group: Mapping[str, Any], passes: int, shared: tuple[Number, ...], entries: list[Entry]) -> None:
    """Steps entries of one group, device and dtype."""
    first, statistics = entries[0], Statistics(*shared)
    rule, keys, sample = first.specialization.rule, first.specialization.slots, first.local
    foreach = {Path.FOREACH: True, Path.LOOP: False}.get(
        first.path, None if group.get("fused") else group.get("foreach")
    )
    options = {**group, "fused": form == "fused" or None, "foreach": foreach, "capturable": form == "capturable"}
    options |= _hyperparameters(first, group) | {"differentiable": False}
    scaling = {"found_inf": statistics.skips()} if passes & Pass.SKIP else {}
    if passes & (Pass.STORE_UNSCALED | Pass.CLIP) == Pass.STORE_UNSCALED and _obeys_scalers(form, sample):
        scaling["grad_scale"], passes = statistics.scale, 0
    scaling = {name: _as_float32(value, sample.device) for name, value in scaling.items()}
    factors = [_as_factor_of(factor, sample) for factor in _factors(passes, statistics)]

    runs = runs_within([entry.local.numel() for entry in entries], _COPIED_ELEMENTS) if factors else [slice(None)]
    for batch in (entries[run] for run in runs):
        grads = [entry.grad for entry in batch]
        with torch.no_grad():
            for factor in factors:  # into copies, since clipping leaves `p.grad` as it is
                grads = foreach_operation("mul")(grads, factor)
        params = [_with_gradient(entry.local, grad) for entry, grad in zip(batch, grads, strict=True)]
        states = [dict(zip(keys, entry.state, strict=True)) for entry in batch]
        step_as(rule.pytorch_class(group), options | {"params": params}, states, scaling)
        if form == "fused":  # PyTorch's fused operations do not count their writes
            increment_versions(params)
    counts["pytorch"] += len(entries)


def _is_ordinary(tensor: Tensor) -> bool:
    return suits_foreach(tensor) and tensor.layout is torch.strided and not tensor.is_conj()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _tensor_scalars(entry: Entry) -> list[str]:
    if set(map(type, entry.scalars)) == {float}:
        return []
    return [name for name, value in zip(entry.graph.scalars, entry.scalars, strict=True) if isinstance(value, Tensor)]


def _as_float32(value: Number, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, torch.float32)
    return torch.full((), value, dtype=torch.float32, device=device)


def _hyperparameters(entry: Entry, group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those that are missing or are no plain numbers, as the step has read them."""
    scalars = dict(zip(entry.graph.scalars, entry.scalars, strict=True))
    return {
        parameter.name: parameter.value_from(scalars)
        for parameter in entry.specialization.rule.hyperparameters
        if type(group.get(parameter.name)) not in (bool, int, float) or parameter.is_flag
    }


def _factors(passes: int, statistics: Statistics) -> list[Number]:
    """Returns what the gradients are multiplied by, in turn."""
    factors = [reciprocal(statistics.scale)] if passes & Pass.UNSCALE else []
    if passes & Pass.CLIP:
        factor = clip_factor(statistics.max_norm, statistics.unscaled_norm())
        if passes & Pass.SPLIT_FACTOR:
            factors.append(TINY ** ((factor < TINY) * 1.0))
            factor = factor / factors[-1]
        factors.append(factor)
    return factors


def _as_factor_of(factor: Number, tensor: Tensor) -> Number:
    """Gives it the tensor's dtype, or PyTorch would launch once for each tensor. float16 lacks the range."""
    if not isinstance(factor, Tensor):
        return factor
    dtype = tensor.dtype.to_real()
    return factor.to(torch.float32 if dtype is torch.float16 else dtype).to(tensor.device)


def _with_gradient(param: Tensor, grad: Tensor) -> Tensor:
    """Returns the parameter, or an alias of it, whose `.grad` this is."""
    if not (param.is_leaf and param.grad is grad):
        param = param.detach()
        param.grad = grad
    return param
