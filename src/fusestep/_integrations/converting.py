"""Makes an existing PyTorch optimizer one of fusestep's, by changing its class."""

import copy
import copyreg
import inspect
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar, cast

import torch
from torch.optim import Optimizer

from fusestep import optim
from fusestep._integrations.foreign import class_name, is_instance
from fusestep._integrations.wrappers import ACCELERATES_WRAPPER, innermost
from fusestep._runtime.groups import params_of
from fusestep._runtime.interrupts import Uninterrupted
from fusestep._runtime.measuring import NO_RESULT
from fusestep._runtime.options import AS_ADOPTED, DEFAULT_OPTIONS, check_options, without_auto_bits
from fusestep._runtime.planning import checked_settings
from fusestep._runtime.state import conversion
from fusestep._runtime.state.migrations import HIDDEN_KEY, OPTIONS_KEY
from fusestep._runtime.state.storage import IGNORES_GROUPS, Storage
from fusestep._runtime.state.store import Hidden, Store
from fusestep._torch_internals.optimizers import has_own_step, renew_step_wrapper, unwrapped_step
from fusestep.optim._base import Base
from fusestep.optim._transformers_adafactor import TransformersAdafactor

if TYPE_CHECKING:
    from fusestep.optim._typing import StepOptions, Unpack

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)

COUNTERPARTS: dict[type[Optimizer], type[Base]] = {
    getattr(torch.optim, name): ours
    for name in torch.optim.__all__
    if isinstance(ours := getattr(optim, name), type) and issubclass(ours, Base)
}
"""fusestep's class for each of PyTorch's."""

_OF_OTHER_PACKAGES = {"transformers.optimization.Adafactor": TransformersAdafactor}  # by name, to import nothing
_UNDER_PATCH = AS_ADOPTED | {IGNORES_GROUPS: True}


def convert(optimizer: _Optimizer, **options: "Unpack[StepOptions]") -> _Optimizer:
    """Makes a PyTorch optimizer one of fusestep's, in place and at any point of a run. Returns it.

    Its state, groups and hooks stay, and so do the schedulers and wrappers that hold it. The wrappers of accelerate and
    Lightning, and a ZeroRedundancyOptimizer, have the optimizer inside them converted.

    Args:
        optimizer: of a class that fusestep has too, or of a subclass that leaves `step` alone.
        options: `max_grad_norm`, `norm_type`, `nonfinite`, `precision`, `state_bits` and `lazy`. Those not given keep
            their values. So `precision` stays PyTorch's rounding, None, unless you pass "auto".
    """
    if unknown := options.keys() - DEFAULT_OPTIONS.keys():
        raise TypeError(f"convert() takes {', '.join(DEFAULT_OPTIONS)}, but got {min(unknown)}")
    inner = innermost(optimizer)
    if not isinstance(inner, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but is {torch.typename(inner)}")
    if reason := _step_reason(inner):
        raise TypeError(
            f"cannot convert {class_name(inner)}: {reason}. If it wraps another optimizer, convert that one, before "
            "other code gets it. An element-wise update can be written on fusestep.optim.Base"
        )
    if reason := _attribute_reason(inner) or _layout_reason(inner):
        raise ValueError(f"cannot convert {class_name(inner)}: {reason}")
    kind = _converted_class(inner)
    check_options(options)
    chosen = without_auto_bits(options)
    present = {name: inner._step_options[name] for name in AS_ADOPTED} if isinstance(inner, Base) else dict(AS_ADOPTED)
    checked_settings(kind._rule, inner.param_groups, present | chosen)

    store = Store(
        kind._rule, inner.param_groups, inner.state, present, inner._hidden if isinstance(inner, Base) else Hidden()
    )
    with Uninterrupted():
        conversion.assign(store, {name: chosen[name] for name in Storage._fields if name in chosen})
        _change_class(inner, kind, present | chosen, store.hidden)
    if is_instance(optimizer, ACCELERATES_WRAPPER):
        optimizer.__setstate__({})  # under a scaler it keeps the bound `step`, and takes it anew here
    return optimizer


def unsupported_reason(optimizer: Optimizer) -> str | None:
    """Returns why `convert` would refuse this optimizer, or None."""
    if reason := _step_reason(optimizer) or _attribute_reason(optimizer) or _layout_reason(optimizer):
        return reason
    try:
        checked_settings(_converted_class(optimizer)._rule, optimizer.param_groups, _UNDER_PATCH)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def convert_in_disguise(optimizer: Optimizer) -> None:
    """Converts an optimizer whose class has a counterpart, so that its type still equals that class."""
    original: Any = type(optimizer)
    _change_class(optimizer, _lookalike_of(original), _UNDER_PATCH, Hidden())


def counterpart_of(kind: type) -> Any:
    """Returns fusestep's class for one of PyTorch's or of another package, or None. A subclass has none."""
    return COUNTERPARTS.get(kind) or _OF_OTHER_PACKAGES.get(f"{kind.__module__}.{kind.__qualname__}")


def _change_class(optimizer: Optimizer, kind: type[Base], options: dict[str, Any], hidden: Hidden) -> None:
    was_pytorchs = not isinstance(optimizer, Base)
    optimizer.__class__ = kind
    vars(optimizer).setdefault("_step_result", NO_RESULT)
    vars(optimizer).update(_step_options=dict(options), _hidden=hidden)
    if was_pytorchs:
        renew_step_wrapper(optimizer)


def _step_reason(optimizer: Optimizer) -> str | None:
    if isinstance(optimizer, Base):
        return None
    kind = type(optimizer)
    theirs = _known_base(kind)
    for name in ("step", "zero_grad") if theirs else ():
        if not _is_defined_in(getattr(theirs, name), ("torch.", theirs.__module__)):
            return f"other code has replaced `{name}` on PyTorch's class, and would no longer be called"
    if theirs is None or has_own_step(kind, theirs):
        return "it has its own step, which fusestep has no kernel for"
    if unwrapped_step(optimizer) is not kind.step:
        return "other code has replaced its `step`, and would go on calling PyTorch's"
    return None


def _is_defined_in(function: Any, modules: tuple[str, ...]) -> bool:
    """Whether a function and all that it wraps are. `__module__` cannot tell, since `functools.wraps` copies it."""
    is_there = getattr(function, "__globals__", {}).get("__name__", "").startswith(modules)
    return is_there and (not hasattr(function, "__wrapped__") or _is_defined_in(function.__wrapped__, modules))


def _attribute_reason(optimizer: Optimizer) -> str | None:
    owners = [optimizer, *(base for base in type(optimizer).__mro__ if not issubclass(base, Base))]
    clashes = DEFAULT_OPTIONS.keys() & {name for owner in owners for name in vars(owner)}
    return f"it has an attribute {min(clashes)}, which would change meaning" if clashes else None


def _layout_reason(optimizer: Optimizer) -> str | None:
    for position, param in enumerate(params_of(optimizer.param_groups)):
        if param.requires_grad and (param.is_nested or param.layout not in (torch.strided, torch.sparse_coo)):
            return (
                f"parameter {position} is {'nested' if param.is_nested else param.layout}, which fusestep cannot step"
            )
    return None


def _converted_class(optimizer: Optimizer) -> type[Base]:
    kind: Any = type(optimizer)
    if isinstance(optimizer, Base) and not (isinstance(optimizer, Disguised) and "original" in vars(kind)):
        return type(optimizer)
    original: Any = optimizer.original if isinstance(optimizer, Disguised) else kind
    return COUNTERPARTS.get(original) or _with_our_step(original)


def _known_base(kind: type) -> Any:
    """Returns the nearest base class that fusestep has a counterpart of, or None."""
    return next((base for base in kind.__mro__ if counterpart_of(base)), None)


class Disguised:
    """Goes first among the bases of a class that cannot be imported, and pickles as the one that it stands for."""

    original: ClassVar[type[Optimizer]]
    _has_options: Callable[[], bool]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "original" not in vars(type(self)):  # a subclass of a disguise
            return super().__reduce_ex__(protocol)
        state: Any = self.__getstate__()
        if self._has_options():
            return _blank, (self.original,), state
        del state[OPTIONS_KEY], state[HIDDEN_KEY]  # so that it loads without fusestep
        return copyreg._reconstructor, (self.original, object, None), state  # type: ignore[attr-defined] # noqa: SLF001

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[attr-defined]
        return twin


class _EqualToOriginal(type):
    """The metaclass under `patch()`. It makes `type(optimizer)` a match for PyTorch's class in a list, set or dict."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("original", cls) is other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("original", cls))


def _reduce_class(kind: type) -> Any:
    """Pickles such a class as PyTorch's: copying a class gives the class itself. A subclass is pickled by name."""
    return (copy.copy, (vars(kind)["original"],)) if "original" in vars(kind) else kind.__qualname__


copyreg.pickle(_EqualToOriginal, _reduce_class)


class _Absent:
    """Hides a base's attribute, until one is assigned to the object."""

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        raise AttributeError("an optimizer made under patch() has no step options: pass them to fusestep.convert")


@cache
def _with_our_step(original: type[Optimizer]) -> type[Base]:
    """Returns a subclass of a user's or another package's class, with its counterpart's step and the step options."""
    ours = counterpart_of(_known_base(original))
    return type(original.__name__, (Disguised, original, ours), _members(original))


@cache
def _lookalike_of(original: Any) -> type[Base]:
    """Returns the class for `patch()`. It has no step options: the script may use their names for something else."""
    bases = (Disguised, COUNTERPARTS[original]) if original in COUNTERPARTS else (_with_our_step(original),)
    members = _members(original) | dict.fromkeys(DEFAULT_OPTIONS, _Absent()) | {"_step_flattened": _revert}
    return cast(type[Base], _EqualToOriginal(original.__name__, bases, members))


def _revert(optimizer: Any, _: Exception) -> None:
    """Gives an optimizer its own class back, which takes this step and all later ones as it would without `patch()`."""
    optimizer.__class__ = optimizer.original
    renew_step_wrapper(optimizer)
    with torch.no_grad():  # the hooks are running already
        inspect.unwrap(type(optimizer).step)(optimizer)


def _members(original: type[Optimizer]) -> dict[str, Any]:
    return {"original": original, "step": Base.step, "__module__": original.__module__}


def _blank(original: Any) -> Base:
    """Pickles call this by name, so it must stay in this module."""
    return object.__new__(COUNTERPARTS.get(original) or _with_our_step(original))
