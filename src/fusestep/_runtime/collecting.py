"""Turns an optimizer's groups into batches. A batch's origin is its variant, and the index of its group."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from fusestep._native import Batch, gather, gather_groups
from fusestep._runtime import has_gpu_kernels
from fusestep._runtime.checks import Groups, name_at, name_of
from fusestep._runtime.kernels import verdicts
from fusestep._runtime.options import packed
from fusestep._runtime.request import PLAIN, Request
from fusestep._runtime.rule import Rule, Settings
from fusestep._runtime.storage import AS_IN_PYTORCH, Precision, Storage, storage_fault, storage_of
from fusestep._runtime.upkeep import States
from fusestep._runtime.variant import Mode

Chosen = Iterable[tuple[int, Sequence[Tensor]]]  # some groups' indices, each with some of its parameters


def likely_mode(request: Request, groups: Groups) -> int:
    """The mode to collect in, going by the first parameter. A wrong guess costs a second survey."""
    if request is not PLAIN and verdicts:
        for group in groups:
            for param in group["params"]:
                return request.mode | Mode.DEFERRED * (isinstance(param, Tensor) and has_gpu_kernels(param))
    return request.mode


def collect(
    rule: Rule, groups: Groups, states: States, mode: int, precision: Precision, chosen: Chosen | None = None
) -> list[Batch]:
    """The parameters that have a gradient: a batch for each group, and for each way of storing them.

    Without a precision or a choice, neighbouring groups may share a batch, which then has `row_numbers`.
    """
    if precision is None and chosen is None:
        return gather_groups(groups, states, rule.readers.get(mode) or _new_reader(rule, mode))

    batches: list[Batch] = []
    cursor = 0
    for index, params in enumerate([group["params"] for group in groups]) if chosen is None else chosen:
        variant, numbers, path = settings_of(rule, groups[index], index)
        for storage, alike in (
            _by_storage(precision, params, groups, index) if precision is not None else [(AS_IN_PYTORCH, params)]
        ):
            own = variant.stored_in(storage)
            columns, cursor = gather(alike, own.state_keys, states, cursor)
            batches.append(Batch(own[mode], numbers, columns, path, (own, index)))
    return batches


def _new_reader(rule: Rule, mode: int) -> Any:
    def learn(group: Mapping[str, Any], index: int) -> Any:
        variant, numbers, path = settings_of(rule, group, index)
        return (variant[mode], variant.state_keys, path, variant), numbers

    return rule.readers.setdefault(mode, (*packed(rule.options), {}, learn, Batch))


def apart(rule: Rule, groups: Groups, states: States, mode: int, batches: list[Batch]) -> list[Batch]:
    """The same rows, with no batch shared among groups: for all but a step that kernels alone take."""
    if all(batch.row_numbers is None for batch in batches):
        return batches
    return collect(rule, groups, states, mode, None, enumerate(group["params"] for group in groups))


def settings_of(rule: Rule, group: Mapping[str, Any], index: int) -> Settings:
    try:
        return rule.settings(group)
    except (TypeError, ValueError, RuntimeError) as error:
        raise type(error)(f"in parameter group {index}, {error}") from None


def checked_settings(rule: Rule, groups: Groups, precision: Precision) -> list[Settings]:
    """Ahead of a step: raises for bad options too, and for parameters that could not be stored so."""
    check_storage(precision, groups)
    return [settings_of(rule, group, index) for index, group in enumerate(groups)]


def check_storage(precision: Precision, groups: Groups) -> None:
    for index, group in enumerate(groups if precision is not None else ()):
        for position, param in enumerate(group["params"]):
            if param.requires_grad and (fault := storage_fault(precision, param.dtype, group)):
                raise ValueError(f"cannot step {name_at(position, groups, index)}: {fault}")


def _by_storage(
    precision: Precision, params: Sequence[Tensor], groups: Groups, index: int
) -> Iterator[tuple[Storage, Sequence[Tensor]]]:
    dtypes = dict.fromkeys([param.dtype for param in params])
    for dtype in dtypes:
        alike = params if len(dtypes) == 1 else [param for param in params if param.dtype is dtype]
        if fault := storage_fault(precision, dtype, groups[index]):
            if culprits := [param for param in alike if param.grad is not None]:
                raise RuntimeError(f"cannot step {name_of(culprits[0], groups, index)}: {fault}")
        else:
            yield storage_of(precision, dtype), alike
