"""Evaluates a graph node by node, out of place.

This is the slow and general way: autograd can follow it, scalars may stay on a device, and tensors may
share memory.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import as_real, store
from fusestep._backends.aten.words import Words, outline
from fusestep._backends.precision import widest_dtype, working_dtype
from fusestep._compiler import Graph
from fusestep._compiler.ir import bits
from fusestep._native import Number

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    **_COMPARISONS,
    **{name: getattr(math, name) for name in ("sqrt", "pow", "exp", "log")},
    "abs": abs,
    "where": lambda flag, x, y: x if flag else y,
    "maximum": lambda x, y: x if x > y or x != x else y,
    "minimum": lambda x, y: x if x < y or x != x else y,
}


def run(graph: Graph, numbers: Sequence[Number], row: Sequence[Tensor]) -> None:
    """Applies the graph to one row."""
    device, elements = row[0].device, row[: graph.elements]
    working = working_dtype(tensor.dtype for tensor in elements)

    def as_scalar(value: Number) -> Number:
        if not isinstance(value, Tensor):
            return value
        return value.reshape(()).to(device, widest_dtype(device), copy=True)

    state = [as_scalar(tensor) for tensor in row[graph.elements :]]
    values = scalar_stage(graph, [as_scalar(number) for number in numbers], state)
    for index in graph.bridge:
        if isinstance(values[index], Tensor):
            values[index] = values[index].to(working)
    last_use = {arg: index for index, node in enumerate(graph.nodes) for arg in node.args}
    last_use.update((index, -1) for _, index in graph.outputs)
    for index, node in enumerate(graph.nodes):
        if node.per_element and node.op == "column":
            # A copy, since autograd saves operands and the results are about to overwrite them.
            values[index] = as_real(elements[node.place]).to(working, copy=True)
        elif node.per_element:
            args = [values[arg] for arg in node.args]
            if node.op in bits.OPERATIONS:
                values[index] = bits.OPERATIONS[node.op](Words(outline(row[0]), working, device), node.place, *args)
            else:
                values[index] = on_tensors(node.op, args)
            for arg in node.args:
                values[arg] = None if last_use[arg] == index else values[arg]
    for column, index in graph.outputs:
        store(row[column], values[index])


def scalar_stage(graph: Graph, numbers: Sequence[Number], state: Sequence[Number]) -> list[Any]:
    """A value for each node of the scalar stage, and None for the others."""
    values: list[Any] = []
    for node in graph.nodes:
        if node.per_element:
            values.append(None)
        elif node.args:
            values.append(_on_scalars(node.op, [values[arg] for arg in node.args]))
        elif node.op == "constant":
            values.append(node.constant)
        else:
            values.append(numbers[node.place] if node.op == "number" else state[node.place - graph.elements])
    return values


def _on_scalars(op: str, args: list[Any]) -> Any:
    if any(isinstance(arg, Tensor) for arg in args):
        return on_tensors(op, args)
    try:
        return float(_ON_FLOATS[op](*args))
    except (KeyError, ArithmeticError, ValueError):  # Python raises where IEEE arithmetic gives inf or NaN
        return on_tensors(op, [torch.tensor(arg, dtype=torch.float64, device="cpu") for arg in args]).item()


def on_tensors(op: str, args: Sequence[Any]) -> Any:
    """One operation of a graph. At least one operand is a tensor."""
    if op in _ARITHMETIC:
        return _ARITHMETIC[op](*args)
    sample = next(arg for arg in args if isinstance(arg, Tensor))
    if op in _COMPARISONS:
        return _COMPARISONS[op](*args).to(sample.dtype)
    first, *others = (arg if isinstance(arg, Tensor) else sample.new_full((), arg) for arg in args)
    return getattr(torch, op)(first != 0 if op == "where" else first, *others)
