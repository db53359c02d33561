"""Makes an existing PyTorch optimizer one of fusestep's, by changing its class."""

import copy
import copyreg
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch.optim import Optimizer

from fusestep import optim
from fusestep._integrations.foreign import in_lightning, is_instance
from fusestep._runtime.collecting import checked_settings
from fusestep._runtime.decision import NOTHING_TO_TELL
from fusestep._runtime.request import EXTRAS, check_extras
from fusestep._torch_internals import has_own_step, renew_step_wrapper, unwrapped_step
from fusestep.optim._base import Base

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)
_ACCELERATES_WRAPPER = "accelerate.optimizer.AcceleratedOptimizer"

COUNTERPARTS: dict[type[Optimizer], type[Base]] = {
    getattr(torch.optim, name): ours
    for name in torch.optim.__all__
    if isinstance(ours := getattr(optim, name), type) and issubclass(ours, Base)
}


def convert(optimizer: _Optimizer, **extras: Any) -> _Optimizer:
    """Makes a PyTorch optimizer one of fusestep's, in place and at any point of a run. Returns it.

    Its state, groups and hooks stay, and so do the schedulers and wrappers that hold it. The wrappers of accelerate and
    Lightning, and a ZeroRedundancyOptimizer, have the optimizer inside them converted.

    Args:
        optimizer: of a class that fusestep has too, or of a subclass that leaves `step` alone.
        extras: `max_grad_norm`, `norm_type`, `nonfinite` and `precision`. Those not given keep their values.
    """
    if unknown := extras.keys() - EXTRAS.keys():
        raise TypeError(f"convert() takes {', '.join(EXTRAS)}, but got {min(unknown)}")
    inner = innermost(optimizer)
    kind = _converted_class(inner)
    chosen: dict[str, Any] = (inner._extras if isinstance(inner, Base) else EXTRAS) | extras
    owners = [inner, *(base for base in type(inner).__mro__ if not issubclass(base, Base))]
    if clashes := EXTRAS.keys() & {name for owner in owners for name in vars(owner)}:
        raise ValueError(f"cannot convert: the optimizer has an attribute {min(clashes)}, which would change meaning")
    check_extras(chosen)
    checked_settings(kind._rule, inner.param_groups, chosen["precision"])

    become(inner, kind, chosen)
    if is_instance(optimizer, _ACCELERATES_WRAPPER):
        optimizer.__setstate__({})  # under a scaler it keeps the bound `step`, and takes it anew here
    return optimizer


def innermost(optimizer: Any) -> Any:
    if is_instance(optimizer, "torch.distributed.optim.zero_redundancy_optimizer.ZeroRedundancyOptimizer"):
        return optimizer.optim
    if is_instance(optimizer, _ACCELERATES_WRAPPER, *in_lightning("core.optimizer.LightningOptimizer")):
        return innermost(optimizer.optimizer)
    return optimizer


def become(optimizer: Optimizer, kind: type[Base], extras: dict[str, Any]) -> None:
    was_pytorchs = not isinstance(optimizer, Base)
    optimizer.__class__ = kind
    vars(optimizer).setdefault("_outcome", NOTHING_TO_TELL)
    vars(optimizer)["_extras"] = dict(extras)
    if was_pytorchs:
        renew_step_wrapper(optimizer)


def _converted_class(optimizer: Any) -> type[Base]:
    kind = type(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but is {torch.typename(optimizer)}")
    if isinstance(optimizer, Disguised) and "original" in vars(kind):
        return COUNTERPARTS.get(optimizer.original, kind)
    if isinstance(optimizer, Base):
        return kind
    theirs = _pytorchs_base(kind)
    if theirs is None or has_own_step(kind, theirs):
        raise TypeError(
            f"cannot convert {kind.__name__}: it has its own step, which fusestep has no kernel for. If it wraps "
            "another optimizer, convert that one. An element-wise update can be written on fusestep.optim.Base"
        )
    if unwrapped_step(optimizer) is not kind.step:
        raise TypeError(
            f"cannot convert this {kind.__name__}: other code has replaced its `step`, and would go on calling "
            "PyTorch's. Convert it before that code gets it"
        )
    return COUNTERPARTS[theirs] if kind is theirs else disguised(kind, COUNTERPARTS[theirs])


def _pytorchs_base(kind: type) -> Any:
    """The nearest that has a counterpart, or None."""
    return next((base for base in kind.__mro__ if base in COUNTERPARTS), None)


class Disguised:
    """Goes first among the bases of a class that cannot be imported, and pickles as the one that it stands for."""

    original: ClassVar[type[Optimizer]]
    _extras: dict[str, Any]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "original" not in vars(type(self)):  # a subclass of a disguise
            return super().__reduce_ex__(protocol)
        state: Any = self.__getstate__()
        if self._extras != EXTRAS:
            return _blank, (self.original,), state
        del state["_extras"]  # so that it loads without fusestep
        return copyreg._reconstructor, (self.original, object, None), state  # type: ignore[attr-defined] # noqa: SLF001

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[attr-defined]
        return twin


class _Absent:
    """Hides a base's attribute, until one is assigned to the object."""

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        raise AttributeError("an optimizer made under patch() has no extras: pass them to fusestep.convert")


def _disguised(original: type[Optimizer], ours: type[Base]) -> type[Base]:
    members: dict[str, Any] = {"original": original, "step": ours.step}
    if issubclass(ours, original):  # made by code that knows of no extras, and may keep its own under their names
        return type(original.__name__, (Disguised, ours), members | dict.fromkeys(EXTRAS, _Absent()))
    return type(original.__name__, (Disguised, original, ours), members)


disguised: Callable[..., type[Base]] = cache(_disguised)


def _blank(original: type[Optimizer]) -> Base:
    return object.__new__(disguised(original, COUNTERPARTS[_pytorchs_base(original)]))
