"""Makes sure that ranks which will exchange sums or matrices in a step are about to step the same parameters.

Those collectives pair tensors by their order, so otherwise one parameter's norm would be added to another's.
"""

from collections import defaultdict

import torch
from torch import Tensor

from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.ir import REDUCTIONS, Graph
from fusestep._native import Entry
from fusestep._runtime.device_support import is_captured
from fusestep._runtime.distributed.collectives import Peers, raise_if, sharded_dims
from fusestep._runtime.distributed.matrices import cuts_matrices
from fusestep._runtime.distributed.shards import Layout, layouts_of
from fusestep._runtime.groups import Groups, name_among, params_of
from fusestep._runtime.planning import settings_of

_MESSAGE = (
    "this rule takes sums over whole tensors, so all ranks that share a parameter need its gradient, but they have "
    "gradients for different parameters{}. Give it a gradient of zeros where it went unused. The step changed nothing"
)


def check_gradients(entries: list[Entry], unused: list[Tensor], groups: Groups, kinds: list[Layout]) -> list[Tensor]:
    """Returns the sharded parameters whose update has collectives, and raises if they differ from rank to rank.

    `unused` comes from `unused_among`, so that even a rank with no gradients takes part. `kinds` are the parameters'
    distinct layouts.
    """
    peers_of = {kind: [Peers.along(kind[0], dim) for dim in sharded_dims(kind)] for kind in kinds if kind}
    stepped = [entry.param for entry in entries if _spans_ranks(entry.graph, entry.param)]
    stepped, unused = (
        [param for param, layout in zip(params, layouts_of(params), strict=True) if layout and peers_of[layout]]
        for params in (stepped, unused)
    )
    if not (stepped or unused):
        return []

    # Plain parameters get no number, since ranks may have different numbers of those.
    params, is_stepped = params_of(groups), set(map(id, stepped))
    shared = [(param, layout) for param, layout in zip(params, layouts_of(params), strict=True) if layout]
    numbers: dict[Peers, list[int]] = defaultdict(list)
    for number, (param, layout) in enumerate(shared):
        for peers in peers_of[layout]:
            numbers[peers] += [number] if id(param) in is_stepped else []

    differ = None  # it travels on from group to group, so that all ranks of a mesh raise
    for peers, stepped_numbers in numbers.items():
        mark = torch.full((), hash(tuple(stepped_numbers)) >> 2, dtype=torch.int64, device=peers.device)
        known = torch.zeros_like(mark) if differ is None else differ.to(mark)
        largest, negated_least, known = peers.maximum(torch.stack([mark, -mark, known]))
        differ = (largest != -negated_least) | (known != 0)
    assert differ is not None
    # Only a rank that lacks a gradient has a reason to wait for the answer.
    lacking = f": this one has none for {name_among(unused[0], groups)}" if unused else ""
    raise_if(differ, _MESSAGE.format(lacking), may_wait=bool(unused) and not is_captured(differ))
    return stepped


def _spans_ranks(graph: Graph, param: Tensor) -> bool:
    """Returns whether an update needs other ranks' parts of a tensor. That of experts which lie whole does not."""
    if not graph.needs_schedule or not (layout := layouts_of([param])[0]):
        return False
    ndim = param.dim()
    axes = sum({1 << ndim - 1 - layout[1][mesh_dim].dim % ndim for mesh_dim in sharded_dims(layout)})
    reductions = (node for node in graph.nodes if node.op in REDUCTIONS)
    is_reduced = any(graph.nodes[node.args[0]].domain.without(node.domain) & axes for node in reductions)
    return is_reduced or bool(graph.totals) or cuts_matrices(layout, graph, ndim)


def unused_among(groups: Groups, rule: Rule) -> list[Tensor]:
    """Returns the trainable parameters that have no gradient, and whose update would need other ranks."""
    unused = []
    for group in groups:
        if params := [param for param in group["params"] if param.requires_grad and param.grad is None]:
            signature_for = settings_of(rule, group)[2]
            unused += [param for param in params if _spans_ranks(signature_for(param).graph, param)]
    return unused
