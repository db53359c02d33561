"""Makes a replay of a step that is new, or raises `Unrecordable`. It changes nothing.

The class's step is rehearsed three times: for real on small copies, then for all parameters, which sorts them into
kinds, and then for one parameter of each kind, which must do just what it did among the others. If its code may go by
a parameter's position, every parameter stands for itself.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._compiler.passes.precision import WEIGHT_KEYS
from fusestep._integrations.recorded import costs
from fusestep._integrations.recorded.distinctions import distinctions_of
from fusestep._integrations.recorded.reach import reach_of_step
from fusestep._integrations.recorded.recordings import Part, Recording, record
from fusestep._integrations.recorded.rehearsals import Actor
from fusestep._integrations.recorded.replays import Kind, Replay, Role
from fusestep._integrations.recorded.storing import Keeper, signature_of
from fusestep._integrations.recorded.trials import try_out
from fusestep._native import PLAIN_TYPES, devices
from fusestep._runtime.device_support import has_gpu_kernels, is_captured, is_on_host
from fusestep._runtime.distributed.shards import is_split_over_ranks, local_part
from fusestep._runtime.groups import name_among

_MANY_KINDS = 16
_DEPENDS_ON_OTHERS = "what it does to one parameter, or to its groups, depends on which others there are"
_ALL_DIFFERENT = "it tells too many of its parameters apart for kernels to pay"


@contextmanager
def _refusing_on_error() -> Iterator[None]:
    """A graph that cannot be built or compiled must not cost the user the class's own step."""
    try:
        yield
    except Exception as error:
        raise Unrecordable(f"no kernel could be made of it: {error}") from error


@contextmanager
def _without_collections() -> Iterator[None]:
    """A recording's many short-lived objects would set off a full collection, which takes longer than it does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_refusing_on_error()
@_without_collections()
def learn(optimizer: Any, keeper: Keeper, varying: set[Any], has_closure: bool) -> Replay:
    """Returns the replay of the optimizer's next step."""
    actors = check(optimizer, keeper, varying, has_closure)

    def rehearsed(positions: Sequence[int]) -> Recording:
        def cast() -> list[Actor]:
            return [actors[at]._replace(state=dict(actors[at].state)) for at in positions]

        return record(optimizer, cast, keeper, varying, has_closure)

    params = [actor.param for actor in actors]
    labels, doubt = distinctions_of(optimizer, params)
    names = reach_of_step(optimizer.original).names  # a key that is not among them has come with a checkpoint
    whole = rehearsed(range(len(actors)))
    sorted_out: dict[Any, list[int]] = {}
    for position, part in enumerate(whole.parts):
        likeness = _likeness_of(part, keeper, whole.recorder.reads_sizes), *labels.get(position, ())
        sorted_out.setdefault(likeness, []).append(position)
    members = list(sorted_out.values())
    # The last of the largest kind goes along, which shows at each step whether its position has come to matter.
    largest = max(members, key=lambda positions: len(positions) * (actors[positions[0]].param.grad is not None))
    numbers = {positions[0]: number for number, positions in enumerate(members)} | {largest[-1]: members.index(largest)}
    if doubt:
        numbers = {position: number for number, positions in enumerate(members) for position in positions}
    positions = sorted(numbers)
    short = whole if len(positions) == len(actors) else rehearsed(positions)
    parts = dict(zip(positions, short.parts, strict=True))
    if short.outside != whole.outside or any(part.behaviour != whole.parts[at].behaviour for at, part in parts.items()):
        raise Unrecordable(_DEPENDS_ON_OTHERS)

    graphs = [signature_of(parts[first].formula).graph for first, *_ in members]
    if any(graph.needs_schedule for graph in graphs) and is_split_over_ranks(params):
        raise Unrecordable("it takes sums over parameters that are sharded")
    if not keeper.is_active:
        formulas = [part.formula for part in whole.parts]
        if not costs.pays(params, whole.recorder.operations, len(short.recorder.calls), len(positions), formulas):
            raise Unrecordable(doubt or (costs.NO_GAIN if len(members) < _MANY_KINDS else _ALL_DIFFERENT))
    elif any(key in WEIGHT_KEYS and key in names for part in short.parts for key in part.actor.state):
        raise Unrecordable("its state has a key that `precision` needs")
    kinds = [Kind(alike, keeper.codecs_for(params[alike[0]]), parts[alike[0]]) for alike in members]
    roles = [Role.of(at, numbers[at], part) for at, part in parts.items()]
    return Replay(params, kinds, roles, short)


def is_confirmed(replay: Replay, optimizer: Any, keeper: Keeper, varying: set[Any], has_closure: bool) -> bool:
    """Returns whether a recording of all parameters still shows what a replay takes for granted."""
    try:
        return len(learn(optimizer, keeper, varying, has_closure).kinds) <= len(replay.kinds)
    except Unrecordable as refusal:
        return refusal.args[0] not in (_DEPENDS_ON_OTHERS, _ALL_DIFFERENT)


@_refusing_on_error()
def check(optimizer: Any, keeper: Keeper, varying: set[Any], has_closure: bool) -> list[Actor]:
    """Looks at the tensors and tries the step out, which needs no gradients. Returns all parameters."""
    groups, actors = optimizer.param_groups, actors_of(optimizer, keeper)
    if len({id(actor.param) for actor in actors}) < len(actors):
        raise Unrecordable("it has a parameter twice")
    if any(group.get("differentiable") for group in groups):
        raise Unrecordable("it has differentiable=True")
    has_gradients = any(actor.param.grad is not None for actor in actors)
    samples: dict[Any, Actor] = {}
    for actor in actors:
        param = actor.param
        if cause := _tensor_error(param) or (
            param.grad is not None and _tensor_error(param.grad, "has a gradient that ")
        ):
            raise Unrecordable(f"{name_among(param, groups)} {cause}")
        is_used = param.grad is not None if has_gradients else param.requires_grad
        if is_used:
            samples.setdefault((actor.group, param.dim(), param.dtype, param.device, *actor.state), actor)
    if not samples:
        raise Unrecordable("it has nothing to train")
    trained = [actor.param for actor in actors if actor.param.requires_grad]
    if not (keeper.is_active or costs.is_likely_to_pay(trained, len(samples), optimizer._stepper.steps)):
        raise Unrecordable(costs.NO_GAIN)
    distinctions_of(optimizer, [actor.param for actor in actors])  # which raises for what no rehearsal may touch
    try_out(optimizer, list(samples.values()), keeper, varying, has_closure, has_gradients)
    return actors


def actors_of(optimizer: Any, keeper: Keeper) -> list[Actor]:
    """Returns all parameters, each with a copy of its dict of state."""
    return [
        Actor(index, param, keeper.as_seen(optimizer.state.get(param)))
        for index, group in enumerate(optimizer.param_groups)
        for param in group["params"]
    ]


def _tensor_error(tensor: Tensor, prefix: str = "") -> str | None:
    local = local_part(tensor)
    if type(local) not in PLAIN_TYPES:
        return f"{prefix}is a tensor subclass, {type(local).__name__}"
    if local.layout is not torch.strided or local.is_nested:
        return f"{prefix}is sparse or nested"
    if not local.is_floating_point() or local.itemsize == 1:
        return f"{prefix}is {local.dtype}" if tensor.requires_grad or prefix else None
    if devices.KERNELS_OFF or not (is_on_host(local) or has_gpu_kernels(local)):
        return f"{prefix}is on {local.device}, where no kernel runs"
    return f"{prefix}is in a CUDA graph that is being captured" if is_captured(local) else None


def _likeness_of(part: Part, keeper: Keeper, has_sizes: bool) -> Any:
    """Returns a key that parameters share if the step has done the same to them, and has no reason not to go on so."""
    group, param, _ = part.actor
    layout = (param.shape, param.stride()) if has_sizes else param.dim()
    gradient = None if param.grad is None else param.grad.dtype
    return group, part.behaviour, layout, param.dtype, param.device, gradient, keeper.codecs_for(param)
