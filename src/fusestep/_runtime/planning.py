"""Makes plans: of an optimizer's groups, of parameters' gradients, or of lists of tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from fusestep._compiler.frontend.rule import Rule, cached_in_rule
from fusestep._compiler.frontend.values import sign_of
from fusestep._compiler.ir import CACHE_SIZE, GRAD, Domain, Graph, Role
from fusestep._compiler.passes.codecs import AS_IN_PYTORCH
from fusestep._compiler.passes.precision import Precision, check_precision, codecs_of, precision_error
from fusestep._compiler.passes.scaling import Pass
from fusestep._compiler.specialization import Specialization, check_lazy, specialize
from fusestep._native import _C, CODES, Entry, GroupReader, Number, Path, Plan, Signature, devices
from fusestep._runtime import device_support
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
    reader = _reader(rule, options["precision"], options["lazy"])
    plan = _C.plan_groups(reader, groups, states, allowed, writes_gradients, chosen, includes_all)
    return plan if plan.measured_devices <= devices.HOST else _on_supported_devices(plan)


def plan_gradients(graph: Graph, params: Iterable[Tensor], path: Path) -> Plan:
    """Plans a graph of one operand over the gradients that exist."""
    plan = _C.plan_gradients(signature_of(graph), params, (), path, 0 if is_recording() else device_support.allowed)
    return plan if plan.measured_devices <= devices.HOST else _on_supported_devices(plan)


def plan_lists(
    signature: Signature,
    lists: list[list[Any]],
    scalars: tuple[Number, ...] = (),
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
def signature_of(graph: Graph) -> Signature:
    """Returns what C needs to know of an operation's graph. Norms measure its first operand."""
    return _signature(graph, None, None, 0)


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
            operand.key if operand.role is Role.STATE else None,
            operand.domain is Domain.ELEMENT,
            position in graph.written,
            -1 if operand.dtype is None else CODES[operand.dtype],
        )
        for position, operand in enumerate(graph.operands)
    )
    return Signature(graph, specialization, error, operands, measured, sparse)


def settings_of(rule: Rule, group: Mapping[str, Any], precision: Precision = None, index: int = -1) -> Settings:
    """Reads one group as a step would. With `index`, errors name the group."""
    return _reader(rule, precision, False).read(group, index)


def checked_settings(rule: Rule, groups: Groups, precision: Precision) -> list[Settings]:
    """Reads all groups ahead of a step. Raises for bad values, and for parameters that cannot have the precision."""
    check_parameters(groups, precision)
    return [settings_of(rule, group, precision, index) for index, group in enumerate(groups)]


def check_parameters(groups: Groups, precision: Precision) -> None:
    """Raises for a trainable parameter that cannot have the precision."""
    for index, group in enumerate(groups if precision is not None else ()):
        for position, param in enumerate(group["params"]):
            if param.requires_grad and (
                error := precision_error(precision, param.dtype, bool(group.get("differentiable")))
            ):
                raise ValueError(f"cannot step {name_at(position, groups, index)}: {error}")


@cached_in_rule
def _reader(rule: Rule, precision: Precision, lazy: bool) -> GroupReader:
    check_precision(precision)
    check_lazy(lazy)
    scalars = tuple(
        (own.name, own.is_flag, len(own.ranges) if own.is_tuple else 0, index, limits.low, limits.high)
        for own in rule.hyperparameters
        for index, limits in enumerate(own.ranges)
    )
    return GroupReader(scalars, PATH_KEYS, partial(_read, rule, precision, lazy), precision is not None)


def _read(rule: Rule, precision: Precision, lazy: bool, group: Mapping[str, Any], index: int) -> Settings:
    """Reads a group that C could not read, or whose signs it had not met."""
    try:
        scalars, path = read_scalars(rule.hyperparameters, group), path_of(group)
        signs = tuple(map(sign_of, scalars))
        specialize(rule, signs, AS_IN_PYTORCH, lazy)  # raises here for a rule that cannot be traced
    except (TypeError, ValueError, RuntimeError) as error:
        if index < 0:
            raise
        raise type(error)(f"in parameter group {index}, {error}") from None
    return scalars, path, partial(_select, rule, signs, precision, lazy, path)


def _select(
    rule: Rule, signs: tuple[int, ...], precision: Precision, lazy: bool, path: Path, param: Tensor
) -> Signature:
    dtype: Any = getattr(param, "dtype", None)  # what is no tensor is refused later, by name
    specialization = specialize(rule, signs, codecs_of(precision, dtype), lazy)
    error = precision_error(precision, dtype, path is Path.DIFFERENTIABLE)
    return step_signature(rule, specialization, specialization.graph, error)
