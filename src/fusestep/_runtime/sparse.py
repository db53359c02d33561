"""Runs a dense graph for the sparse entries that a plan's kernels did not take, if possible only where they store.

Those are the entries on a GPU or off the kernel path, with several sparse dimensions, or with sparse state.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten import interpreter
from fusestep._backends.aten.lowering import lower
from fusestep._backends.aten.tensors import coalesced, dense_of, outline
from fusestep._compiler.ir import Domain, Graph
from fusestep._compiler.ir.properties import ignores_zeros, keeps_rows_apart
from fusestep._compiler.passes.scaling import Pass, with_passes
from fusestep._compiler.specialization import masked_graph
from fusestep._native import Entry, Path, Plan, Reason, Signature
from fusestep._runtime.device_support import is_on_host
from fusestep._runtime.planning import plan_alone, plan_lists, plan_on_rows, revise, signature_of
from fusestep._runtime.program import Arguments, Batch, Nested, OnCopies, Stage, Work
from fusestep._torch_internals.tensors import stored_indices, stored_values


def build(batch: Batch) -> Iterator[Work]:
    """Yields the work for entries in which some tensors are sparse."""
    arguments = batch.arguments.without(Pass.STORE_UNSCALED)
    for entry in batch.entries:
        yield _work_for(entry, arguments)


def _work_for(entry: Entry, arguments: Arguments) -> Work:
    graph = with_passes(entry.graph, arguments.passes)
    sparse = {position: tensor for position, tensor in enumerate(entry.tensors) if tensor.is_sparse}
    if _can_gather(graph, entry, sparse) and _stays_in_rows(entry, sparse):
        with torch.no_grad():
            parts = _grown(sparse, graph.written)
            if (plan := _plan_in_place(entry, parts, graph.written)) and plan.host_count:
                return Nested(plan, arguments)
            parts |= {place: _with_all_entries(parts, place) for place in parts.keys() - graph.written}
            copied = partial(_gathered, graph, entry, arguments, parts)
    elif graph.has_blocks and entry.specialization.is_lazy:
        return _masked(entry, arguments)
    else:
        copied = partial(_made_dense, graph, entry, arguments)
    return OnCopies(Nested(plan_alone(entry, _stand_ins(graph, entry.tensors)), arguments), copied)


def _masked(entry: Entry, arguments: Arguments) -> OnCopies:
    """Returns a lazy step of single elements of 8-bit state. They share blocks, so it goes over the whole tensor."""
    signature = signature_of(masked_graph(entry.specialization.rule, entry.specialization, entry.graph), 1)

    def step_of(tensors: list[Tensor], indices: Tensor) -> Nested:
        mask = torch.zeros_like(tensors[0], dtype=torch.uint8)
        mask[tuple(indices)] = 1
        return Nested(plan_lists(signature, [[x] for x in (*tensors, mask)], entry.scalars, entry.path), arguments)

    def copied() -> AbstractContextManager[Nested]:
        param, grad, *state = entry.tensors
        return nullcontext(step_of([param, dense_of(grad.detach()), *state], stored_indices(grad)))

    return OnCopies(step_of(_stand_ins(entry.graph, entry.tensors), stored_indices(entry.grad)[:1, :0]), copied)


def coalesce_once(plan: Plan) -> None:
    """Sums the repeated indices that C cannot, so that a norm and the update share that work.

    An entry that lacks state is left out, since its state may take the gradient's dtype.
    """
    if not any(entry.reasons & Reason.OPAQUE for entry in plan.flagged()):
        return
    changes: list[tuple[int, list[Any], Signature | None]] = [
        (entry.position, [param, coalesced(grad.detach()), *state], None)
        for entry in plan.unmeasured()
        for param, grad, *state in [entry.tensors]
        if grad.is_sparse and not (entry.reasons & Reason.MISSING or entry.path is Path.DIFFERENTIABLE)
    ]
    if changes:
        revise(plan, changes)


def _can_gather(graph: Graph, entry: Entry, sparse: dict[int, Tensor]) -> bool:
    """Returns whether the graph can run on copies of just what the sparse tensors store."""
    depth, *other_depths = {tensor.sparse_dim() for tensor in sparse.values()}
    if other_depths or not depth or entry.path is Path.DIFFERENTIABLE:
        return False
    param = entry.local
    if graph.has_blocks:  # they must not cross rows
        is_apart = param.is_contiguous() and math.prod(param.shape[1:]) % graph.block_size == 0
        return is_apart and depth == 1 and not graph.needs_schedule
    return not graph.needs_schedule or depth < param.dim()  # sums need whole rows


def _stays_in_rows(entry: Entry, sparse: dict[int, Tensor]) -> bool:
    """Returns whether only what the sparse tensors store can change."""
    operands, specialization = frozenset(entry.graph.operands[position] for position in sparse), entry.specialization
    if not specialization:
        return ignores_zeros(entry.graph, operands)
    return bool(specialization.is_lazy or specialization.ignores_zeros(entry.graph, {x.name for x in operands}))


def _plan_in_place(entry: Entry, parts: dict[int, Tensor], written: frozenset[int]) -> Plan | None:
    """Returns a plan that the host's kernels may take, with no copy of the dense tensors' rows."""
    read = parts.keys() - written
    if entry.path is not Path.KERNEL or len(read) != 1 or 0 in parts or not is_on_host(entry.local):
        return None
    return plan_on_rows(entry, list(map(parts.get, range(len(entry.tensors)), entry.tensors)), *read)


def _stand_ins(graph: Graph, tensors: list[Tensor]) -> list[Tensor]:
    """Returns empty dense tensors that need the same kernel as the dense copies will."""

    def empty(like: Tensor) -> Tensor:
        is_summed = like.is_sparse and not like.is_coalesced()
        dtype = torch.promote_types(like.dtype, torch.float32) if is_summed else like.dtype
        return torch.empty((0, *like.shape[1:]) if has_rows else 0, dtype=dtype, device=like.device)

    has_rows = graph.has_rows and keeps_rows_apart(graph)
    return [
        x if operand.domain is Domain.TENSOR else empty(x) for operand, x in zip(graph.operands, tensors, strict=True)
    ]


@contextmanager
def _gathered(graph: Graph, entry: Entry, arguments: Arguments, parts: dict[int, Tensor]) -> Iterator[Stage | Nested]:
    """Gives the step of copies of the dense tensors at the indices that all `parts` store, and puts those back."""
    indices, tensors = stored_indices(next(iter(parts.values()))), list(entry.tensors)
    gathered = set(range(len(tensors))).difference(parts, graph.operands_in(Domain.TENSOR))
    with torch.no_grad():
        for position in (grids := graph.operands_in(Domain.BLOCK)):
            tensors[position] = tensors[position].view(len(tensors[0]), tensors[0].stride(0) // graph.block_size)
        values = {at: stored_values(parts[at]) for at in parts} | {at: tensors[at][tuple(indices)] for at in gathered}
        dense = [values.get(at, tensor) for at, tensor in enumerate(tensors)]
        # Random bits go by an element's place in the whole tensor, which only the interpreter can be told.
        if not (graph.needs_schedule or graph.has_blocks) and lower(graph).indices is not None:
            places = _element_indices(tensors[0], indices).int()
            yield Stage(partial(interpreter.run, graph, arguments.shared + entry.scalars, dense, places))
        else:
            yield Nested(plan_alone(entry, [x.view(-1) if at in grids else x for at, x in enumerate(dense)]), arguments)
        for position in gathered & graph.written:
            tensors[position].index_put_(tuple(indices), dense[position])


def _element_indices(whole: Tensor, indices: Tensor) -> Tensor:
    """Returns the position in memory of each element of `whole[tuple(indices)]`."""
    shape, depth = outline(whole), len(indices)
    starts = (indices * indices.new_tensor(shape.stride()[:depth])[:, None]).sum(0)
    for size, stride in zip(shape.shape[depth:], shape.stride()[depth:], strict=True):
        starts = starts[..., None] + stride * torch.arange(size, device=indices.device)
    return starts


@contextmanager
def _made_dense(graph: Graph, entry: Entry, arguments: Arguments) -> Iterator[Stage | Nested]:
    """Gives the step of the whole tensor, on dense copies of the sparse ones, and stores those back."""
    with torch.set_grad_enabled(entry.path is Path.DIFFERENTIABLE):
        dense = [dense_of(tensor) if tensor.is_sparse else tensor for tensor in entry.tensors]
        yield Nested(plan_alone(entry, dense), arguments)
        for position, _ in graph.element_outputs:
            if (tensor := entry.tensors[position]).is_sparse:
                tensor.copy_(dense[position].to(tensor.dtype).to_sparse(tensor.sparse_dim()))


def _grown(sparse: dict[int, Tensor], written: frozenset[int]) -> dict[int, Tensor]:
    """Returns the tensors, coalesced. Those that are written grow, in place, to store every index that any stores."""
    parts = {place: coalesced(tensor) for place, tensor in sparse.items()}
    for place in sorted(sparse.keys() & written):
        if (whole := _with_all_entries(parts, place)) is not sparse[place]:
            sparse[place].data = whole.to(sparse[place].dtype)
        parts[place] = sparse[place]
    return parts


def _with_all_entries(parts: dict[int, Tensor], place: int) -> Tensor:
    """Returns one of the tensors, with zeros wherever only the others store a value."""
    return reduce(_with_entries_at, (stored_indices(parts[other]) for other in parts.keys() - {place}), parts[place])


def _with_entries_at(tensor: Tensor, wanted: Tensor) -> Tensor:
    """Inserts zeros into a coalesced tensor, without sorting it again. Returns the same tensor if it has them all."""
    indices, values = stored_indices(tensor), stored_values(tensor)
    if not len(values):
        indices, values = wanted.clone(), values.new_zeros(wanted.shape[1], *values.shape[1:])
    else:
        keys, wanted_keys = _flat(indices, tensor.shape), _flat(wanted, tensor.shape)
        places = torch.searchsorted(keys, wanted_keys)
        (new,) = (keys[places.clamp(max=len(keys) - 1)] != wanted_keys).nonzero(as_tuple=True)
        if not len(new):
            return tensor
        places = places[new] + torch.arange(len(new), device=new.device)
        is_old = keys.new_ones(len(keys) + len(new)).index_fill_(0, places, 0)
        sources = is_old.cumsum_(0).sub_(1).clamp_(min=0)
        indices = indices.index_select(1, sources).index_copy_(1, places, wanted[:, new])
        values = values.index_select(0, sources).index_fill_(0, places, 0)
    return torch.sparse_coo_tensor(
        indices, values, tensor.shape, device=values.device, check_invariants=False, is_coalesced=True
    )


def _flat(indices: Tensor, shape: torch.Size) -> Tensor:
    """Returns one number for each index, in the same order."""
    flat = indices[0]
    for dim in range(1, len(indices)):
        flat = flat * shape[dim] + indices[dim]
    return flat.contiguous()
