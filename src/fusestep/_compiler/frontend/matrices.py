"""How a rule hands values to a PyTorch function of whole matrices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.frontend.captured import content_of
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import PARAM, Domain, Node, Op
from fusestep._compiler.ir.graph import MatrixCall, MatrixView, ScalarName
from fusestep._compiler.ir.stacks import call_in_place
from fusestep._compiler.ir.verifier import load_of


def map_matrices(
    function: Callable[..., Any],
    value: Value | Sequence[Value],
    *arguments: Any,
    outputs: int = 1,
    flatten: bool = True,
    splits: int = 1,
    transposed: bool = False,
) -> Any:
    """Returns `function(stack, *arguments)` for this parameter's matrices in the stack.

    Args:
        function: ordinary PyTorch code. It gets a stack of shape (count, rows, columns) in float32, or in float64 for
            such parameters, and may overwrite it. It returns a tensor of that shape, and treats each matrix by itself.
        value: has the parameter's shape, or is broadcast to it. With a tuple, the function gets a stack for each.
        arguments: hyperparameters, which arrive as floats, or constants, or tuples of either.
        outputs: if it is more than 1, the function returns a tuple of so many stacks, and this call one of values.
        flatten: the first dimension gives the rows, and all others the columns. With False, the last two dimensions
            are a matrix.
        splits: cuts the rows of each matrix into so many matrices.
        transposed: swaps rows and columns, before any split.

    Given real tensors, it calls the function at once.
    """
    inputs: list[Any] = list(value) if isinstance(value, tuple | list) else [value]
    is_traced = any(isinstance(item, Value) for item in inputs)
    if not (callable(function) and inputs and all(isinstance(item, Value if is_traced else Tensor) for item in inputs)):
        raise TypeError("map_matrices takes a function, and then one of the rule's values or a tuple of them")
    for name, count in (("outputs", outputs), ("splits", splits)):
        if type(count) is not int or count < 1:
            raise TypeError(f"{name} must be a Python int of at least 1, or a hyperparameter annotated `Constant`")
    call = MatrixCall(function, arguments, outputs, MatrixView(bool(flatten), splits, bool(transposed)))
    results = _recorded(call, inputs) if is_traced else _computed(call, inputs)
    return tuple(results) if outputs > 1 else results[0]


def _computed(call: MatrixCall, inputs: list[Tensor]) -> list[Any]:
    stacks = [tensor[None].clone() for tensor in torch.broadcast_tensors(*inputs)]
    stacks += [torch.empty_like(stacks[0]) for _ in range(call.outputs - len(inputs))]
    call_in_place(call, stacks, len(inputs))
    return [stack[0] for stack in stacks[: call.outputs]]


def _recorded(call: MatrixCall, inputs: list[Value]) -> list[Any]:
    if any(isinstance(captured, Value) for captured in _captured_by(call.function)):
        raise TypeError(
            "the function of map_matrices runs later, on real tensors, so it cannot capture the rule's values. Pass "
            "hyperparameters as arguments: `map_matrices(function, value, steps)`"
        )
    tracer = inputs[0].tracer
    if load_of(PARAM) not in tracer.nodes:
        raise TypeError("map_matrices works only in an optimizer's update_rule")
    if (ndim := tracer.kind.ndim) < 2:
        raise ValueError(f"this rule works on matrices, so it needs at least 2 dimensions, but there are {ndim}")
    tracer.broadcast([tracer.load(PARAM)._shape, *(value._shape for value in inputs)])
    call = call._replace(arguments=_described(call.arguments, tracer))
    nodes = (Node(Op.MATRIX_CALL, (), Domain.ELEMENT, label=str(index), call=call) for index in range(call.outputs))
    return [tracer.record(node, inputs) for node in nodes]


def _captured_by(function: Callable[..., Tensor]) -> list[Any]:
    captured = [*function.args, *function.keywords.values()] if isinstance(function, partial) else []
    return [*captured, *map(content_of, getattr(function, "__closure__", None) or ())]


def _described(argument: Any, tracer: Tracer) -> Any:
    """Returns an argument as a `MatrixCall` holds it."""
    if isinstance(argument, tuple | list):
        return tuple(_described(member, tracer) for member in argument)
    if isinstance(argument, Value) and (node := tracer.nodes[argument.node]).op is Op.SCALAR:
        return ScalarName(node.label)
    if argument is None or isinstance(argument, int | float | str):
        return argument
    raise TypeError(
        "all matrices of a stack share the arguments of map_matrices, so each must be a hyperparameter as the rule "
        "got it, a Python number or string, or a tuple of those. Compute anything else inside the function"
    )
