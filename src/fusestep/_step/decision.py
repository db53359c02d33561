"""Measures a step's gradients, and decides how to scale them and whether to skip.

A value that is on a device stays there: it reaches the update as a tensor.
"""

import math
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from fusestep._host import Batch, Number, Path, Table
from fusestep._routing.norms import Norm, any_norm, kernel_norm
from fusestep._step.checks import Groups, name_of
from fusestep._step.numbers import clip_factor, read_norm, read_number, read_order, read_scalar
from fusestep._step.variant import Decision, Mode
from fusestep._torch_internals import has_no_values

Nonfinite = Literal["propagate", "skip", "raise"]
_POLICIES = get_args(Nonfinite)

FIND_INF: Final = object()
"""In place of `found_inf`: the step is to look for infinities itself, and to skip if there are any."""

_GRAD_COLUMN = 1
_IMMUTABLE = (float, type(None), int)


class Request(NamedTuple):
    """What is asked of a step beyond its rule."""

    max_norm: float = math.inf
    order: float = 2.0
    nonfinite: Nonfinite = "propagate"
    measures: bool = False
    given_norm: Norm | None = None
    scale: Number | None = None
    found_inf: Number = False
    finds_inf: bool = False
    mode: int = 0


class Outcome(NamedTuple):
    norm: Norm | None = None
    skipped: Number = False


PLAIN, NOTHING_TO_TELL, AS_IS = Request(), Outcome(), Decision()


def read_request(
    max_grad_norm: Any = None,
    norm_type: Any = 2.0,
    nonfinite: Any = "propagate",
    grad_norm: Any = None,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> Request:
    """Checks the arguments, which are named as the user knows them."""
    is_usual = grad_norm is grad_scale is found_inf is None and type(nonfinite) is str
    if is_usual and type(max_grad_norm) in _IMMUTABLE and type(norm_type) in _IMMUTABLE:
        return _remembered_request(max_grad_norm, norm_type, nonfinite)
    return _request(max_grad_norm, norm_type, nonfinite, grad_norm, grad_scale, found_inf)


def _request(
    max_grad_norm: Any,
    norm_type: Any,
    nonfinite: Any,
    grad_norm: Any = None,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> Request:
    order = read_order(norm_type)
    if nonfinite not in _POLICIES:
        raise ValueError(f"nonfinite must be 'propagate', 'skip' or 'raise', but is {nonfinite!r}")
    max_norm, mode, given_norm, scale = math.inf, 0, None, None
    if max_grad_norm is not None:
        max_norm = read_number("max_grad_norm", max_grad_norm)
        if not max_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, but is {max_grad_norm!r}: None turns clipping off")
        mode = Mode.CLIP if max_norm < math.inf else 0
    if grad_norm is not None:
        given_norm = read_norm("grad_norm", grad_norm)
    if grad_scale is not None:
        scale = read_scalar("grad_scale", grad_scale)
        mode |= Mode.UNSCALE | Mode.STORE_UNSCALED
    finds_inf = found_inf is FIND_INF
    if finds_inf or (found_inf is not None and given_norm):  # under a scaler, an overflow is routine
        nonfinite = "skip"
    found = False if found_inf is None or finds_inf else read_scalar("found_inf", found_inf) != 0
    measures = max_grad_norm is not None or nonfinite != "propagate"
    if not (measures or given_norm or mode) and found is False:
        return PLAIN
    return Request(max_norm, order, nonfinite, measures, given_norm, scale, found, finds_inf, mode)


_remembered_request = lru_cache(_request)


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
