"""How a rule hands a value to a PyTorch function of whole matrices."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import PARAM, Domain, Node, Op
from fusestep._compiler.ir.graph import MatrixCall, ScalarName
from fusestep._compiler.ir.verifier import load_of


def map_matrices(function: Callable[..., Tensor], value: Value, *arguments: Any) -> Value:
    """Returns `function(stack, *arguments)` for this parameter's matrix in the stack. A rule can do so once.

    Args:
        function: ordinary PyTorch code. It gets a stack of shape (count, rows, columns) in float32, or in float64 for
            such parameters, and may overwrite it. It returns a tensor of that shape, and treats each matrix by itself.
        value: has the parameter's shape. Its first dimension gives the rows, and all others the columns.
        arguments: hyperparameters, which arrive as floats, or constants, or tuples of either.

    Given a real tensor, it calls the function at once, on a stack of that one matrix.
    """
    if not (callable(function) and isinstance(value, Value | Tensor)):
        raise TypeError("map_matrices takes a function, and then one of the rule's values")
    if isinstance(value, Tensor):
        return function(value.flatten(1)[None].clone(), *arguments).reshape(value.shape).to(value.dtype)
    if any(isinstance(captured, Value) for captured in _captured_by(function)):
        raise TypeError(
            "the function of map_matrices runs later, on real tensors, so it cannot capture the rule's values. Pass "
            "hyperparameters as arguments: `map_matrices(function, value, steps)`"
        )
    tracer = value.tracer
    if load_of(PARAM) not in tracer.nodes:
        raise TypeError("map_matrices works only in an optimizer's update_rule")
    if tracer.nodes[value.node].domain is not Domain.ELEMENT:
        raise TypeError("map_matrices needs a value that varies with each of the parameter's elements")
    if any(node.call for node in tracer.nodes):
        raise TypeError("a rule can call map_matrices once: let one function do all of the work on matrices")
    if value.ndim < 2:
        raise ValueError(f"this rule works on matrices, so it needs at least 2 dimensions, but there are {value.ndim}")
    call = MatrixCall(function, _described(arguments, tracer))
    result: Value = tracer.record(Node(Op.MATRIX_CALL, (), Domain.ELEMENT, call=call), [value])
    return result


def _captured_by(function: Callable[..., Tensor]) -> list[Any]:
    captured = [*function.args, *function.keywords.values()] if isinstance(function, partial) else []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # a variable that is yet to be assigned
            captured.append(cell.cell_contents)
    return captured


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
