"""Measures a step's gradients, and decides how to scale them and whether to skip.

A value that is on a device stays there: it reaches the update as a tensor.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep._host import Batch, Number, Path, Table
from fusestep._routing.norms import Norm, any_norm, kernel_norm
from fusestep._step.checks import Groups, name_of
from fusestep._step.numbers import clip_factor
from fusestep._step.request import Request
from fusestep._step.variant import Decision, Mode
from fusestep._torch_internals import has_no_values

_GRAD_COLUMN = 1


class Outcome(NamedTuple):
    norm: Norm | None = None
    skipped: Number = False


NOTHING_TO_TELL, AS_IS = Outcome(), Decision()


def decide(request: Request, groups: Groups, table: Table) -> tuple[Decision, Norm | None]:
    """Returns the unscaled norm too, if there is one. Writes nothing."""
    max_norm, order, nonfinite, measures, norm, scale, skip, finds_inf, mode = request
    inverse_scale = 1.0 if scale is None else _inverse(scale)
    fault: Number = False
    if norm is not None:
        fault = _is_nonfinite(norm.value)
        if finds_inf:  # the given norm need not cover all of these gradients
            fault = _either(fault, _is_nonfinite(_measure(table, math.inf).value))
    elif measures:
        norm = _measure(table, order)
        if nonfinite != "propagate":
            fault = _has_nonfinite(table, norm, order)
        if scale is not None and order != 0:  # order 0 counts, and a count has no scale
            norm = norm._replace(value=norm.value * _beside(inverse_scale, norm.value))

    if nonfinite == "skip":
        skip = _either(skip, fault)
    elif nonfinite == "raise" and is_set(fault) and not is_set(skip):  # a scaler's overflow is no error
        raise RuntimeError(f"{_culprit(groups, table.batches)}; the step changed nothing")
    factor = clip_factor(max_norm, norm.value) if norm is not None and mode & Mode.CLIP else 1.0
    return Decision(inverse_scale, factor, skip), norm


def _gradients(batches: list[Batch]) -> list[Tensor]:
    """A parameter that is listed twice counts once."""
    pairs = (zip(map(id, batch.columns[0]), batch.columns[_GRAD_COLUMN], strict=True) for batch in batches)
    return list({param: grad for rows in pairs for param, grad in rows}.values())


def gradient_path(batches: list[Batch]) -> Path:
    """Work on all gradients at once takes the fastest path that any group allows, and is hidden from autograd."""
    return min([Path.LOOP, *(batch.path for batch in batches)])


def is_set(flag: Number) -> bool:
    """Waits for the flag. Where tensors have no values, none is non-finite."""
    return not (isinstance(flag, Tensor) and has_no_values(flag)) and bool(flag)


def _measure(table: Table, order: float) -> Norm:
    batches = table.batches
    return kernel_norm(table, _GRAD_COLUMN, order) or any_norm(_gradients(batches), order, gradient_path(batches))


def _has_nonfinite(table: Table, norm: Norm, order: float) -> Number:
    """The norm nearly always tells. Where finite gradients could overflow it, their largest magnitude does."""
    seems_so = _is_nonfinite(norm.value)
    cannot_overflow = order == math.inf or (order >= 1 and norm.dtype is torch.float32)
    if cannot_overflow or (order > 0 and seems_so is False):
        return seems_so
    return _is_nonfinite(_measure(table, math.inf).value)


def _is_nonfinite(value: Number) -> Number:
    return ~value.isfinite() if isinstance(value, Tensor) else not math.isfinite(value)


def _inverse(scale: Number) -> Number:
    # A scale that has backed off to 0 is no error in PyTorch either.
    return 1 / scale if isinstance(scale, Tensor) or scale else math.inf


def _beside(value: Number, other: Number) -> Number:
    return value.to(other.device) if isinstance(value, Tensor) and isinstance(other, Tensor) else value


def _either(first: Number, second: Number) -> Number:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.logical_or(first, second.to(first.device))
    known, other = (second, first) if isinstance(first, Tensor) else (first, second)
    return known or other


def _culprit(groups: Groups, batches: list[Batch]) -> str:
    for index, batch in enumerate(batches):
        for param, grad in zip(batch.columns[0], batch.columns[_GRAD_COLUMN], strict=True):
            largest = float(any_norm([grad], math.inf, batch.path).value)
            if not math.isfinite(largest):
                found = "a NaN" if math.isnan(largest) else "an infinity"
                return f"the gradient of {name_of(param, groups, index)} is non-finite: it holds {found}"
    return "the given grad_norm is non-finite, though this optimizer's own gradients are finite"
