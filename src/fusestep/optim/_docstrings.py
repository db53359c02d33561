"""Completes the built-in optimizers' docstrings, so that `help()` gives every argument and each is written once."""

import inspect
import re

from fusestep.optim._base import Base

_ENTRY = re.compile(r"^    (\w+)(?: \(.*?\))?: (.*(?:\n {8}.*)*)", re.MULTILINE)  # `name (type): description`
# What these mean in an optimizer that does not describe them.
_USUAL = {
    "lr": "the learning rate.",
    "betas": "the decay rates of the gradient's running mean and of its square's.",
    "eps": "is added to the denominator.",
    "weight_decay": "adds this multiple of the weights to the gradient.",
}


def add_shared_arguments(optimizer: type[Base]) -> None:
    """Extends `Args:`, the last section of an optimizer's docstring, with the usual arguments and `Base`'s."""
    if not (optimizer.__doc__ and Base.__doc__):  # under `python -OO`
        return
    description, heading, arguments = inspect.cleandoc(optimizer.__doc__).partition("\nArgs:\n")
    entries = _USUAL | dict(_ENTRY.findall(inspect.cleandoc(Base.__doc__))) | dict(_ENTRY.findall(arguments))
    lines = [f"    {name}: {entries[name]}\n" for name in inspect.signature(optimizer).parameters if name in entries]
    optimizer.__doc__ = description + heading + "".join(lines)
