"""Chooses how an optimizer that other code has made comes to run on kernels: by a rule of fusestep's, or recorded."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.optim import Optimizer

from fusestep._integrations import recorded
from fusestep._integrations.converting import changes_format, put_on_rule, replacement_reason, rule_refusal
from fusestep._integrations.counterparts import counterpart_of
from fusestep._integrations.foreign import class_name, is_instance
from fusestep._integrations.notices import warn_left_alone
from fusestep._integrations.recorded import Recorded
from fusestep._integrations.recorded.costs import NO_GAIN
from fusestep._integrations.skipping import skip_along
from fusestep._integrations.wrappers import ACCELERATES_WRAPPER, innermost, stepping_optimizers
from fusestep._runtime.options import AS_ADOPTED, DEFAULT_OPTIONS, check_options
from fusestep._torch_internals.optimizers import has_hook_tables, redirect_kept_steps
from fusestep.optim._base import Base

if TYPE_CHECKING:
    from fusestep.optim._typing import StepOptions, Unpack

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)

_ON_ALL_GRADIENTS = frozenset({"max_grad_norm", "norm_type", "nonfinite"})  # the options that need no kernel
_NEEDS_CONSENT = (
    "fusestep has kernels for it, but they store its state in another format. To switch, pass state_bits=8 "
    "(--state-bits 8 to run), or for a paged one offload=True, or call fusestep.convert"
)
_rule_refusals: dict[int, str] = {}  # for each optimizer that is not on its class's counterpart, by its identity


def convert(optimizer: _Optimizer, **options: "Unpack[StepOptions]") -> _Optimizer:
    """Makes any optimizer step on kernels and take step options, in place and at any point of a run. Returns it.

    Its state, groups and hooks stay, and so do the schedulers and wrappers that hold it. A class that fusestep has no
    rule for has its own `step` recorded. If that cannot be done, the step runs as before, and `explain` says why.
    An optimizer of bitsandbytes or torchao gets fusestep's format of state.

    Args:
        optimizer: a `torch.optim.Optimizer`. Of a wrapper, such as accelerate's or SAM, those inside are converted.
        options: the step options, which `fusestep.optim.Base` describes. Those not given keep their values. So
            `precision` stays PyTorch's rounding, None, unless you pass "auto". One that cannot be honoured raises.
    """
    if unknown := options.keys() - DEFAULT_OPTIONS.keys():
        raise TypeError(f"convert() takes {', '.join(DEFAULT_OPTIONS)}, but got {min(unknown)}")
    if not isinstance(innermost(optimizer), Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but is {torch.typename(innermost(optimizer))}")
    check_options(options)
    adopt_all_in(optimizer, options, is_explicit=True)
    return optimizer


def adopt_all_in(
    optimizer: Any, options: Mapping[str, Any], *, is_explicit: bool = False, in_disguise: bool = False
) -> None:
    """Adopts an optimizer, or those inside a wrapper. Warns of each that is left as it is."""
    outer = innermost(optimizer)
    inner = [each for each in stepping_optimizers(outer) if each is not outer]
    steps_too = len(inner) < len(stepping_optimizers(outer))
    if isinstance(outer, Base) or not inner:  # fusestep's own hands its options on to its parts
        shares = [(outer, options)]
    elif len(inner) == 1 and not steps_too:
        shares = [(inner[0], options)]
    else:  # one norm and one skip for all
        for_outer = {name: value for name, value in options.items() if name in _ON_ALL_GRADIENTS}
        for_inner = {name: value for name, value in options.items() if name not in for_outer}
        if steps_too:
            _refuse_any(outer, for_inner, "it steps some parameters by itself, and leaves others to those inside it")
        shares = [(each, for_inner) for each in inner] + [(outer, for_outer)] * bool(for_outer or steps_too)
    for each, share in shares:
        if reason := adopt(each, share, is_explicit=is_explicit, in_disguise=in_disguise):
            warn_left_alone(class_name(each), reason)
        elif isinstance(each, Recorded) and not is_explicit and (each is not outer or not inner):
            warn_if_not_recorded(each)
        if not in_disguise and (original := vars(type(each)).get("original")):
            redirect_kept_steps(original)
    skip_along(outer)
    if is_instance(optimizer, ACCELERATES_WRAPPER):
        optimizer.__setstate__({})  # under a scaler it keeps the bound `step`, and takes it anew here


def adopt(
    optimizer: Any, options: Mapping[str, Any], *, is_explicit: bool = False, in_disguise: bool = False
) -> str | None:
    """Adopts one optimizer, or returns why it is left as it is. An option that cannot be honoured raises.

    Args:
        optimizer: whatever a framework uses as one.
        options: those that the user has given.
        is_explicit: the user has named this very optimizer, and so accepts another format of its state.
        in_disguise: for code that does not know of fusestep, and may look the optimizer's type up.
    """
    if isinstance(optimizer, Base):
        if not in_disguise and not (reason := rule_refusal(optimizer)):
            put_on_rule(optimizer, options)
        elif not in_disguise:
            _refuse_any(optimizer, options, reason)
        return None

    may_change_format = is_explicit or options.get("state_bits") in (8, 16) or options.get("offload")
    if isinstance(optimizer, Recorded):
        if may_change_format and _rule_refusals.get(id(optimizer)) == _NEEDS_CONSENT:
            earlier = {name: x for name, x in recorded.release(optimizer).items() if x != AS_ADOPTED[name]}
            return adopt(optimizer, earlier | dict(options), is_explicit=True, in_disguise=in_disguise)
    elif reason := _unadoptable_reason(optimizer):
        return _refuse_any(optimizer, options, reason)
    elif not (reason := rule_refusal(optimizer, in_disguise)):
        if may_change_format or not changes_format(type(optimizer)):
            put_on_rule(optimizer, options, in_disguise)
            return None
        _note_refusal(optimizer, _NEEDS_CONSENT)
    elif counterpart_of(type(optimizer)):
        _note_refusal(optimizer, reason)

    if _rule_refusals.get(id(optimizer)) == _NEEDS_CONSENT and not (options and options.keys() <= _ON_ALL_GRADIENTS):
        return _refuse_any(optimizer, options, _NEEDS_CONSENT)
    recorded.adopt(optimizer, options, in_disguise=in_disguise)
    return None


def why_no_kernels(optimizer: Any, recording_refusal: str | None = None) -> str:
    """Returns why an optimizer that is on no rule of fusestep's runs its own step. A recorded one has a refusal."""
    refusal = _rule_refusals.get(id(optimizer))
    if recording_refusal and refusal != _NEEDS_CONSENT:
        return f"{refusal}. Nor can its own step be recorded: {recording_refusal}" if refusal else recording_refusal
    return refusal or _unadoptable_reason(optimizer) or "it has not been converted. Pass it to fusestep.convert"


def warn_if_not_recorded(optimizer: Recorded) -> None:
    """Has it warn, once it is clear that its step will not be recorded."""

    def warn(given_up: Any, reason: str) -> None:
        if reason != NO_GAIN or id(given_up) in _rule_refusals:  # or nothing is lost
            warn_left_alone(class_name(given_up), why_no_kernels(given_up, reason))

    recorded.on_giving_up(optimizer, warn)


def _unadoptable_reason(optimizer: Any) -> str | None:
    if not isinstance(optimizer, Optimizer):
        return "it is no torch.optim.Optimizer"
    if not has_hook_tables(optimizer):
        return "it has not called the constructor of torch.optim.Optimizer"
    return replacement_reason(optimizer)


def _note_refusal(optimizer: Optimizer, reason: str) -> None:
    if id(optimizer) not in _rule_refusals:
        weakref.finalize(optimizer, _rule_refusals.pop, id(optimizer))
    _rule_refusals[id(optimizer)] = reason


def _refuse_any(optimizer: Any, options: Mapping[str, Any], reason: str | None) -> str | None:
    """Raises if there are options, since they would be ignored. Else returns the reason."""
    if options:
        raise ValueError(f"cannot give {class_name(optimizer)} {' and '.join(options)}: {reason}")
    return reason
