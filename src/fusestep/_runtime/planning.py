"""Makes plans: of an optimizer's groups, of parameters' gradients, or of lists of tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.table import backends_of
from fusestep._compiler.frontend.rule import Rule, cached_in_rule
from fusestep._compiler.frontend.rule_by_group import IDLE, RuleByGroup
from fusestep._compiler.frontend.shapes import TensorKind
from fusestep._compiler.frontend.slots import Typed
from fusestep._compiler.ir import CACHE_SIZE, GRAD, Domain, Graph, Operand, Role
from fusestep._compiler.ir.properties import keeps_rows_apart
from fusestep._compiler.passes.codecs import COUNTER
from fusestep._compiler.passes.precision import AS_IN_PYTORCH
from fusestep._compiler.passes.scaling import Pass
from fusestep._compiler.specialization import Specialization, needs_kind, specialize
from fusestep._native import _C, CODES, FLOAT_DTYPES, Entry, GroupReader, Number, Path, Plan, Signature
from fusestep._runtime import device_support
from fusestep._runtime.groups import IGNORES_FLAGS, PATH_KEYS, Groups, path_of, read_scalars
from fusestep._runtime.state.storage import CHOICES, FULL_SIZE, IGNORES_GROUPS, Storage, checked_storages, storage_of
from fusestep._torch_internals.modes import is_recording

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
    counters: Mapping[Tensor, Tensor] | None = None,
) -> Plan:
    """Plans a step of the parameters that have a gradient, or with `includes_all` of every one.

    `options` are the optimizer's step options. `chosen` limits the plan to some parameters, by their group's index.
    `counters` has each parameter's count for its random bits, where the rule keeps none.
    """
    rule.forget_stale_traces()
    storage = options["precision"], options["state_bits"], options["lazy"]
    reader = _readers(rule, *storage, IGNORES_GROUPS in options, IGNORES_FLAGS in options)
    writes_gradients = passes & Pass.STORE_UNSCALED != 0
    return _planned(_C.plan_groups, reader, groups, states, counters, chosen, includes_all, writes_gradients)


def plan_kinds(
    params: list[Tensor],
    kind_numbers: list[int],
    kinds: list[tuple[Signature, tuple[Number, ...], int] | None],
    states: Mapping[Tensor, Any],
    counters: Mapping[Tensor, Tensor] | None = None,
    passes: int = 0,
) -> Plan:
    """Plans a step in which each parameter has the signature, the scalars and the group's index of its kind."""
    return _planned(_C.plan_kinds, params, kind_numbers, kinds, states, counters, passes & Pass.STORE_UNSCALED != 0)


def plan_gradients(graph: Graph, params: Iterable[Tensor], path: Path) -> Plan:
    """Plans a graph of one operand over the gradients that exist."""
    return _planned(_C.plan_gradients, signature_of(graph), params, (), path)


def plan_lists(
    signature: Signature | list[Signature],
    lists: list[list[Any]],
    scalars: tuple[Number, ...] | list[tuple[Number, ...]] = (),
    path: Path = Path.KERNEL,
    passes: int = 0,
) -> Plan:
    """Plans a graph over a list of tensors for each of its operands."""
    return _planned(_C.plan_lists, signature, lists, scalars, path, passes & Pass.STORE_UNSCALED != 0)


def plan_alone(entry: Entry, tensors: list[Any]) -> Plan:
    """Plans one entry's graph by itself, on these tensors."""
    return plan_lists(entry.signature, [[tensor] for tensor in tensors], entry.scalars, entry.path)


def revise(plan: Plan, changes: list[tuple[int, list[Any], Signature | None]]) -> None:
    """Gives the entries at some positions other tensors, and maybe another signature, and checks the plan again."""
    _planned(plan.revise, changes)


def _planned(make: Callable[..., Plan], *arguments: Any) -> Plan:
    """Calls one of C's planners. It probes each device that is new, and takes the kernels off those that fail."""
    plan = make(*arguments, 0 if is_recording() else device_support.allowed)
    if plan.measured_devices <= device_support.known:
        return plan
    reasons = [device_support.unsupported_reason(number) for number, _ in backends_of(plan.measured_devices)]
    return plan.revise([], device_support.allowed) if any(reasons) else plan


@lru_cache(CACHE_SIZE)
def signature_of(graph: Graph, measured: int = 0) -> Signature:
    """Returns what C needs to know of an operation's graph. Norms measure its operand at the position `measured`."""
    return _signature(graph, None, None, measured)


@cached_in_rule
def step_signature(rule: Rule, specialization: Specialization, graph: Graph, error: str | None = None) -> Signature:
    """Returns the same for one of a specialization's graphs. Norms measure its gradient."""
    gradient = graph.positions[GRAD.name]
    stays_in_rows = specialization.is_lazy or specialization.ignores_zeros(graph, {GRAD.name})
    return _signature(graph, specialization, error, gradient, stays_in_rows << gradient)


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
            _source_of(operand, specialization),
            operand.domain is not Domain.TENSOR,
            position in graph.written,
            CODES.get(_dtype_of(operand, specialization), -1),
            Domain.ELEMENT.without(operand.domain) if operand.domain.is_partial else 0,
            operand.block_size,
        )
        for position, operand in enumerate(graph.operands)
    )
    sparse = sparse if keeps_rows_apart(graph) else 0
    structure = graph.needs_schedule, bool(graph.matrix_calls), len(graph.totals)
    return Signature(graph, specialization, error, operands, measured, *structure, sparse)


def _source_of(operand: Operand, specialization: Specialization | None) -> Any:
    """Returns where C finds an operand in an optimizer, as `Signature` describes."""
    if operand.role is not Role.STATE or not specialization:
        return None
    return ... if operand.key == COUNTER else specialization.sources[operand.key]


def _dtype_of(operand: Operand, specialization: Specialization | None) -> Any:
    """Returns the one dtype that an operand must have, or None for any floating-point one."""
    slot = specialization.slots.get(operand.key) if specialization else None
    return slot.dtype if isinstance(slot, Typed) else operand.dtype


def kind_of(tensor: Any) -> TensorKind:
    """Returns what a trace may know of a tensor. Anything that is to be refused counts as a float32 matrix."""
    is_usable = isinstance(tensor, Tensor) and tensor.dtype in FLOAT_DTYPES and not torch.nn.parameter.is_lazy(tensor)
    if not is_usable:
        return TensorKind(2, torch.float32, 0)
    rows, columns = tensor.shape[-2:] if tensor.dim() > 1 and not tensor.is_nested else (0, 0)
    return TensorKind(tensor.dim(), tensor.dtype.to_real(), (rows > columns) - (rows < columns))


def settings_of(rule: Rule, group: Mapping[str, Any], options: Mapping[str, Any] = {}, index: int = -1) -> Settings:
    """Reads one group as a step with these step options would. With `index`, errors name the group."""
    rule = rule.of(group)
    rule.forget_stale_traces()
    storage = options.get("precision"), options.get("state_bits"), options.get("lazy", False)
    return _reader(rule, *storage, IGNORES_GROUPS in options, IGNORES_FLAGS in options).read(group, index)


def checked_settings(rule: Rule, groups: Groups, options: Mapping[str, Any]) -> list[Settings]:
    """Reads all groups ahead of a step. Raises for bad values, and for parameters that cannot have the options."""
    checked_storages(groups, options)
    return [settings_of(rule, group, options, index) for index, group in enumerate(groups)]


@cached_in_rule
def _readers(rule: Rule, *storage: Any) -> Any:
    """Returns a rule's reader, or for several rules what `plan_groups` chooses each group's reader by."""
    if not isinstance(rule, RuleByGroup):
        return _reader(rule, *storage)
    readers = {choice: None if each is IDLE else _readers(each, *storage) for choice, each in rule.rules.items()}
    return rule.key, readers, rule.of


@cached_in_rule
def _reader(
    rule: Rule, precision: Any, state_bits: Any, lazy: Any, ignores_groups: bool, ignores_flags: bool
) -> GroupReader:
    options = Storage(precision, state_bits, lazy)._asdict() | {
        IGNORES_GROUPS: ignores_groups,
        IGNORES_FLAGS: ignores_flags,
    }
    scalars = tuple(
        (source.name, reads, source.length, member, limits.low, limits.high, source.choices)
        for source in rule.inputs
        for _, member, reads, limits in source.arguments
    )
    choices = dict.fromkeys(PATH_KEYS, (None, True, False)) | ({} if ignores_groups else CHOICES) | {FULL_SIZE: ()}
    return GroupReader(scalars, tuple(chain.from_iterable(choices.items())), partial(_read, rule, options))


def _read(rule: Rule, options: Mapping[str, Any], group: Mapping[str, Any], index: int) -> Any:
    """Reads a group that C could not read, or whose signs it had not met. `GroupReader` describes the result."""
    try:
        scalars, path = read_scalars(rule.inputs, group), path_of(group, options[IGNORES_FLAGS])
        storage = storage_of(group, options)
        storage, signs = storage._replace(lazy=storage.lazy or rule.is_lazy), rule.signs_of(scalars)
        usual, varying = (signs, storage), _signs_of_each(rule, group, signs)
        exceptions = {identity: (each, storage) for identity, each in varying.items()}
        for identity in (id(group["params"][position]) for position in group.get(FULL_SIZE, ())):
            exceptions[identity] = varying.get(identity, signs), storage._replace(state_bits=None)
        selectors = {
            each: partial(_select, rule, *each, path is Path.DIFFERENTIABLE, needs_kind(rule, each[0]), {})
            for each in {usual, *exceptions.values()}
        }
    except (TypeError, ValueError, RuntimeError) as error:
        if index < 0:
            raise
        raise type(error)(f"in parameter group {index}, {error}") from None
    if exceptions:
        return scalars, path, lambda param: selectors[exceptions.get(id(param), usual)](param), None
    is_by_class = needs_kind(rule, signs) or storage.precision is not None or storage.state_bits is not None
    return scalars, path, selectors[usual], is_by_class


def _signs_of_each(rule: Rule, group: Mapping[str, Any], signs: tuple[int, ...]) -> dict[int, tuple[int, ...]]:
    """Returns each parameter's signs by its identity, if the group has a list of values for some constant."""
    if not (varying := {at: option for at, option in rule.constants.items() if option.varies_in(group)}):
        return {}
    each = [list(signs) for _ in group["params"]]
    for at, option in varying.items():
        if len(values := group[option.name]) != len(each):
            raise ValueError(f"{option.name} has {len(values)} values, but there are {len(each)} parameters")
        for row, value in zip(each, values, strict=True):
            row[at] = option.number_of(value)
    return dict(zip(map(id, group["params"]), map(tuple, each), strict=True))


def _select(
    rule: Rule,
    signs: tuple[int, ...],
    storage: Storage,
    is_differentiable: bool,
    is_by_kind: bool,
    known: dict[Any, Signature],
    param: Tensor,
) -> Signature:
    """Returns a parameter's signature. C asks at each step about a subclass, so `known` remembers the answers."""
    codecs, kind = storage.codecs_for(param, is_differentiable), kind_of(param) if is_by_kind else None
    if (key := (codecs, kind)) not in known:
        specialization = specialize(rule, signs, codecs, storage.lazy, kind)
        error = storage.error_for(param.dtype, is_differentiable) if codecs is not AS_IN_PYTORCH else None
        known[key] = step_signature(rule, specialization, specialization.graph, specialization.error or error)
    return known[key]
