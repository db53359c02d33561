"""Keeps the rest of a `backward()` from reading a parameter that has been updated.

Autograd itself notices where it had saved the parameter. It cannot notice where activation checkpointing computes with
it again, without a gradient flowing back: through `detach()`, say. So until `backward()` returns, such a parameter has
a class that refuses to give its values.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from fusestep._torch_internals.modes import flattened, without_subclass_handlers

_HARMLESS = {
    *("size", "dim", "stride", "numel", "element_size", "get_device", "data_ptr", "__len__", "__hash__"),
    *("is_floating_point", "is_complex", "is_contiguous", "__set__"),
}
_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}  # the attributes that give values


class Marks:
    """The parameters that have such a class."""

    def __init__(self, name_of: Callable[[Tensor], str]) -> None:
        self._name_of = name_of
        self._marked: dict[int, tuple[Tensor, type]] = {}

    def add(self, params: list[Tensor]) -> None:
        for param in params:
            _, kind = self._marked.setdefault(id(param), (param, type(param)))
            _names[id(param)] = self._name_of
            param.__class__ = _spent_class(kind)

    def clear(self) -> None:
        for key, (param, kind) in self._marked.items():
            param.__class__ = kind
            _names.pop(key, None)
        self._marked.clear()


_names: dict[int, Callable[[Tensor], str]] = {}


@cache
def _spent_class(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__slots__": (), "__torch_function__": classmethod(_refuse_reading)})


def _refuse_reading(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = getattr(function, "__name__", "")
    is_harmless = function.__self__.__name__ not in _VIEWS if name == "__get__" else name in _HARMLESS
    if name in ("to", "type_as", "expand_as", "view_as", "reshape_as"):
        read = args[:1]
    else:
        read = () if is_harmless or name.startswith("new_") or name.endswith("_like") else flattened((args, kwargs))
    spent = [arg for arg in read if id(arg) in _names]
    if spent:
        raise RuntimeError(
            f"step_in_backward has updated {_names[id(spent[0])](spent[0])}, and backward() now reads it again (in "
            f"{name}). A hook may do so, and so does activation checkpointing where no gradient flows back to a "
            "weight, or with use_reentrant=True or without early stopping. Such a model needs an ordinary step"
        )
    with without_subclass_handlers():
        return function(*args, **(kwargs or {}))
