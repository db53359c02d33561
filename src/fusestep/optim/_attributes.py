"""The kinds of attribute that an optimizer has beyond PyTorch's."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from fusestep._runtime.options import AS_ADOPTED, check_options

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
            instance._step_options = dict(AS_ADOPTED)
        instance._step_options[self.name] = value


class StorageOption(Option[_T]):
    """Converts or moves the state when it is assigned, so that memory and the next checkpoint follow at once."""

    def __set__(self, instance: Any, value: _T) -> None:
        check_options({self.name: value})
        if hasattr(instance, "param_groups"):
            instance._set_option(self.name, value)
        else:
            super().__set__(instance, value)
