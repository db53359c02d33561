"""An update rule, and its tracing into a graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

from fusestep._compiler.frontend.hyperparameters import hyperparameters_of
from fusestep._compiler.frontend.slots import Slot, operand_of
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import GRAD, PARAM, Graph

_Function = TypeVar("_Function", bound=Callable[..., Any])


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


class Rule:
    """An optimizer's arithmetic, and the state that it keeps.

    `function(param, grad, state, *, hyperparameters...)` updates `state` and returns the new parameter. It may branch
    on a flag, and on a number's sign. `sparse_error(group)` says why a sparse gradient is an error, or gives None.
    A rule that `is_lazy` is so whatever the optimizer's option says.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        slots: Mapping[str, Slot],
        sparse_error: Callable[[Mapping[str, Any]], str | None],
        is_lazy: bool = False,
    ) -> None:
        self.function, self.slots, self.sparse_error, self.is_lazy = function, slots, sparse_error, is_lazy
        # For a group, the optimizer of PyTorch's whose step does the same, if there is one.
        self.pytorch_class: Callable[[Mapping[str, Any]], type | None] = lambda group: None
        self.cache: dict[tuple[Any, ...], Any] = {}
        self.hyperparameters = hyperparameters_of(function)
        self.scalars = [name for hyperparameter in self.hyperparameters for name in hyperparameter.scalars]
        if not isinstance(slots, Mapping):
            raise TypeError(f"state_slots must be a dict, but is {slots!r}")
        for key, slot in slots.items():
            if not (
                isinstance(key, str) and isinstance(slot, Slot) and isinstance(slot.first, float | int | str | None)
            ):
                raise TypeError(
                    f"state_slots must map names to PerElement(first) or Scalar(first), but has {key!r}: {slot!r}"
                )

    def trace(self, signs: Sequence[int], is_first: bool) -> Graph:
        """Returns the rule's own arithmetic for scalars with these signs, on a first step or a later one."""
        tracer = Tracer()
        param, grad = tracer.load(PARAM), tracer.load(GRAD)
        operands = {key: operand_of(key, slot) for key, slot in self.slots.items()}
        old = {key: tracer.load(operand) for key, operand in operands.items()}
        arguments = self._arguments(tracer, signs)
        state = State(old)
        for key, slot in self.slots.items() if is_first else ():
            if slot.first is None or slot.first in arguments:  # the hyperparameter itself, not yet rounded as state
                state[key] = None if slot.first is None else arguments[str(slot.first)].clone()

        param = self.function(param, grad, state, **arguments)
        if param is None or isinstance(param, tuple):
            raise TypeError("update_rule must return the new parameter, and assign new state to `state[key]`")
        outputs = {PARAM: param}
        for key, value in state.items():
            if key not in operands:
                state.__missing__(key)
            if isinstance(value, Value) and value.is_stale:
                raise TypeError(f"`+=` and the like make a new value and leave state[{key!r}] alone: assign to it")
            if value is not None and value is not old[key]:
                outputs[operands[key]] = value
        return tracer.graph([PARAM, GRAD, *operands.values()], self.scalars, outputs)

    def _arguments(self, tracer: Tracer, signs: Sequence[int]) -> dict[str, Any]:
        scalars = {name: tracer.scalar(name, sign) for name, sign in zip(self.scalars, signs, strict=True)}
        arguments: dict[str, Any] = {}
        for hyperparameter in self.hyperparameters:
            values = tuple(scalars[name] for name in hyperparameter.scalars)
            single = bool(values[0]) if hyperparameter.is_flag else values[0]
            arguments[hyperparameter.name] = values if hyperparameter.is_tuple else single
        return arguments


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
