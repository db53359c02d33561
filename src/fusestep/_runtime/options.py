"""What is asked of a step beyond its rule: clipping, a check for infinities, and a scaler's attributes."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple, get_args

from torch import Tensor

from fusestep._compiler.passes.scaling import Pass, Statistics, largest_norm_for_one_factor
from fusestep._native import Number
from fusestep._runtime.arguments import read_norm, read_number, read_order, read_scalar
from fusestep._runtime.device_support import is_on_host
from fusestep._runtime.norms import Norm
from fusestep._runtime.state.storage import Storage, storage_of

Nonfinite = Literal["propagate", "skip", "raise"]
_POLICIES = get_args(Nonfinite)

DEFAULT_OPTIONS: Final = {
    "max_grad_norm": None,
    "norm_type": 2.0,
    "nonfinite": "propagate",
    "precision": "auto",
    "state_bits": "auto",
    "lazy": False,
    "offload": False,
}
"""The arguments that every optimizer has beyond PyTorch's, and their defaults."""

AS_ADOPTED: Final = DEFAULT_OPTIONS | Storage()._asdict()
"""Their values in an optimizer that other code has made, and that is to step as it did."""

FIND_INF: Final = object()
"""In place of `found_inf`: the step is to look for infinities itself, and to skip if there are any."""

_IMMUTABLE = (float, type(None), int)


class StepOptions(NamedTuple):
    """One step's options, checked."""

    max_norm: Number = math.inf
    order: float = 2.0
    nonfinite: Nonfinite = "propagate"
    measures: bool = False  # whether the step needs a norm
    given_norm: Norm | None = None
    scale: Number = 1.0
    found_inf: Number = 0.0
    measured_order: float | None = None  # of the norm that the step itself has to take
    may_skip: bool = False
    passes: int = 0  # those that do not depend on what is measured
    # Where the host knows all but the norm, which is usual: those statistics, and the norm up to which they suffice.
    statistics: Statistics | None = Statistics()
    largest_norm: float = math.inf


PLAIN = StepOptions()


def check_options(options: Mapping[str, Any]) -> None:
    """Raises for a bad value. Those that are left out count as their defaults."""
    chosen: dict[str, Any] = {**AS_ADOPTED, **without_auto_bits(options)}
    read_options(chosen["max_grad_norm"], chosen["norm_type"], chosen["nonfinite"])
    storage_of({}, chosen)
    if not isinstance(chosen["offload"], bool):
        raise TypeError(f"offload must be True or False, but is {chosen['offload']!r}")


def differing_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those options that would change an adopted optimizer. Raises for a bad value."""
    check_options(given)
    return {name: value for name, value in without_auto_bits(given).items() if value != AS_ADOPTED[name]}


def without_auto_bits(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options less `state_bits="auto"`, which leaves the width as it is."""
    return {name: value for name, value in options.items() if not (name == "state_bits" and value == "auto")}


def read_options(
    max_grad_norm: Any = None,
    norm_type: Any = 2.0,
    nonfinite: Any = "propagate",
    grad_norm: Any = None,
    grad_scale: Any = None,
    found_inf: Any = None,
) -> StepOptions:
    """Checks the arguments, which are named as the user knows them. Returns `PLAIN` if they ask for nothing."""
    is_usual = grad_norm is grad_scale is found_inf is None and type(nonfinite) is str
    if is_usual and type(max_grad_norm) in _IMMUTABLE and type(norm_type) in _IMMUTABLE:
        return _remembered(max_grad_norm, norm_type, nonfinite, None, None, None)
    return _read(max_grad_norm, norm_type, nonfinite, grad_norm, grad_scale, found_inf)


def _read(
    max_grad_norm: Any, norm_type: Any, nonfinite: Any, grad_norm: Any, grad_scale: Any, found_inf: Any
) -> StepOptions:
    order = read_order(norm_type)
    if nonfinite not in _POLICIES:
        raise ValueError(f"nonfinite must be 'propagate', 'skip' or 'raise', but is {nonfinite!r}")
    passes, given_norm = 0, None
    max_norm: Number = math.inf
    scale: Number = 1.0
    if isinstance(max_grad_norm, Tensor) and not is_on_host(max_grad_norm):  # it stays there, unchecked
        max_norm, passes = read_scalar("max_grad_norm", max_grad_norm), Pass.CLIP
    elif max_grad_norm is not None:
        max_norm = read_number("max_grad_norm", max_grad_norm)
        if not max_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, but is {max_grad_norm!r}: None turns clipping off")
        passes = Pass.CLIP if max_norm < math.inf else 0
    if grad_norm is not None:
        given_norm = read_norm("grad_norm", grad_norm)
        if isinstance(given_norm.value, Tensor):  # the step's result is read later, when the caller may have reused it
            given_norm = given_norm._replace(value=given_norm.value.clone())
    if grad_scale is not None:
        scale = read_scalar("grad_scale", grad_scale)
        passes |= Pass.UNSCALE | Pass.STORE_UNSCALED
    finds_inf = found_inf is FIND_INF
    if finds_inf or (found_inf is not None and given_norm):  # under a scaler, an overflow is routine
        nonfinite = "skip"
    found = 0.0 if found_inf is None or finds_inf else read_scalar("found_inf", found_inf)
    measures = max_grad_norm is not None or nonfinite != "propagate"
    may_skip = nonfinite == "skip" or isinstance(found, Tensor) or found != 0
    if not (measures or given_norm or passes or may_skip):
        return PLAIN
    statistics, largest_norm = None, 0.0
    if isinstance(max_norm, float) and isinstance(scale, float) and isinstance(found, float):
        statistics = None if found or given_norm else Statistics(scale, max_norm=max_norm, norm_scale=scale)
        largest_norm = largest_norm_for_one_factor(max_norm, scale)
    # A given norm need not cover all of these gradients, so a scaler's step still has to look for infinities.
    measured_order = (math.inf if finds_inf else None) if given_norm else (order if measures else None)
    asked = max_norm, order, nonfinite, measures, given_norm, scale, found, measured_order, may_skip, passes
    return StepOptions(*asked, statistics, largest_norm)


_remembered = lru_cache(_read)
