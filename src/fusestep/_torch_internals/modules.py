"""How a module keeps its parameters, buffers and children."""

from typing import Any

from torch.nn import Module

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
"""The names of a module's dicts."""

_LISTING_METHODS = ("parameters", "named_parameters", "named_buffers", "_named_members")


def overrides_listing(module: Module) -> bool:
    """Whether a module lists its tensors in its own way. On a child these methods are never called."""
    kind, attributes = type(module), vars(module)
    return any(name in attributes or getattr(kind, name) is not getattr(Module, name) for name in _LISTING_METHODS)


def is_replica(module: Any) -> bool:
    """Whether `nn.DataParallel` made this copy, whose parameters get no gradients."""
    return bool(getattr(module, "_is_replica", False))
