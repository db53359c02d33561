"""The kinds of attribute that an optimizer has beyond PyTorch's."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from fusestep._compiler.passes.state_bits import StateBits, check_state_bits
from fusestep._runtime import small_state
from fusestep._runtime.options import DEFAULT_OPTIONS

_T = TypeVar("_T")


class Computed(Generic[_T]):
    """A property that a subclass or a trainer may shadow with an attribute of its own."""

    def __init__(self, getter: Callable[[Any], _T]) -> None:
        self.getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: Any, owner: type) -> _T:
        return self if instance is None else self.getter(instance)  # type: ignore[return-value]


class Option(Generic[_T]):
    """An attribute that is kept in `_step_options`, where an assignment through a forwarding wrapper reaches it too."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> _T:
        return self if instance is None else instance._step_options[self.name]  # type: ignore[return-value]

    def __set__(self, instance: Any, value: _T) -> None:
        if not hasattr(instance, "_step_options"):  # a subclass's constructor, before this class's
            instance._step_options = dict(DEFAULT_OPTIONS)
        instance._step_options[self.name] = value


class StateBitsOption(Option[StateBits]):
    """Converts the existing state when it is assigned, so that memory and the next checkpoint follow at once."""

    def __set__(self, instance: Any, value: StateBits) -> None:
        check_state_bits(value)
        old = getattr(instance, "_step_options", DEFAULT_OPTIONS)
        if value != old[self.name] and getattr(instance, "state", None):
            options, was_small = old | {self.name: value}, old[self.name] is not None
            small_state.convert_all(instance._rule, instance.param_groups, instance.state, options, was_small)
        super().__set__(instance, value)
