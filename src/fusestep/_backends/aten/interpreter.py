"""Evaluates a graph node by node, out of place.

This is the slow and general way: autograd can follow it, scalars may stay on a device, and tensors may
share memory.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten import blocks
from fusestep._backends.aten.operations import evaluate
from fusestep._backends.aten.tensors import as_working, element_indices, outline, store
from fusestep._backends.counters import counts
from fusestep._backends.dtypes import widest_dtype, working_dtype
from fusestep._compiler.ir import Domain, Graph, Op
from fusestep._native import Number


def run(graph: Graph, scalars: Sequence[Number], tensors: Sequence[Tensor], indices: Tensor | None = None) -> None:
    """Applies the graph to one entry. If it is a part of a larger one, `indices` gives each element's index there."""
    for piece, at in blocks.pieces(graph, tensors) if graph.has_blocks and indices is None else [(tensors, indices)]:
        evaluate_into(graph, scalars, piece, at)
    counts["interpreter"] += 1


def evaluate_into(
    graph: Graph, scalars: Sequence[Number], tensors: Sequence[Any], indices: Tensor | None = None
) -> None:
    """Applies the graph to an entry, or a piece of one. Operands that are only read may be broadcast, or be floats."""
    device = tensors[0].device
    working = working_dtype(tensors[position].dtype for position in graph.operands_in(Domain.ELEMENT))
    state = {position: tensors[position] for position in graph.operands_in(Domain.TENSOR)}
    if device.type != "cpu":  # a count that went to the device could come back only by waiting for it
        state |= {at: x.item() for at, x in state.items() if type(x) is Tensor and x.is_cpu and not x.requires_grad}
    values, new_state = prologue(graph, scalars, state, device, working)
    last_use = {arg: index for index, node in enumerate(graph.nodes) for arg in node.args}
    last_use.update((index, -1) for _, index in graph.outputs)
    for index, node in enumerate(graph.nodes):
        if node.domain is Domain.TENSOR:
            continue
        if node.op is Op.LOAD:  # a copy, since autograd saves operands and the results are about to overwrite them
            values[index] = as_working(tensors[graph.positions[node.label]], working, copy=True)
        elif node.op is Op.INDEX:
            values[index] = element_indices(outline(tensors[0]), device) if indices is None else indices
        elif node.op is Op.BLOCK_MAXIMUM:
            values[index] = blocks.block_maxima(values[node.args[0]], tensors[0], graph.block_size)
        else:
            args = [values[arg] for arg in node.args]
            for place, arg in enumerate(node.args):
                if graph.nodes[arg].domain is Domain.BLOCK is not node.domain:
                    args[place] = blocks.for_each_element(args[place], tensors[0], graph.block_size)
            values[index] = evaluate(node, args, working)
            values.update((arg, None) for arg in node.args if last_use[arg] == index)
    for operand, index in graph.outputs:
        position = graph.positions[operand.name]
        store(tensors[position], new_state[position] if position in new_state else values[index])


def prologue(
    graph: Graph, scalars: Sequence[Number], state: Mapping[int, Number], device: torch.device, working: torch.dtype
) -> tuple[dict[int, Any], dict[int, Number]]:
    """Returns the uniforms by their nodes, and the new scalar state by its position.

    Each is a Python number, unless it depends on a tensor.
    """
    wide = widest_dtype(device)
    values: dict[int, Any] = {}
    for index, node in graph.nodes_in(Domain.TENSOR):
        if node.args:
            values[index] = evaluate(node, [values[arg] for arg in node.args], wide)
        elif node.op is Op.CONSTANT:
            values[index] = node.constant
        else:
            is_state = node.op is Op.LOAD
            value = state[graph.positions[node.label]] if is_state else scalars[graph.scalars.index(node.label)]
            values[index] = value.reshape(()).to(device, wide, copy=True) if isinstance(value, Tensor) else float(value)
    uniforms = {index: values[index] for index in graph.uniforms}
    narrowed = {i: x.to(working) for i, x in uniforms.items() if isinstance(x, Tensor) and x.is_floating_point()}
    return uniforms | narrowed, {position: values[index] for position, index in graph.scalar_outputs}
