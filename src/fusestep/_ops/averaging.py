"""A moving average of a model's weights."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from fusestep._backends.dtypes import SIXTEEN_BITS
from fusestep._compiler.frontend.values import Value
from fusestep._native import CODES, FLOAT_DTYPES, PLAIN_TYPES, Number, Path, Plan, Reason
from fusestep._ops.foreach import Operation, listed
from fusestep._ops.modules import named_tensors, tensors_of
from fusestep._ops.rounding import next_count, rounded_at_random
from fusestep._runtime import execution
from fusestep._runtime.arguments import read_scalar
from fusestep._runtime.distributed.shards import pairing_error
from fusestep._runtime.planning import kind_of
from fusestep._runtime.program import Stage
from fusestep._runtime.tensor_checks import element_error, write_error
from fusestep._torch_internals.modes import uncompiled

Model = Module | Iterable[Tensor]

# Unlike `_native.HAS_16_BITS`, this includes complex32.
_HAS_16_BITS = sum(1 << CODES[dtype] for dtype in FLOAT_DTYPES if dtype.to_real() in SIXTEEN_BITS)


def _toward(average: Value, model: Value, weight: Value, count: Value | None = None) -> Value:
    moved = average.lerp(model, weight)
    if count is not None and (dtype := average.tracer.kind.dtype) in SIXTEEN_BITS:
        moved = rounded_at_random(moved, dtype, count)
    # Arithmetic would turn a mask's -inf into NaN, and keep a NaN that is to be overwritten.
    return model.where((average == model) | (weight == 1), moved)


_TOWARD = Operation(_toward)


def _plan(averages: list[Tensor], sources: list[Tensor], share: Number) -> Plan:
    """Plans without `count` first. With it each tensor's dtype is read in Python, which only 16-bit ones need."""
    plan = _TOWARD.plan(averages, sources, share)
    others = [entry.local for entry in plan.flagged()]
    if plan.gradient_dtypes & _HAS_16_BITS or any(kind_of(tensor).dtype in SIXTEEN_BITS for tensor in others):
        return _TOWARD.plan(averages, sources, share, next_count())
    return plan


@uncompiled
def ema_update_(average: Model, model: Model, weight: float | Tensor) -> None:
    """Moves a copy of a model toward the model, in place: `average += weight * (model - average)`.

    Args:
        average: a module, or its tensors. They may have another dtype or device than the model's. In 16 bits they
            are rounded up or down at random, so that small changes add up.
        model: a module, or its tensors in the same order. A module's buffers count too. Those of integers are copied.
        weight: the model's share, from 0 to 1: one minus the decay, or a target network's tau.
    """
    share = _read_weight(weight)
    averages, outline = _tensors_of("average", average)
    sources, source_outline = _tensors_of("model", model)
    if isinstance(average, Module) and isinstance(model, Module) and outline != source_outline:
        names, named = named_tensors(average), named_tensors(model)
        if names.keys() == named.keys():  # pruning, say, changes the order of a module's parameters
            sources = [named[name] for name in names]
    if len(averages) != len(sources):
        raise ValueError(f"average has {len(averages)} tensors, but model has {len(sources)}")
    plan = _plan(averages, sources, share)
    others: dict[object, tuple[Tensor, Tensor]] = {}
    for entry in plan.flagged():
        position, reasons = entry.position, entry.reasons
        pair = averages[position], sources[position]
        if error := _pair_error(*pair, reasons):
            name = repr(list(named_tensors(average))[position]) if isinstance(average, Module) else f"tensor {position}"
            raise RuntimeError(f"cannot average {name}: {error}")
        others.setdefault(_memory_of(pair[0]) if reasons & Reason.OVERLAP else position, pair)
    then = [Stage(partial(_update_others, others.values(), share))] if others else []
    execution.run(plan, left_out={entry.position for entry in plan.flagged()}, then=then)


@torch.no_grad()
def _update_others(pairs: Iterable[tuple[Tensor, Tensor]], share: Number) -> None:
    averages, sources = [], []
    for average, source in pairs:
        if not _is_inexact(average):
            average.copy_(source)
        elif average.device != source.device:  # one at a time, so that there is no second copy of the model
            execution.run(_plan([average], [source.to(average.device)], share))
        elif _memory_of(average) != _memory_of(source) or average.stride() != source.stride():
            averages.append(average)
            sources.append(source)
    if averages:
        execution.run(_plan(averages, sources, share))


def _read_weight(weight: float | Tensor) -> Number:
    if isinstance(weight, Tensor) and not weight.is_floating_point():
        raise TypeError(
            f"weight must be a real number, but is a tensor of {weight.dtype}. For an AveragedModel, write "
            "`multi_avg_fn=lambda average, model, count: ema_update_(average, model, 0.001)`"
        )
    share = read_scalar("weight", weight)
    if isinstance(share, float) and not 0 <= share <= 1:
        raise ValueError(f"weight must be from 0 to 1, but is {share}")
    return share


def _tensors_of(name: str, model: Model) -> tuple[list[Tensor], object]:
    if isinstance(model, Module):
        return tensors_of(model)
    if not isinstance(model, Iterable):
        raise TypeError(f"{name} must be a module or a list of tensors, but is {torch.typename(model)}")
    return [model] if isinstance(model, Tensor) else listed(name, model), None


def _pair_error(average: Tensor, source: Tensor, reasons: int) -> str | None:
    for role, tensor in (("the average's", average), ("the model's", source)):
        if not isinstance(tensor, Tensor):
            return f"{role} must be a tensor, but is {type(tensor).__name__}"
        if _is_inexact(tensor) and (error := element_error(tensor, tensor, reasons)):
            return f"{role} {error}"
    if error := pairing_error(average, source):
        return f"the average's and the model's {error}"
    if average.shape != source.shape:
        return f"the average's has shape {tuple(average.shape)}, but the model's has {tuple(source.shape)}"
    if (average.is_floating_point(), average.is_complex()) != (source.is_floating_point(), source.is_complex()):
        return f"the average's is {average.dtype}, but the model's is {source.dtype}"
    if source.is_meta and not average.is_meta:
        return "the model's is on meta, and has no values"
    return (error := write_error(average, Path.KERNEL)) and f"the average's {error}"


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _memory_of(tensor: Tensor) -> object:
    """Equal for the several names that a tied weight has in a `state_dict`, and for its transpose."""
    if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided or tensor.is_meta:
        return "object", id(tensor)
    return tensor.data_ptr(), tensor.dtype, *sorted(zip(tensor.stride(), tensor.shape, strict=True))
