"""Chooses how an optimizer that other code has made comes to run on kernels."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.optim import Optimizer

from fusestep._integrations.converting import changes_format, put_on_rule, rule_refusal
from fusestep._integrations.foreign import class_name, is_instance
from fusestep._integrations.wrappers import ACCELERATES_WRAPPER, innermost
from fusestep._runtime.options import DEFAULT_OPTIONS, check_options
from fusestep.optim._base import Base

if TYPE_CHECKING:
    from fusestep.optim._typing import StepOptions, Unpack

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)

_NEEDS_CONSENT = (
    "fusestep has kernels for it, but they store its state in another format. To switch, pass state_bits=8 "
    "(--state-bits 8 to run), or for a paged one offload=True, or call fusestep.convert"
)


def convert(optimizer: _Optimizer, **options: "Unpack[StepOptions]") -> _Optimizer:
    """Makes a PyTorch optimizer one of fusestep's, in place and at any point of a run. Returns it.

    Its state, groups and hooks stay, and so do the schedulers and wrappers that hold it. The wrappers of accelerate and
    Lightning, and a ZeroRedundancyOptimizer, have the optimizer inside them converted.

    Args:
        optimizer: of a class that fusestep has too, or of a subclass that leaves `step` alone.
        options: `max_grad_norm`, `norm_type`, `nonfinite`, `precision`, `state_bits`, `lazy` and `offload`. Those not
            given keep their values. So `precision` stays PyTorch's rounding, None, unless you pass "auto".
    """
    if unknown := options.keys() - DEFAULT_OPTIONS.keys():
        raise TypeError(f"convert() takes {', '.join(DEFAULT_OPTIONS)}, but got {min(unknown)}")
    inner = innermost(optimizer)
    if not isinstance(inner, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but is {torch.typename(inner)}")
    if reason := rule_refusal(inner):
        raise TypeError(
            f"cannot convert {class_name(inner)}: {reason}. If it wraps another optimizer, convert that one, before "
            "other code gets it"
        )
    check_options(options)
    put_on_rule(inner, options)
    if is_instance(optimizer, ACCELERATES_WRAPPER):
        optimizer.__setstate__({})  # under a scaler it keeps the bound `step`, and takes it anew here
    return optimizer


def reason_for_leaving(optimizer: Optimizer, options: Mapping[str, Any], in_disguise: bool) -> str | None:
    """Returns why an optimizer is not converted unless the user calls `convert`, or None."""
    has_consent = options.get("state_bits") or options.get("offload")
    lacks_consent = not isinstance(optimizer, Base) and changes_format(type(optimizer)) and not has_consent
    return rule_refusal(optimizer, in_disguise) or (_NEEDS_CONSENT if lacks_consent else None)
