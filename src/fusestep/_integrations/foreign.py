"""Recognises a framework's objects without importing it, and changes methods on one object, never on its class."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any


def is_instance(value: object, *paths: str) -> bool:
    """Returns whether a value is an instance of one of some classes, given as "module.Class". It imports nothing."""
    for path in paths:
        module, _, name = path.rpartition(".")
        if module in sys.modules and isinstance(value, getattr(sys.modules[module], name)):
            return True
    return False


def class_name(value: object) -> str:
    """Returns the name of a value's class with its module: many packages have an `AdamW`."""
    return f"{type(value).__module__}.{type(value).__qualname__}"


def in_lightning(path: str) -> list[str]:
    """Returns a path under each of the two names that Lightning is published with."""
    return [f"{package}.{path}" for package in ("lightning.pytorch", "pytorch_lightning")]


def is_stock(owner: object, name: str, *packages: str) -> bool:
    """Returns whether a method comes from one of the packages or from fusestep, and so not from the user."""
    method = getattr(owner, name)
    return str(getattr(getattr(method, "func", method), "__module__", "")).startswith((*packages, "fusestep."))


def wrap(owner: object, name: str, function: Callable[..., Any], *args: Any) -> None:
    """Replaces a method with `function(method, *args, ...)`, which pickles. Wrapping again does not nest."""
    method = getattr(owner, name)
    if isinstance(method, partial) and method.func is function:
        method = method.args[0]
    setattr(owner, name, partial(function, method, *args))
