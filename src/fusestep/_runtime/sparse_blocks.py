"""Steps 8-bit state where a sparse gradient stores values.

A block's elements share a grid, so each block that is touched is decoded and encoded whole. The rule passes over its
other elements.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import coalesced, outline
from fusestep._compiler.ir import GRAD, Domain
from fusestep._compiler.specialization import masked_graph
from fusestep._native import Entry, Limit, Plan
from fusestep._runtime.planning import plan_lists, signature_of

Write = Callable[[], None]

_SIZE = Limit.CODE_BLOCK


def prepare(
    entry: Entry, positions_of: Callable[[Tensor], Tensor], prepare_plan: Callable[[Plan], list[Write]]
) -> Write:
    """Returns the call that updates an entry. `positions_of(indices)` gives the elements' places in memory."""
    graph = masked_graph(entry.specialization.rule, entry.specialization, entry.graph)

    def prepare_on(tensors: list[Tensor]) -> list[Write]:
        return prepare_plan(plan_lists(signature_of(graph, 1), [[x] for x in tensors], entry.scalars, entry.path))

    with torch.no_grad():
        grad = coalesced(entry.tensors[1].detach())
        # The copies are made one entry at a time, so their kernel is compiled for empty ones.
        prepare_on(_gathered(entry, grad.values().new_empty(0), grad.indices().new_empty(0))[0])
    return partial(_run, entry, grad, positions_of, prepare_on)


@torch.no_grad()
def _run(
    entry: Entry,
    grad: Tensor,
    positions_of: Callable[[Tensor], Tensor],
    prepare_on: Callable[[list[Tensor]], list[Write]],
) -> None:
    copies, places = _gathered(entry, grad.values().flatten(), positions_of(grad.indices()).flatten())
    for write in prepare_on(copies):
        write()
    for position in entry.graph.written:
        if (domain := entry.graph.operands[position].domain) in places:
            _in_memory_order(entry, position).put_(places[domain], copies[position])


def _gathered(entry: Entry, values: Tensor, positions: Tensor) -> tuple[list[Tensor], dict[Domain, Tensor]]:
    """Returns the touched blocks of each operand and then a mask, and where in their tensors those copies belong."""
    param = entry.tensors[0]
    unique = torch.unique_consecutive if param.is_contiguous() else torch.unique
    blocks, ranks = unique(positions // _SIZE, return_inverse=True)
    elements = (blocks[:, None] * _SIZE + torch.arange(_SIZE, device=blocks.device)).flatten()
    if len(blocks):  # the tensor's last block may be short
        elements = elements[: len(elements) - max(int(elements[-1]) + 1 - param.numel(), 0)]
    places, within = {Domain.ELEMENT: elements, Domain.BLOCK: blocks}, ranks * _SIZE + positions % _SIZE
    copies = []
    for position, operand in enumerate(entry.graph.operands):
        if operand == GRAD:
            copies.append(values.new_zeros(len(elements)).put_(within, values))
        elif operand.domain in places:
            copies.append(_in_memory_order(entry, position).take(places[operand.domain]))
        else:
            copies.append(entry.tensors[position])
    return [*copies, torch.zeros_like(elements, dtype=torch.uint8).index_fill_(0, within, 1)], places


def _in_memory_order(entry: Entry, position: int) -> Tensor:
    """Returns a view whose elements, counted row by row, come as the parameter's do in memory."""
    tensor: Tensor = entry.tensors[position]
    if entry.graph.operands[position].domain is Domain.BLOCK:
        return tensor
    strides = outline(entry.tensors[0]).stride()
    return tensor.permute(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
