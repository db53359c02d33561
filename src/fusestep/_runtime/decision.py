"""Measures a step's gradients, and gathers the evidence by which to scale them and to skip.

A value that is on a device stays there.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep._native import Batch, Number, Path, Table
from fusestep._runtime.checks import Groups, name_among
from fusestep._runtime.distributed.ranks import Ranks
from fusestep._runtime.evidence import Evidence
from fusestep._runtime.norms import Norm, any_norm, kernel_norm, probe_of
from fusestep._runtime.request import Request
from fusestep._torch_internals import has_no_values

GRAD_COLUMN = 1
NO_EVIDENCE = Evidence()


class Outcome(NamedTuple):
    """What a user may ask about the last step is worked out only then."""

    evidence: Evidence = NO_EVIDENCE
    norm: Norm | None = None  # as it was measured or given

    def grad_norm(self) -> Tensor | None:
        if self.norm is None:
            return None
        value = self.evidence._replace(norm=self.norm.value).unscaled_norm()
        return (self.norm if value is self.norm.value else Norm(value, self.norm.dtype, self.norm.device)).as_tensor()

    def skipped(self) -> Tensor:
        skip = self.evidence.skip()
        return skip if isinstance(skip, Tensor) else torch.scalar_tensor(skip, dtype=torch.bool, device="cpu")


NOTHING_TO_TELL = Outcome()
OVERFLOWED = Outcome(Evidence(found_inf=1.0), Norm(math.inf))


def examine(request: Request, groups: Groups, batches: list[Batch], table: Table, ranks: Ranks | None) -> Outcome:
    """Writes nothing. The table is of the batches' local tensors."""
    max_norm, order, nonfinite, measures, norm, scale, found_inf, finds_inf, *_ = request
    probe: Number = 0.0
    norm_scale: Number = 1.0
    if norm is not None:
        probe = norm.value
        if finds_inf:  # the given norm need not cover all of these gradients
            measure = partial(_measure, table, batches, ranks)
            given, own = _together(probe, probe_of(measure(math.inf), math.inf, measure))
            probe = given * 0 + own
    elif measures:
        norm = _measure(table, batches, ranks, order)
        if nonfinite != "propagate":
            probe = probe_of(norm, order, partial(_measure, table, batches, ranks))
        if order != 0:  # order 0 counts, and a count has no scale
            norm_scale = scale
    if nonfinite == "raise" and is_set(Evidence(probe=probe).skip()) and not is_set(found_inf):
        raise RuntimeError(
            f"{_culprit(groups, batches, table, request)}; the step changed nothing"
        )  # an overflow is no error

    probe = probe if nonfinite == "skip" else 0.0
    numbers = scale, found_inf, probe, max_norm, 0.0 if norm is None else norm.value, norm_scale
    return Outcome(Evidence._make(_together(*numbers) if Tensor in map(type, numbers) else numbers), norm)


def _gradients(batches: list[Batch], local: list[Batch]) -> tuple[list[Tensor], list[Tensor]]:
    """Parameters, and this rank's part of their gradients. A parameter that is listed twice counts once."""
    rows = (zip(a.columns[0], b.columns[GRAD_COLUMN], strict=True) for a, b in zip(batches, local, strict=True))
    unique = {id(pair[0]): pair for pairs in rows for pair in pairs}.values()
    return [param for param, _ in unique], [grad for _, grad in unique]


def gradient_path(batches: list[Batch]) -> Path:
    """Work on all gradients at once takes the fastest path that any group allows, and is hidden from autograd."""
    return min([Path.LOOP, *(batch.path for batch in batches)])


def is_set(flag: Number) -> bool:
    """Waits for the flag. Where tensors have no values, none is non-finite."""
    return not (isinstance(flag, Tensor) and has_no_values(flag)) and bool(flag)


def _measure(table: Table, batches: list[Batch], ranks: Ranks | None, order: float) -> Norm:
    if ranks:
        path = gradient_path(batches)
        return ranks.norm(
            lambda: _gradients(batches, table.batches), partial(_measure, table, batches, None), order, path
        )
    return kernel_norm(table, GRAD_COLUMN, order) or any_norm(
        _gradients(batches, table.batches)[1], order, gradient_path(batches)
    )


def _together(*numbers: Number) -> list[Number]:
    """With all tensors on the last one's device."""
    tensors = [number for number in numbers if isinstance(number, Tensor)]
    return [number.to(tensors[-1].device) if isinstance(number, Tensor) else number for number in numbers]


def _culprit(groups: Groups, batches: list[Batch], table: Table, request: Request) -> str:
    for batch, local in zip(batches, table.batches, strict=True):
        for param, grad in zip(batch.columns[0], local.columns[GRAD_COLUMN], strict=True):
            largest = float(any_norm([grad], math.inf, batch.path).value)
            if not math.isfinite(largest):
                found = "a NaN" if math.isnan(largest) else "an infinity"
                return f"the gradient of {name_among(param, groups)} is non-finite: it holds {found}"
    if request.given_norm is None:
        return "a gradient on another rank is non-finite"
    return "the given grad_norm is non-finite, though this optimizer's own gradients are finite"
