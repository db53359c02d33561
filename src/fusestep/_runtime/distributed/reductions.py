"""Completes a sweep's reductions over the ranks that hold other parts of the same tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.frontend.slots import Reduced
from fusestep._compiler.ir import REDUCTIONS
from fusestep._compiler.schedule import Sweep, Temporary
from fusestep._native import Plan
from fusestep._runtime.distributed.collectives import Peers, sharded_dims
from fusestep._runtime.distributed.shards import Layout, any_sharded, is_distributed, layouts_of, wrap_as_dtensor
from fusestep._torch_internals.tensors import sharded_along, sharding_placements


def spans_ranks(plan: Plan) -> bool:
    """Returns whether other ranks hold parts of a plan's parameters."""
    return is_distributed() and any_sharded(plan.params_and_gradients()[0])


def spanning_ranks(sweeps: Sequence[Sweep], param: Tensor) -> Iterator[tuple[Temporary, Peers]]:
    """Gives each reduction that runs along a sharded dimension, once for each process group that shares it."""
    layout: Any = layouts_of([param])[0]
    ndim, mesh_dims = param.dim(), sharded_dims(layout)
    for sweep in sweeps:
        for _, temporary, is_written in sweep.accesses():
            for mesh_dim in mesh_dims if is_written and temporary.op in REDUCTIONS else ():
                if sweep.domain.without(temporary.domain) >> ndim - 1 - layout[1][mesh_dim].dim % ndim & 1:
                    yield temporary, Peers.along(layout[0], mesh_dim)


def complete(peers: Peers, is_maximum: bool, results: list[Callable[[], Tensor]]) -> None:
    """Replaces this rank's sums or maxima with whole ones, in one all-reduce. `results` give their memory."""
    tensors = [result() for result in results]
    joined = torch.cat([tensor.flatten().to(tensors[0].device) for tensor in tensors])
    joined = (_maximum_over(peers, joined) if is_maximum else peers.sum(joined)).to(joined.device)
    for tensor, whole in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(whole.view_as(tensor))


def _maximum_over(peers: Peers, values: Tensor) -> Tensor:
    """Returns the maxima over ranks. A collective's own maximum may drop a NaN, so flags for those travel with it."""
    both = peers.maximum(torch.stack([values, values.isnan().to(values.dtype)]))
    return both[0].masked_fill_(both[1] > 0, math.nan)


def layout_beside(layout: Layout, ndim: int, slot: Reduced) -> Layout:
    """Returns the layout of state for rows or columns. It is replicated where its parameter is sharded along those."""
    if layout is None:
        return None
    reduced, placements = slot.dims(ndim), []
    for placement in layout[1]:
        dim = placement.dim % ndim if type(placement) in sharding_placements() else -1
        if dim in reduced:
            placement = torch.distributed.tensor.Replicate()
        elif dim > reduced[0] and not slot.keepdim:
            placement = sharded_along(placement, dim - sum(other < dim for other in reduced))
        placements.append(placement)
    return layout[0], tuple(placements)


def as_state_of(param: Tensor, slot: Reduced, local: Tensor) -> Tensor:
    """Returns this rank's part of such state as a DTensor, if its parameter is one."""
    if (layout := layout_beside(layouts_of([param])[0], param.dim(), slot)) is None:
        return local
    return wrap_as_dtensor(local, layout, slot.shape_for(param.shape))
