"""Makes plans: of an optimizer's groups, of parameters' gradients, or of lists of tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, get_args

import torch
from torch import Tensor

from fusestep._compiler.frontend.hyperparameters import Reads
from fusestep._compiler.frontend.rule import Rule, cached_in_rule
from fusestep._compiler.frontend.shapes import TensorKind
from fusestep._compiler.frontend.values import sign_of
from fusestep._compiler.ir import CACHE_SIZE, GRAD, Domain, Graph, Role
from fusestep._compiler.ir.properties import keeps_rows_apart
from fusestep._compiler.passes.precision import Precision, check_precision, codecs_of, precision_error
from fusestep._compiler.passes.scaling import Pass
from fusestep._compiler.passes.state_bits import StateBits, check_state_bits
from fusestep._compiler.specialization import Specialization, check_lazy, needs_kind, specialize
from fusestep._native import (
    _C,
    CODES,
    FLOAT_DTYPES,
    PLAIN_TYPES,
    Entry,
    GroupReader,
    Limit,
    Number,
    Path,
    Plan,
    Signature,
    devices,
)
from fusestep._runtime import device_support
from fusestep._runtime.distributed.shards import any_sharded
from fusestep._runtime.groups import PATH_KEYS, Groups, name_at, path_of, read_scalars
from fusestep._torch_internals import is_recording

Settings = tuple[tuple[Number, ...], Path, Callable[[Any], Signature]]
"""A group's scalar arguments, its path, and the function that gives each of its parameters a signature."""


def plan_step(
    rule: Rule,
    groups: Groups,
    states: Mapping[Tensor, Any],
    options: Mapping[str, Any],
    passes: int = 0,
    chosen: Mapping[int, Sequence[Tensor]] | None = None,
    includes_all: bool = False,
) -> Plan:
    """Plans a step of the parameters that have a gradient, or with `includes_all` of every one.

    `options` are the optimizer's step options. `chosen` limits the plan to some parameters, by their group's index.
    """
    allowed, writes_gradients = 0 if is_recording() else device_support.allowed, passes & Pass.STORE_UNSCALED != 0
    rule.forget_stale_traces()
    reader = _reader(rule, options["precision"], options["state_bits"], options["lazy"])
    plan = _C.plan_groups(reader, groups, states, allowed, writes_gradients, chosen, includes_all)
    return plan if plan.measured_devices <= devices.HOST else _on_supported_devices(plan)


def plan_gradients(graph: Graph, params: Iterable[Tensor], path: Path) -> Plan:
    """Plans a graph of one operand over the gradients that exist."""
    plan = _C.plan_gradients(signature_of(graph), params, (), path, 0 if is_recording() else device_support.allowed)
    return plan if plan.measured_devices <= devices.HOST else _on_supported_devices(plan)


def plan_lists(
    signature: Signature | list[Signature],
    lists: list[list[Any]],
    scalars: tuple[Number, ...] | list[tuple[Number, ...]] = (),
    path: Path = Path.KERNEL,
    passes: int = 0,
) -> Plan:
    """Plans a graph over a list of tensors for each of its operands."""
    allowed = 0 if is_recording() else device_support.allowed
    plan = _C.plan_lists(signature, lists, scalars, path, allowed, passes & Pass.STORE_UNSCALED != 0)
    return plan if plan.measured_devices <= devices.HOST else _on_supported_devices(plan)


def plan_alone(entry: Entry, tensors: list[Any]) -> Plan:
    """Plans one entry's graph by itself, on these tensors."""
    return plan_lists(entry.signature, [[tensor] for tensor in tensors], entry.scalars, entry.path)


def revise(plan: Plan, changes: list[tuple[int, list[Any], Signature | None]]) -> None:
    """Gives the entries at some positions other tensors, and maybe another signature, and checks the plan again."""
    plan.revise(changes, 0 if is_recording() else device_support.allowed)
    _on_supported_devices(plan)


def _on_supported_devices(plan: Plan) -> Plan:
    """Probes each GPU that is new, and takes the kernels off those that fail."""
    reasons = [device_support.unsupported_reason(number) for number in devices.gpus_in(plan.measured_devices)]
    if any(reasons):
        plan.revise([], device_support.allowed)
    return plan


@lru_cache(CACHE_SIZE)
def signature_of(graph: Graph, measured: int = 0) -> Signature:
    """Returns what C needs to know of an operation's graph. Norms measure its operand at the position `measured`."""
    return _signature(graph, None, None, measured)


@cached_in_rule
def step_signature(rule: Rule, specialization: Specialization, graph: Graph, error: str | None = None) -> Signature:
    """Returns the same for one of a specialization's graphs. Norms measure its gradient."""
    gradient = graph.positions[GRAD.name]
    stays_in_rows = specialization.is_lazy or specialization.ignores_zeros(graph, {GRAD.name})
    return _signature(graph, specialization, error, gradient, (stays_in_rows and not graph.has_blocks) << gradient)


def plan_on_rows(entry: Entry, tensors: list[Tensor], gradient: int) -> Plan:
    """Plans one entry's graph on the rows that its sparse tensors store. Those but the `gradient` must store all."""
    sparse = sum(tensor.is_sparse << position for position, tensor in enumerate(tensors))
    signature = _signature(entry.graph, entry.specialization, None, gradient, sparse)
    return plan_lists(signature, [[tensor] for tensor in tensors], entry.scalars, entry.path)


def _signature(
    graph: Graph, specialization: Specialization | None, error: str | None, measured: int, sparse: int = 0
) -> Signature:
    operands = tuple(
        (
            operand.key if operand.role is Role.STATE else None,
            {Domain.TENSOR: 0, Domain.BLOCK: 2}.get(operand.domain, 1),
            position in graph.written,
            -1 if operand.dtype is None else CODES[operand.dtype],
            Domain.ELEMENT.without(operand.domain) if operand.domain.is_partial else 0,
        )
        for position, operand in enumerate(graph.operands)
    )
    sparse = sparse if keeps_rows_apart(graph) else 0
    stages = 2 if graph.matrix_call else graph.is_staged
    return Signature(graph, specialization, error, operands, measured, stages, sparse)


def kind_of(tensor: Any) -> TensorKind:
    """Returns what a trace may know of a tensor. Anything that is to be refused counts as a float32 matrix."""
    is_usable = isinstance(tensor, Tensor) and tensor.dtype in FLOAT_DTYPES and not torch.nn.parameter.is_lazy(tensor)
    return TensorKind(tensor.dim(), tensor.dtype.to_real()) if is_usable else TensorKind(2, torch.float32)


def settings_of(rule: Rule, group: Mapping[str, Any], options: Mapping[str, Any] = {}, index: int = -1) -> Settings:
    """Reads one group as a step with these step options would. With `index`, errors name the group."""
    rule.forget_stale_traces()
    reader = _reader(rule, options.get("precision"), options.get("state_bits"), options.get("lazy", False))
    return reader.read(group, index)


def checked_settings(rule: Rule, groups: Groups, options: Mapping[str, Any]) -> list[Settings]:
    """Reads all groups ahead of a step. Raises for bad values, and for parameters that cannot have the options."""
    check_parameters(groups, options)
    return [settings_of(rule, group, options, index) for index, group in enumerate(groups)]


def check_parameters(groups: Groups, options: Mapping[str, Any]) -> None:
    """Raises for a trainable parameter that cannot have the `precision` or the `state_bits`."""
    precision, state_bits = options.get("precision"), options.get("state_bits")
    for index, group in enumerate(groups if precision is not None or state_bits else ()):
        for position, param in enumerate(group["params"]):
            if param.requires_grad and (
                error := _storage_error(precision, state_bits, param.dtype, bool(group.get("differentiable")))
            ):
                raise ValueError(f"cannot step {name_at(position, groups, index)}: {error}")


def _storage_error(precision: Precision, state_bits: StateBits, dtype: Any, is_differentiable: bool) -> str | None:
    if state_bits and is_differentiable:
        return f"state_bits={state_bits} works on bits, which autograd cannot follow for differentiable=True"
    return precision_error(precision, dtype, is_differentiable)


@cached_in_rule
def _reader(rule: Rule, precision: Precision, state_bits: StateBits, lazy: bool) -> GroupReader:
    check_precision(precision)
    check_state_bits(state_bits)
    check_lazy(lazy)
    scalars = tuple(
        (own.name, get_args(Reads).index(reads), own.length, member, limits.low, limits.high, own.choices)
        for own in rule.inputs
        for _, member, reads, limits in own.arguments
    )
    read = partial(_read, rule, precision, state_bits, lazy)
    return GroupReader(scalars, PATH_KEYS, read)


def _read(
    rule: Rule, precision: Precision, state_bits: StateBits, lazy: bool, group: Mapping[str, Any], index: int
) -> Any:
    """Reads a group that C could not read, or whose signs it had not met. `GroupReader` describes the result."""
    try:
        scalars, path = read_scalars(rule.inputs, group), path_of(group)
        signs = tuple(map(sign_of, scalars))
        is_by_kind = needs_kind(rule, signs)
    except (TypeError, ValueError, RuntimeError) as error:
        if index < 0:
            raise
        raise type(error)(f"in parameter group {index}, {error}") from None
    is_by_class = is_by_kind or precision is not None or state_bits is not None
    return scalars, path, partial(_select, rule, signs, precision, state_bits, lazy, path), is_by_class


def _select(
    rule: Rule,
    signs: tuple[int, ...],
    precision: Precision,
    state_bits: StateBits,
    lazy: bool,
    path: Path,
    param: Tensor,
) -> Signature:
    dtype: Any = getattr(param, "dtype", None)  # what is no tensor is refused later, by name
    codecs = codecs_of(precision, dtype)
    if state_bits and _may_be_small(param):
        codecs = codecs._replace(state_bits=state_bits)
    specialization = specialize(rule, signs, codecs, lazy, kind_of(param) if needs_kind(rule, signs) else None)
    error = specialization.error or _storage_error(precision, state_bits, dtype, path is Path.DIFFERENTIABLE)
    return step_signature(rule, specialization, specialization.graph, error)


def _may_be_small(param: Any) -> bool:
    """Returns whether `state_bits` applies to a parameter's state. A DTensor goes by its whole size."""
    is_known = type(param) in PLAIN_TYPES or any_sharded([param])
    is_dense = is_known and param.layout is torch.strided and not param.is_nested
    return is_dense and param.is_floating_point() and param.numel() >= Limit.LARGE_TENSOR
