"""The step of an optimizer with `offload=True`: its ordinary step, on the twins of its parameters."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.passes.scaling import Pass, reciprocal
from fusestep._native import Path
from fusestep._ops.gradients import gradients_of
from fusestep._runtime.device_support import is_captured, is_plain
from fusestep._runtime.distributed.shards import are_sharded_alike, local_part, with_local_part
from fusestep._runtime.groups import params_of
from fusestep._runtime.norms import CPU
from fusestep._runtime.offload.copies import Copies
from fusestep._runtime.offload.standing_in import move_state, standing_in
from fusestep._runtime.offload.twins import Twin, can_have_twin, stand_in_for
from fusestep._runtime.options import StepOptions
from fusestep._runtime.state.storage import storage_of
from fusestep._runtime.state.store import Store
from fusestep._runtime.tensor_list import SCALE


def set_offload(store: Store, value: bool) -> None:
    """Sets the option, and moves the state that exists."""
    if not value and store.hidden.twins.holding():
        raise RuntimeError("gradients are waiting on the host: call step() or zero_grad() before you turn offload off")
    if value or store.options["offload"]:
        for param in filter(can_have_twin, params_of(store.groups)):
            move_state(store.states.get(param, ()), param, CPU if value else param.device)
    if not value:
        store.hidden.twins = type(store.hidden.twins)()
    store.options["offload"] = value


@contextmanager
def on_twins(store: Store, options: StepOptions, *tables: MutableMapping[Any, Any]) -> Iterator[Copies | None]:
    """Inside it, the optimizer has stand-ins on the host for its parameters. Gives None if none needs one.

    Their values are still on their way: the caller steps them through the `Copies`. `tables` are any further dicts
    whose keys are parameters.
    """
    groups, twins = store.groups, store.hidden.twins
    twins.require_whole_gradients()
    held = {id(twin.param) for twin in twins.holding()}
    params = [param for param in params_of(groups) if id(param) in held or getattr(param, "grad", None) is not None]
    if any(isinstance(param, Tensor) and not param.is_cpu for param in params):
        _check(store, params)
    stepped = twins.of(params, groups)
    has_twin = {id(twin.param) for twin in stepped}
    for param in (param for param in params if not param.is_cpu):  # trainers move state to the parameter's device
        move_state(store.states.get(param, ()), param, CPU if id(param) in has_twin else param.device)
    if not stepped:
        yield None
        return

    members, gradients = _with_stand_ins(store, stepped)
    copies, pairs = Copies(members, gradients), [(twin.param, stand_in) for twin, stand_in in members]
    try:
        copies.start()
        with standing_in(groups, (store.states, store.hidden.counters, *tables), pairs):
            yield copies
        twins.drop_gradients()  # also after a skipped step, since the model's own `zero_grad()` cannot reach them
    finally:
        copies.finish()
        if copies.has_begun:
            twins.drop_gradients()
    if copies.has_begun and options.passes & Pass.STORE_UNSCALED:  # the kernels have unscaled only the twins'
        gradients_of([twin.param for twin in stepped], SCALE, Path.KERNEL).rewrite(reciprocal(options.scale))


def _check(store: Store, params: list[Tensor]) -> None:
    if any(group.get("differentiable") for group in store.groups):
        raise RuntimeError("autograd cannot follow a step with offload=True, so it cannot be differentiable")
    if is_captured(local_part(params[0])):
        raise RuntimeError("a CUDA graph cannot capture a step with offload=True, which runs on the host")


@torch.inference_mode(False)
@torch.no_grad()
def _with_stand_ins(store: Store, stepped: list[Twin]) -> tuple[list[tuple[Twin, Tensor]], dict[int, Tensor]]:
    """Returns each twin with a stand-in that has its gradient, and the gradients that have yet to be copied."""
    members, gradients, exact = [], {}, set()
    if any(twin.held > 1 or (twin.held and twin.param.grad is not None) for twin in stepped):
        full = [group for group in store.groups if storage_of(group, store.options).precision == "full"]
        exact = set(map(id, params_of(full)))
    for twin in stepped:
        if twin.held and twin.param.grad is not None:  # from a `backward()` outside the blocks
            store.hidden.twins.take_gradient(twin)
    store.hidden.twins.release_gradients()
    for twin in stepped:
        param, grad = twin.param, twin.param.grad
        members.append((twin, stand_in := stand_in_for(param, twin.weight)))
        stand_in.grad_dtype = None
        if grad is None:
            stand_in.grad = with_local_part(param, twin.total(is_exact=id(param) in exact))
        elif _fits_twin(grad, param):
            stand_in.grad, gradients[id(stand_in)] = with_local_part(param, twin.grad), local_part(grad)
        else:
            _set_unchecked(stand_in, grad.to(CPU))
    return members, gradients


def _fits_twin(grad: Tensor, param: Tensor) -> bool:
    """Returns False for a gradient that is sparse, of a subclass, sharded otherwise than its parameter, or bad."""
    local = local_part(grad)
    is_dense = is_plain(local) and local.layout is torch.strided
    return is_dense and are_sharded_alike(param, grad) and (grad.shape, grad.device) == (param.shape, param.device)


def _set_unchecked(stand_in: Tensor, grad: Tensor) -> None:
    """Leaves a gradient of the wrong shape to the step, whose error names the parameter."""
    if grad.shape == stand_in.shape:
        stand_in.grad = grad
    else:
        stand_in.grad = (wrong := torch.empty_like(stand_in))
        wrong.data = grad
