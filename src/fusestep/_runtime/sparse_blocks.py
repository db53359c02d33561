"""Steps 8-bit state where a sparse gradient stores values.

A block's elements share a grid, so each block that is touched is decoded and encoded whole. The rule passes over its
other elements.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import coalesced, outline
from fusestep._compiler.ir import GRAD, Domain
from fusestep._compiler.specialization import masked_graph
from fusestep._native import Entry, Limit
from fusestep._runtime.planning import plan_lists, signature_of
from fusestep._runtime.program import Arguments, Nested, OnCopies

_SIZE = Limit.CODE_BLOCK


def work_for(entry: Entry, arguments: Arguments, positions_of: Callable[[Tensor], Tensor]) -> OnCopies:
    """Returns the update of an entry. `positions_of(indices)` gives the elements' places in memory."""
    signature = signature_of(masked_graph(entry.specialization.rule, entry.specialization, entry.graph), 1)
    grad = coalesced(entry.grad.detach())

    def step_of(tensors: list[Tensor]) -> Nested:
        return Nested(plan_lists(signature, [[x] for x in tensors], entry.scalars, entry.path), arguments)

    @contextmanager
    def copied() -> Iterator[Nested]:
        with torch.no_grad():
            copies, places = _gathered(entry, grad.values().flatten(), positions_of(grad.indices()).flatten())
            yield step_of(copies)
            for position in entry.graph.written:
                if (domain := entry.graph.operands[position].domain) in places:
                    _in_memory_order(entry, position).put_(places[domain], copies[position])

    return OnCopies(step_of(_gathered(entry, grad.values().new_empty(0), grad.indices().new_empty(0))[0]), copied)


@torch.no_grad()
def _gathered(entry: Entry, values: Tensor, positions: Tensor) -> tuple[list[Tensor], dict[Domain, Tensor]]:
    """Returns the touched blocks of each operand and then a mask, and where in their tensors those copies belong."""
    param = entry.local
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
    strides = outline(entry.local).stride()
    return tensor.permute(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
