"""Finds what a step could tell its parameters apart by, now or at any later step.

A replay lets one parameter stand for many. So those must agree in all that the step can look up: the attributes that
its code names, and the places where the optimizer, a global variable or a closure lists them.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from logging import Logger
from operator import attrgetter
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from fusestep._compiler.frontend.captured import is_library
from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._integrations.recorded.reach import Reach, reach_of_step, read
from fusestep._integrations.recorded.rehearsals import named_in
from fusestep._integrations.recorded.snapshots import PLAIN, is_immutable

_SHORTEST_TABLE = 5  # a shorter sequence is more likely to be betas or coefficients
_MOST_OBJECTS = 5000
_LOWEST_ADDRESS = 2**16


class Distinctions(NamedTuple):
    """A replay holds only as long as these stay equal."""

    labels: dict[int, list[Any]]  # by a parameter's position. Those of one kind have equal ones
    doubt: str | None  # why every parameter has to stand for itself


def distinctions_of(optimizer: Any, params: Sequence[Tensor]) -> Distinctions:
    """Looks at all that the step's code names, and raises for what no rehearsal may run. It runs at every step."""
    reach = reach_of_step(optimizer.original)
    search = _Search(optimizer, params, reach)
    for name, value in named_in([vars(optimizer), optimizer.state, *optimizer.param_groups], reach):
        search.visit(value, name)
    for place, name in reach.variables:
        search.visit(read(place, name), name)
    search.label_attributes()
    return Distinctions(search.labels, search.doubt)


class _Search:
    """Goes through objects, and labels the parameters that they mention."""

    def __init__(self, optimizer: Any, params: Sequence[Tensor], reach: Reach) -> None:
        self.params = params
        self.doubt: str | None = None
        self._take(reach)
        self.labels: dict[int, list[Any]] = {}
        groups = optimizer.param_groups
        self._reach_of = optimizer._stepper.reach_of
        self._counts = {len(params), *[len(group["params"]) for group in groups]}
        self._seen = {id(optimizer), id(optimizer.state), id(groups)}
        self._positions: dict[int, int] = {}

    def _take(self, reach: Reach) -> None:
        if reach.refusal:
            raise Unrecordable(reach.refusal)
        self.names, self.doubt = reach.names, self.doubt or reach.doubt

    def visit(self, value: Any, name: str) -> None:
        """Searches a value. `name` is that of the variable or the attribute that leads to it."""
        if isinstance(value, Tensor | int):
            if (position := self._position_of(value)) is not None:
                self.labels[position] = [position]  # which makes it a kind of its own
            return
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if len(self._seen) > _MOST_OBJECTS or isinstance(value, Module):
            self.doubt = self.doubt or f"it may find a parameter through {name}"
        elif isinstance(value, list | tuple | deque):
            if len(value) >= _SHORTEST_TABLE and len(value) in self._counts:
                self.doubt = self.doubt or f"it may go by a parameter's position in {name}"
            self._visit_all(value, name)
        elif isinstance(value, dict | set | frozenset):
            self._visit_table(value, name)
        elif isinstance(value, partial):
            self._visit_all([value.func, *value.args, *value.keywords.values()], name)
        elif isinstance(value, MethodType):
            self._visit_all([value.__func__, value.__self__], name)
        elif isinstance(value, FunctionType):
            self._visit_code(value, name)
            self._visit_all(value.__defaults__ or (), name)
        elif hasattr(value, "__dict__") and not isinstance(value, type | ModuleType | Logger):
            self._visit_code(type(value), name)
            self._visit_all([item for key, item in vars(value).items() if key in self.names], name)

    def _visit_all(self, values: Iterable[Any], name: str) -> None:
        for value in values:
            if type(value) not in PLAIN:
                self.visit(value, name)

    def _visit_table(self, table: Any, name: str) -> None:
        """Parameters that are keys with equal values, or members of one set, can stay of one kind."""
        for key, value in (table if isinstance(table, dict) else dict.fromkeys(table)).items():
            if (position := self._position_of(key)) is not None:
                self.labels.setdefault(position, []).append((id(table), _label_for(value)))
            elif type(value) not in PLAIN:
                self.visit(value, name)

    def _visit_code(self, code: Any, name: str) -> None:
        """Follows a function that the step may call, or those methods of a class that it names."""
        if not is_library(code.__module__):
            self._take(reach := self._reach_of(code, self.names))
            self._visit_all([read(*variable) for variable in reach.variables], name)

    def _position_of(self, mention: Any) -> int | None:
        """Returns the position of a parameter that is given as itself or by its `id`, or None for anything else."""
        identity = id(mention) if isinstance(mention, Tensor) else mention if type(mention) is int else 0
        if identity < _LOWEST_ADDRESS:
            return None
        self._positions = self._positions or dict(zip(map(id, self.params), range(len(self.params)), strict=True))
        return self._positions.get(identity)

    def label_attributes(self) -> None:
        """Labels each parameter with those of its attributes that the code names."""
        attributes = list(map(vars, self.params))
        for name in sorted(self.names.intersection(set().union(*attributes))) if any(attributes) else ():
            for position, values in enumerate(attributes):
                if isinstance(values.get(name), list | dict | set):  # a rehearsal's changes to it would stay
                    raise Unrecordable(f"it uses a parameter's attribute {name}, a {type(values[name]).__name__}")
                if name in values:
                    self.labels.setdefault(position, []).append((name, _label_for(values[name])))
        if "requires_grad" in self.names and not all(map(attrgetter("requires_grad"), self.params)):
            for position, param in enumerate(self.params):
                if not param.requires_grad and param.grad is not None:
                    self.labels.setdefault(position, []).append("frozen")


def _label_for(value: Any) -> Any:
    return value if is_immutable(value) else id(value)
