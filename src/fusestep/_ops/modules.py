"""Finds a module's live tensors, several times as fast as `module.parameters()`."""

from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from fusestep._native._C import dicts_hold, module_tensors
from fusestep._torch_internals.modules import BUFFERS, CHILDREN, PARAMETERS, overrides_listing


def parameters_of(module: Module) -> list[Tensor]:
    """Returns `list(module.parameters())`."""
    found = None if is_dynamo_compiling() else _walk(module, PARAMETERS)
    return list(module.parameters()) if found is None else found


def tensors_of(module: Module) -> tuple[list[Tensor], list[Any]]:
    """Returns a module's parameters and then its buffers, and an outline of their names.

    If two modules have equal outlines, their tensors have the same names in the same order.
    """
    outline: list[Any] = []
    params, buffers = _walk(module, PARAMETERS, outline), _walk(module, BUFFERS, outline)
    if params is None or buffers is None:
        named = named_tensors(module)
        return list(named.values()), list(named)
    return params + buffers, outline


def named_tensors(module: Module) -> dict[str, Tensor]:
    """Returns the same tensors by name, at PyTorch's speed."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _walk(module: Module, kind: str, outline: list[Any] | None = None) -> list[Tensor] | None:
    """Returns None where only PyTorch's methods can tell: for a ScriptModule, or a module that overrides them."""
    if overrides_listing(module):
        return None
    return module_tensors(module, kind, CHILDREN, "named_modules", Module.named_modules, outline)


class ParameterSnapshot:
    """A module's parameters, for a caller that needs them at every step.

    It keeps each module's attributes, and what its dicts of parameters and children held. Checking that they still hold
    the same needs no walk, and notices when a parameter, a child or a whole dict has been added, replaced or removed.
    """

    def __init__(self, module: Module) -> None:
        self.module, self.params = module, parameters_of(module)
        self._attributes = [] if _walk(module, PARAMETERS) is None else list(map(vars, module.modules()))
        self._members = [member for members in self._dicts() for member in dict.values(members)]

    def is_current(self, module: Module) -> bool:
        """Whether `params` are this module's parameters now."""
        if module is not self.module:
            return False
        if self._attributes:
            return dicts_hold(self._dicts(), self._members)
        return list(map(id, module.parameters())) == list(map(id, self.params))

    def _dicts(self) -> list[dict[str, Any]]:
        return [*map(itemgetter(PARAMETERS), self._attributes), *map(itemgetter(CHILDREN), self._attributes)]
