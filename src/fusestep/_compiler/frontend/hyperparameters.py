"""How a rule declares its hyperparameters: as keyword parameters, whose annotations give their ranges."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from fusestep._native._C import Reading


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`."""

    description: str
    low: float = -sys.float_info.max
    high: float = sys.float_info.max


REAL = Range("a number", -math.inf, math.inf)
FINITE = Range("finite")
ANY = Range("a number or NaN", -math.inf, math.inf)

# To a type checker these are Any: a hyperparameter is a Value inside its rule, but its default is a float.
Real = Annotated[Any, REAL]
Finite = Annotated[Any, FINITE]
NonNegative = Annotated[Any, Range("finite and not negative", 0.0)]
Positive = Annotated[Any, Range("finite and positive", math.nextafter(0.0, 1.0))]
Fraction = Annotated[Any, Range("at least 0 and less than 1", 0.0, math.nextafter(1.0, 0.0))]
Weight = Annotated[Any, Range("from 0 to 1", 0.0, 1.0)]


def _frozen(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    if not isinstance(value, int | float | str | None):
        raise TypeError("must be a number, a string, None or a tuple of those")
    return value


@dataclass(frozen=True)
class AsIs:
    """Marks a hyperparameter that a rule gets as a Python value, and so is traced again for each of its values."""

    read: Callable[[Any], Any] = _frozen  # returns it in a hashable form, or raises with what it "must be"
    may_vary: bool = False  # within a group, which then has a list with a value for each parameter


Constant = Annotated[Any, AsIs()]


class Argument(NamedTuple):
    """One scalar argument of a graph, and where in a hyperparameter it comes from."""

    name: str
    member: int  # of a tuple, or of `Hyperparameter.choices`
    reads: int  # a `Reading`
    limits: Range = REAL


class Hyperparameter:
    """A keyword parameter of a rule: a flag, a number, a tuple of numbers, a choice of strings or a constant."""

    def __init__(self, name: str, annotation: Any, default: Any) -> None:
        self.name, self.default = name, default
        self.as_is = next((mark for mark in get_args(annotation) if isinstance(mark, AsIs)), None)
        self.choices: Sequence[Any]
        if self.as_is:
            if default is Parameter.empty:
                raise TypeError(f"the hyperparameter {name} is a constant, and so needs a default")
            self.is_flag, self.length, self.arguments = False, 0, [Argument(name, 0, Reading.AS_IS)]
            self.choices = self._met = list[Any]()
            self.number_of(default)
            return
        self.is_flag = annotation is bool or (annotation is Parameter.empty and isinstance(default, bool))
        members = get_args(annotation) if get_origin(annotation) is tuple else ()
        if (isinstance(default, tuple | list) and len(members) != len(default)) or ... in members:
            members = (members[0] if members else None,) * (len(default) if isinstance(default, tuple | list) else 0)
        self.length = len(members)  # 0 unless it is a tuple
        self.arguments = []
        self.choices = _choices_in(annotation)
        if self.choices:
            self.arguments = [Argument(f"{name} is {x!r}", at, Reading.IS_CHOSEN) for at, x in enumerate(self.choices)]
            return
        for index, member in enumerate(members or (annotation,)):
            label = f"{name}[{index}]" if members else name
            if type(None) in get_args(member):
                self.arguments.append(Argument(label, index, Reading.NUMBER_OR_NONE, _range_of(member)))
                self.arguments.append(Argument(f"{label} is not None", index, Reading.IS_NOT_NONE))
            else:
                reads = Reading.FLAG if self.is_flag else Reading.NUMBER
                self.arguments.append(Argument(label, index, reads, _range_of(member)))
        if (
            (default is None and type(None) not in get_args(annotation))
            or isinstance(default, str)
            or annotation is str
        ):
            raise TypeError(
                f"the hyperparameter {name} must be a number, a tuple of numbers or a bool, but its default is "
                f"{default!r}. Annotate it `Real | None` to allow None, or `Literal[...]` with the strings to allow"
            )

    def number_of(self, value: Any) -> int:
        """Returns the place of a constant's value among those that it has had, or raises for a bad value."""
        assert self.as_is
        try:
            value = self.as_is.read(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.name} {error}, but is {value!r}") from None
        if value not in self._met:
            self._met.append(value)  # two threads may both do so, and then both find the first
        return self._met.index(value)

    def varies_in(self, group: Mapping[str, Any]) -> bool:
        """Returns whether a group has a value of it for each parameter."""
        return bool(self.as_is and self.as_is.may_vary and "params" in group and type(group.get(self.name)) is list)

    def value_from(self, scalars: Mapping[str, Any]) -> Any:
        """Returns what the rule is given, from the scalar arguments."""
        if self.as_is:
            number = scalars[self.name]
            return self.choices[int(getattr(number, "_sign", number))]  # a traced one has its number for a sign
        if self.choices:
            return next(self.choices[member] for name, member, *_ in self.arguments if scalars[name])
        members: dict[int, Any] = {}
        for name, member, reads, _ in self.arguments:
            if reads != Reading.IS_NOT_NONE:
                members[member] = bool(scalars[name]) if reads == Reading.FLAG else scalars[name]
            elif not scalars[name]:
                members[member] = None
        return tuple(members.values()) if self.length else members[0]


def hyperparameters_of(function: Callable[..., Any]) -> list[Hyperparameter]:
    """Reads them from the signature of an update rule."""
    parameters = list(inspect.signature(function).parameters.values())
    is_positional = [p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters[:3]]
    is_named = [p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters[3:]]
    if is_positional != [True] * 3 or not all(is_named) or parameters[0].name in ("self", "cls"):
        raise TypeError("update_rule must be a static method of (param, grad, state, *, hyperparameters by name)")
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    return [Hyperparameter(p.name, _evaluated(p.annotation, scope), p.default) for p in parameters[3:]]


def _evaluated(annotation: Any, scope: dict[str, Any]) -> Any:
    # `from __future__ import annotations` leaves text, which may name what only a type checker has imported.
    try:
        return eval(annotation, globals() | scope) if isinstance(annotation, str) else annotation
    except NameError:
        return Parameter.empty


def _choices_in(annotation: Any) -> tuple[str | None, ...]:
    """Returns the strings of a `Literal`, and None if that is allowed beside them."""
    parts = (annotation, *get_args(annotation))
    found = [choice for part in parts if get_origin(part) is Literal for choice in get_args(part)]
    return (*found, *[None] * (type(None) in parts)) if any(isinstance(choice, str) for choice in found) else ()


def _range_of(annotation: Any) -> Range:
    found = (item if isinstance(item, Range) else _range_of(item) for item in get_args(annotation))
    return next((limits for limits in found if limits is not REAL), REAL)
