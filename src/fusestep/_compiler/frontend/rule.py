"""An update rule, and its tracing into a graph."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, wraps
from inspect import Parameter
from typing import Annotated, Any, NamedTuple, NoReturn, TypeVar, cast

import torch

from fusestep._compiler.frontend.captured import captured_by, warn_of_many_constants
from fusestep._compiler.frontend.hyperparameters import ANY, Hyperparameter, hyperparameters_of
from fusestep._compiler.frontend.shapes import FULL, SCALAR, Shape, TensorKind
from fusestep._compiler.frontend.slots import PerGroup, Reduced, Scalar, Slot, operand_of, slot_for
from fusestep._compiler.frontend.tracer import Traced, Tracer
from fusestep._compiler.frontend.values import Value, sign_of
from fusestep._compiler.ir import GRAD, PARAM, Domain, Graph, Op, Operand, Role

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Group = TypeVar("_Group", bound=Mapping[str, Any])
_COMPILES_OFTEN = (
    "fusestep compiles this rule anew for each value of a number that it captures. Make the number a hyperparameter, "
    "and set it in the optimizer's param_groups"
)


class State(dict[str, Any]):
    """What a rule reads its state from, and assigns new state to."""

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(f"the rule uses state[{key!r}], which is not declared in state_slots")

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]

    def _refuse_to_look(self, *_: Any) -> NoReturn:
        raise TypeError(
            "declared state is always there, so a rule cannot ask for it with `in`, `len` or `setdefault`. To supply a "
            "first value, declare `PerElement(None)` and write `if state[key] is None:`"
        )

    __contains__ = __len__ = setdefault = _refuse_to_look


class Trace(NamedTuple):
    """What one call of a rule computes."""

    graph: Graph
    slots: Mapping[str, Slot]  # that graph's state
    group_graph: Graph  # gives the new state of the parameter's group, from the scalars and the totals


class Rule:
    """An optimizer's arithmetic, and the state that it keeps.

    `function(param, grad, state, *, hyperparameters...)` updates `state` and returns the new parameter. It may branch
    on a flag, and on a number's sign. `sparse_error(group)` says why a sparse gradient is an error, or gives None.
    A rule that `is_lazy` is so whatever the optimizer's option says.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        declared: Mapping[str, Slot | PerGroup],
        sparse_error: Callable[[Mapping[str, Any]], str | None],
        is_lazy: bool = False,
    ) -> None:
        self.function, self.declared, self.sparse_error, self.is_lazy = function, declared, sparse_error, is_lazy
        # For a group, the optimizer of PyTorch's whose step does the same, if there is one.
        self.pytorch_class: Callable[[Mapping[str, Any]], type | None] = lambda group: None
        self.cache: dict[tuple[Any, ...], Any] = {}
        self.has_traced_totals = False  # whether any trace so far has called `sum_over_tensors`
        self.captured = captured_by(function)
        self.hyperparameters = hyperparameters_of(function)
        if not isinstance(declared, Mapping):
            raise TypeError(f"state_slots must be a dict, but is {declared!r}")
        for key, slot in declared.items():
            is_slot = isinstance(slot, Slot | PerGroup) and isinstance(slot.first, float | int | str | None)
            if not (isinstance(key, str) and is_slot):
                raise TypeError(
                    f"state_slots must map names to PerElement(first) or Scalar(first), or to another slot of "
                    f"fusestep.optim.rules, but has {key!r}: {slot!r}"
                )
        self.slots = {key: slot for key, slot in declared.items() if not isinstance(slot, PerGroup)}
        self.group_slots = {key: slot for key, slot in declared.items() if isinstance(slot, PerGroup)}
        # A graph gets state in the group as it gets a hyperparameter.
        in_group = [Hyperparameter(key, Annotated[Any, ANY], Parameter.empty) for key in self.group_slots]
        self.inputs = self.hyperparameters + in_group
        self.scalars = [argument.name for option in self.inputs for argument in option.arguments]
        self.constants = {self.scalars.index(option.name): option for option in self.hyperparameters if option.as_is}

    def forget_stale_traces(self) -> None:
        """Empties the cache if a global or captured value has changed. Call it before the cache is used for a step."""
        if self.captured and self.captured.have_changed():
            self.cache, self.captured = {}, captured_by(self.function)

    def of(self, group: Mapping[str, Any]) -> "Rule":
        """Returns the rule that steps a group. Only a `RuleByGroup` has others than itself."""
        return self

    def partition(self, groups: Sequence[_Group]) -> list[tuple["Rule", Sequence[_Group]]]:
        """Returns the groups of each optimizer that it stands for, with that optimizer's rule."""
        return [(self, groups)]

    def signs_of(self, scalars: Sequence[Any]) -> tuple[int, ...]:
        """Returns what a trace may know of the scalar arguments: each one's sign, or the number of a constant."""
        signs = list(map(sign_of, scalars))
        for position in self.constants:
            signs[position] = int(scalars[position])
        return tuple(signs)

    def slots_for(self, ndim: int) -> dict[str, Slot]:
        """Returns the slots of a parameter with so many dimensions."""
        return {key: slot_for(slot, ndim) for key, slot in self.slots.items()}

    def trace(self, signs: Sequence[int], is_first: bool, kind: TensorKind | None = None) -> Trace:
        """Returns the rule's own arithmetic for scalars with these signs, on a first step or a later one."""
        trace = self.trace_alone(signs, is_first, kind)
        if self.captured and not is_first:
            warn_of_many_constants(self.function, trace.graph, _COMPILES_OFTEN)
        if self.group_slots:
            update, common = trace.group_graph, group_update(self, tuple(signs))
            if (update.nodes, update.outputs) != (common.nodes, common.outputs):
                raise TypeError(
                    f"{', '.join(self.group_slots)}: state in the group is shared by all of its parameters, so a rule "
                    "must compute it, and call sum_over_tensors, in the same way for each. Move that out of any `if` "
                    "on ndim, dtype or the first step"
                )
        return trace

    def trace_alone(self, signs: Sequence[int], is_first: bool, kind: TensorKind | None) -> Trace:
        """Does the same, without comparing the state in the group with that of other traces."""
        tracer = Tracer(kind)
        has_rows = any(isinstance(slot, Reduced) for slot in self.slots.values())
        slots = self.slots_for(tracer.kind.ndim) if has_rows else self.slots
        param, grad = tracer.load(PARAM), tracer.load(GRAD)
        operands = {key: operand_of(key, slot) for key, slot in slots.items()}
        old = {key: tracer.shaped(tracer.load(operands[key]).node, _shape_of(slot)) for key, slot in slots.items()}
        old |= {key: tracer.scalar(key) for key in self.group_slots}
        scalars = {name: tracer.scalar(name, sign) for name, sign in zip(self.scalars, signs, strict=True)}
        arguments = {option.name: option.value_from(scalars) for option in self.hyperparameters}
        state = State(old)
        for key, slot in slots.items() if is_first else ():
            if slot.first is None:
                state[key] = None
            elif slot.first in arguments:  # the hyperparameter itself, not yet rounded as state
                state[key] = tracer.shaped(arguments[str(slot.first)].node, _shape_of(slot))

        param = self.function(param, grad, state, **arguments)
        if param is None or isinstance(param, tuple):
            raise TypeError("update_rule must return the new parameter, and assign new state to `state[key]`")
        tracer.broadcast([FULL, tracer.value(param)._shape])
        in_group = {key: Operand(Role.GROUP, key, Domain.TENSOR) for key in self.group_slots}
        outputs = {PARAM: param}
        for key, value in state.items():
            if key not in old:
                state.__missing__(key)
            if isinstance(value, Value) and value.is_stale:
                raise TypeError(f"`+=` and the like make a new value and leave state[{key!r}] alone: assign to it")
            if value is not None and value is not old[key]:
                outputs[(operands | in_group)[key]] = value
                _check_fit(key, tracer.value(value), old[key])
        group_outputs = {operand: value for operand, value in outputs.items() if operand.role is Role.GROUP}
        graph = tracer.graph([PARAM, GRAD, *operands.values()], self.scalars, outputs)
        group_graph = _without_tensors(tracer.graph([*graph.operands, *in_group.values()], self.scalars, group_outputs))
        if graph.totals and graph.matrix_calls:
            raise TypeError("a rule cannot use both map_matrices and sum_over_tensors")
        self.has_traced_totals |= bool(graph.totals or group_graph.totals)
        return Trace(graph, slots, group_graph)


def _shape_of(slot: Slot) -> Shape:
    if isinstance(slot, Reduced):
        return Shape(slot._domain, 0 if slot.keepdim else Domain.ELEMENT.without(slot._domain))
    return SCALAR if isinstance(slot, Scalar) else FULL


def _check_fit(key: str, new: Value, old: Value) -> None:
    if old._shape.domain and new.tracer.broadcast([new._shape, old._shape]) != old._shape:
        raise TypeError(f"the value that is assigned to state[{key!r}] has dimensions that the slot lacks")


def _without_tensors(graph: Graph) -> Graph:
    """Returns the graph of a group's state with zeros for the totals' terms, and its nodes in a canonical order.

    Raises if that state depends on one parameter in another way.
    """
    tracer = Tracer()
    totals = {index: tracer.record(graph.nodes[index], [tracer.value(0)]) for index in graph.totals}

    @cache
    def copy(index: int, key: str) -> Traced:
        node = graph.nodes[index]
        if node.op in (Op.LOAD, Op.SIZE):
            raise TypeError(
                f"state[{key!r}] belongs to all parameters alike, so it can depend on one of them only through "
                "sum_over_tensors"
            )
        return totals[index] if index in totals else tracer.record(node, [copy(arg, key) for arg in node.args])

    outputs = {operand: copy(index, operand.key) for operand, index in graph.outputs}
    return tracer.graph([PARAM, *outputs], graph.scalars, outputs)


def cached_in_rule(function: _Function) -> _Function:
    """Caches a function of a rule and of other hashable arguments in the rule, so that the results go when it does."""

    @wraps(function)
    def cached(rule: Rule, *args: Any) -> Any:
        try:
            return rule.cache[function, args]
        except (KeyError, TypeError):  # the function gives a better error for an unhashable argument
            pass
        return rule.cache.setdefault((function, args), function(rule, *args))

    return cast(_Function, cached)


@cached_in_rule
def group_update(rule: Rule, signs: tuple[int, ...]) -> Graph:
    """Returns the graph of a group's new state. It is the same for any parameter that the rule accepts."""
    for ndim in (0, 1, 3, 4, 5):  # a rule may refuse some, with any error
        with suppress(Exception):
            return rule.trace_alone(signs, False, TensorKind(ndim, torch.float32, 0)).group_graph
    return rule.trace_alone(signs, False, TensorKind(2, torch.float32, 0)).group_graph
