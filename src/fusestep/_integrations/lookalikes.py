"""Subclasses that pass for the class that they stand for, as in `type(optimizer) in (Adam, AdamW)`."""

import copy
import copyreg
from functools import cache
from typing import Any


class _EqualToOriginal(type):
    """Makes a class a match for its `original` in a list, set or dict."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("original", cls) is other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("original", cls))


def lookalike(original: type, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
    """Returns a class that has the name of `original`, equals it, and pickles as it."""
    names = {"original": original, "__module__": original.__module__, "__qualname__": original.__qualname__}
    return _metaclass_beside(type(original))(original.__name__, bases, names | members)


@cache
def _metaclass_beside(theirs: type) -> type:
    metaclass: type = _EqualToOriginal
    if not issubclass(_EqualToOriginal, theirs):  # as for an abstract base class
        metaclass = type(theirs.__name__, (_EqualToOriginal, theirs), {})
    copyreg.pickle(metaclass, _reduce_class)
    return metaclass


def _reduce_class(kind: type) -> Any:
    """Copying a class gives the class itself. A subclass is pickled by name."""
    return (copy.copy, (vars(kind)["original"],)) if "original" in vars(kind) else kind.__qualname__
