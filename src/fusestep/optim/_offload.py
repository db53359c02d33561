"""The step of an optimizer with `offload=True`: its ordinary step, on the twins of its parameters."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from fusestep._compiler.passes.scaling import Pass, reciprocal
from fusestep._native import Path
from fusestep._native.interrupts import Uninterrupted
from fusestep._ops.gradients import gradients_of
from fusestep._runtime.device_support import is_captured, is_plain
from fusestep._runtime.distributed.shards import are_sharded_alike, local_part, with_local_part
from fusestep._runtime.groups import Groups, params_of
from fusestep._runtime.norms import CPU
from fusestep._runtime.offload.copies import Copies
from fusestep._runtime.offload.gradients import release_gradients
from fusestep._runtime.offload.standing_in import move_state, standing_in
from fusestep._runtime.offload.twins import Twin, Twins, blank_for, can_have_twin, stand_in_for
from fusestep._runtime.options import StepOptions
from fusestep._runtime.tensor_list import SCALE, TensorList

_DEEPEST = 4  # containers within containers


def offload_refusal(optimizer: Any) -> str | None:
    """Returns an error message if the optimizer keeps its parameters where stand-ins cannot replace them, or None."""
    identities = set(map(id, filter(can_have_twin, params_of(optimizer.param_groups))))
    swapped = {id(x) for group in optimizer.param_groups for x in (group, group["params"])} | {id(optimizer.state)}
    for name, value in vars(optimizer).items() if identities else ():
        for found in _contents(value, swapped):
            is_param = (found if type(found) is int else id(found)) in identities
            if is_param or (isinstance(found, Optimizer) and found is not optimizer):
                cause = f"{type(optimizer).__name__} also reaches its parameters through its attribute {name!r}"
                return f"offload=True cannot be used, since {cause}"
    return None


def _contents(value: Any, skipped: set[int], depth: int = 0) -> Iterator[Any]:
    """Yields a value, and what it holds if it is a module or a container that is not to be skipped."""
    yield value
    inside: Iterable[Any] = value.parameters() if isinstance(value, Module) else ()
    if isinstance(value, dict | list | tuple | set) and id(value) not in skipped:
        inside = [*value, *value.values()] if isinstance(value, dict) else value
    for item in inside if depth < _DEEPEST else ():
        yield from _contents(item, skipped, depth + 1)


def move_all_state(groups: Groups, states: Mapping[Tensor, Any], twins: Twins, to_host: bool) -> None:
    """Moves the state to the host, or back to its parameters' devices, when `offload` is assigned."""
    if not to_host:
        twins.clear()
    for param in filter(can_have_twin, params_of(groups)):
        move_state(states.get(param, ()), param, CPU if to_host else param.device)


@contextmanager
def seen_from_host(optimizer: Any, has_values: bool, writes: bool = False) -> Iterator[None]:
    """Under `offload`, puts stand-ins in the parameters' place, for code outside a step that makes or reads state.

    They are uninitialized, and so are their dense gradients.

    Args:
        optimizer: as for `on_twins`.
        has_values: copies the weights to the stand-ins, except frozen ones that have no state.
        writes: copies those weights back at the end.
    """
    if not optimizer._step_options["offload"]:
        yield
        return
    params = filter(can_have_twin, params_of(optimizer.param_groups))
    optimizer._twins.mode = None
    pairs: list[tuple[Tensor, Tensor]] = []
    read = []
    with torch.inference_mode(False), torch.no_grad():
        for param in {id(param): param for param in params}.values():
            is_read = has_values and (param.requires_grad or optimizer.state.get(param))
            read += [len(pairs)] if is_read else []
            pairs.append(
                (param, stand_in := stand_in_for(param, local_part(param).cpu()) if is_read else blank_for(param))
            )
            if param.grad is not None and param.grad.is_sparse:
                stand_in.grad = param.grad.cpu()
            elif param.grad is not None:
                stand_in.grad = torch.empty_like(stand_in, dtype=param.grad_dtype or param.dtype)
    groups, tables = list(optimizer.param_groups), optimizer._parameter_tables()
    with standing_in(groups, tables, pairs):
        try:
            yield
        finally:  # loading makes new ones, which need the real parameters back too
            groups += optimizer.param_groups
            tables += optimizer._parameter_tables()
            with Uninterrupted():
                for param, stand_in in (pairs[at] for at in read if writes):
                    local_part(param).detach().copy_(local_part(stand_in).detach())


@contextmanager
def switching_to(optimizer: Any, mode: str) -> Iterator[None]:
    """Brings the weights to the host for another package's `train()` or `eval()`, which may write them."""
    # Trainers call `train()` for each batch, and only a change of mode is worth the copies.
    with nullcontext() if optimizer._twins.mode == mode else seen_from_host(optimizer, has_values=True, writes=True):
        yield
    optimizer._twins.mode = mode


@contextmanager
def on_twins(
    optimizer: Any,
    options: StepOptions,
    takes_float32: Callable[[dict[str, Any]], bool] = lambda group: False,
    includes_idle: bool = False,
) -> Iterator[Copies | None]:
    """Inside it, the optimizer has stand-ins on the host for its parameters. Gives None if none needs one.

    Their values are still on their way: the caller steps them through the `Copies`.

    Args:
        optimizer: has `_twins`, and `_parameter_tables()` for its dicts whose keys are parameters.
        options: the step's.
        takes_float32: whether a group's step is to read a sum of 16-bit gradients unrounded.
        includes_idle: whether the step may touch parameters that have no gradient.
    """
    groups, states, twins = optimizer.param_groups, optimizer.state, optimizer._twins
    twins.require_whole_gradients()
    params = [
        param
        for param in params_of(groups)
        if isinstance(param, Tensor) and not param.is_cpu
        if param.grad is not None or (includes_idle and (param.requires_grad or states.get(param)))
    ]
    if params and any(group.get("differentiable") for group in groups):
        raise RuntimeError("autograd cannot follow a step with offload=True, so it cannot be differentiable")
    if params and is_captured(local_part(params[0])):
        raise RuntimeError("a CUDA graph cannot capture a step with offload=True, which runs on the host")
    stepped = twins.of(params, groups)
    has_twin = {id(twin.param) for twin in stepped}
    for param in params:  # trainers move state to the parameter's device
        move_state(states.get(param, ()), param, CPU if id(param) in has_twin else param.device)
    if not stepped:
        yield None
        return

    exact = set(map(id, params_of(list(filter(takes_float32, groups)))))
    copies = Copies(stepped, _give_gradients(stepped, exact))
    try:
        copies.start()
        with standing_in(groups, optimizer._parameter_tables(), [(twin.param, twin.stand_in) for twin in stepped]):
            yield copies
    finally:
        with Uninterrupted():  # or the device could miss weights whose state has moved on
            copies.finish()
    if copies.has_begun and options.passes & Pass.STORE_UNSCALED:  # the step has unscaled only the stand-ins'
        factor = reciprocal(options.scale)
        gradients_of([twin.param for twin in stepped if twin.held() is None], SCALE, Path.KERNEL).rewrite(factor)
        if copies.has_cloned_gradients and (held := [held.total(is_exact=True) for held in twins.held()]):
            TensorList.of(held, SCALE, Path.KERNEL).rewrite(float(factor))


@torch.inference_mode(False)
@torch.no_grad()
def _give_gradients(stepped: list[Twin], exact: set[int]) -> dict[int, Tensor]:
    """Gives each stand-in its gradient. Returns those that have yet to be copied, by the stand-in's identity."""
    release_gradients()
    on_device = {}
    for twin in stepped:
        param, grad, stand_in = twin.param, twin.param.grad, twin.renewed_stand_in()
        if grad is None:
            continue
        if (held := twin.held()) is not None:
            stand_in.grad = with_local_part(param, held.total(is_exact=id(param) in exact))
        elif _fits_twin(grad, param):
            twin.vacate()
            stand_in.grad, on_device[id(stand_in)] = with_local_part(param, twin.grad), local_part(grad)
        elif grad.shape == param.shape:
            stand_in.grad = grad.to(CPU)
        else:  # which the step refuses, with the parameter's name
            stand_in.grad = (wrong := torch.empty_like(stand_in))
            wrong.data = grad.to(CPU)
    return on_device


def _fits_twin(grad: Tensor, param: Tensor) -> bool:
    """Returns False for a gradient that is sparse, of a subclass, sharded otherwise than its parameter, or bad."""
    local = local_part(grad)
    is_dense = is_plain(local) and local.layout is torch.strided
    return is_dense and are_sharded_alike(param, grad) and (grad.shape, grad.device) == (param.shape, param.device)
