"""Steps, saves and loads a part of `Combined` that has a step of its own. It keeps its own dict of state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final

from torch import Tensor
from torch.optim import Optimizer

from fusestep._compiler.frontend.rule_by_group import IDLE
from fusestep._compiler.passes.scaling import Pass, Statistics, clip_factor, reciprocal
from fusestep._native import Path
from fusestep._ops.gradients import gradients_of
from fusestep._runtime.distributed import sharding
from fusestep._runtime.distributed.shards import is_distributed
from fusestep._runtime.groups import IGNORES_FLAGS, Groups, params_of
from fusestep._runtime.measuring import StepResult, measure
from fusestep._runtime.options import AS_ADOPTED, PLAIN, StepOptions, read_options
from fusestep._runtime.planning import plan_step
from fusestep._runtime.state.storage import IGNORES_GROUPS
from fusestep._runtime.state.store import States
from fusestep._runtime.tensor_list import SCALE
from fusestep._runtime.validation import validate
from fusestep._torch_internals.checkpoints import metadata_of, with_metadata
from fusestep.optim._parts import PART

_EXTRAS: Final = "parts"  # in a checkpoint, maps a part's index to what it saves besides groups and parameters' state


def measure_all(groups: Groups, options: StepOptions) -> StepResult:
    """Measures the gradients of all groups as a step would, and writes nothing."""
    plan = plan_step(IDLE, groups, {}, AS_ADOPTED | {IGNORES_GROUPS: True, IGNORES_FLAGS: True})
    ranks = sharding.localize(plan, options, groups, IDLE) if is_distributed() else None
    if plan.flagged_count:
        validate(plan, groups)
    return measure(plan, options, groups, ranks)


def with_measured_norm(options: StepOptions, result: StepResult) -> StepOptions:
    """Returns options that clip by the norm that `measure_all` found, for a step that will not be skipped."""
    if options is PLAIN:
        return options
    clips, unscales = options.passes & Pass.CLIP, options.passes & Pass.UNSCALE
    max_norm, norm = (options.max_norm, result.grad_norm()) if clips else (None, None)
    return read_options(max_norm, options.order, "propagate", norm, options.scale if unscales else None)


def unscale_and_clip(groups: Groups, options: StepOptions, statistics: Statistics) -> None:
    """Does to the gradients, in place, what a step of fusestep's does as it reads them."""
    factor = reciprocal(statistics.scale)
    if options.passes & Pass.CLIP:
        factor = factor * clip_factor(statistics.max_norm, statistics.unscaled_norm())
    if not isinstance(factor, float) or factor != 1:
        gradients_of(params_of(groups), SCALE, Path.KERNEL).rewrite(factor)


@contextmanager
def holding_its_state(part: Optimizer, states: States) -> Iterator[None]:
    """Gives a part the state that users have assigned or deleted through the combination, and takes back its own."""
    for param in params_of(part.param_groups):
        if (state := states.get(param)) is None:
            part.state.pop(param, None)
        else:
            part.state[param] = state
    try:
        yield
    finally:
        _publish_state(part, states)


def _publish_state(part: Optimizer, states: States) -> None:
    """Puts a part's state into the combination's."""
    states.update({key: state for key, state in part.state.items() if isinstance(key, Tensor)})


def save(part: Optimizer, index: int, states: States, checkpoint: dict[str, Any]) -> None:
    """Puts a part's own checkpoint into the combination's, in place of its live state."""
    with holding_its_state(part, states):
        saved = part.state_dict()
    groups = [group for group in checkpoint["param_groups"] if group[PART] == index]
    keys = dict(zip(params_of(saved.get("param_groups", ())), params_of(groups), strict=False))
    for key in params_of(groups):
        checkpoint["state"].pop(key, None)
    for group, theirs in zip(groups, saved.get("param_groups", ()), strict=False):
        group.update(theirs, params=group["params"])
    extras = {name: value for name, value in saved.items() if name not in ("state", "param_groups")}
    for key, state in saved.get("state", {}).items():
        if key in keys:
            checkpoint["state"][keys[key]] = state
        else:  # it belongs to no parameter
            extras.setdefault("state", {})[key] = state
    if metadata := metadata_of(saved):
        extras["_metadata"] = metadata
    if extras:
        checkpoint.setdefault(_EXTRAS, {})[index] = extras


def pop_checkpoint(checkpoint: dict[str, Any], index: int) -> dict[str, Any]:
    """Returns a part's own checkpoint, and takes its state out of the combination's."""
    groups = [group for group in checkpoint["param_groups"] if group[PART] == index]
    numbers = {key: number for number, key in enumerate(params_of(groups))}
    extras = dict(checkpoint.get(_EXTRAS, {}).get(index, {}))
    states = {numbers[key]: checkpoint["state"].pop(key) for key in numbers if key in checkpoint["state"]}
    groups = [group | {"params": [numbers[key] for key in group["params"]]} for group in groups]
    metadata = extras.pop("_metadata", None)
    saved = extras | {"state": states | extras.get("state", {}), "param_groups": groups}
    return with_metadata(saved, metadata) if metadata else saved


def load(part: Optimizer, index: int, saved: Mapping[str, Any], groups: list[dict[str, Any]], states: States) -> None:
    """Loads a part's own checkpoint, and puts its new groups and state among the combination's."""
    part.load_state_dict(saved)  # type: ignore[arg-type]
    positions = [position for position, group in enumerate(groups) if group[PART] == index]
    for position, group in zip(positions, part.param_groups, strict=True):
        groups[position], group[PART] = group, index
    _publish_state(part, states)
