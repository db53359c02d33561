"""The graph's printer and verifier."""

import dataclasses

import pytest
from support import CASES

from fusestep._compiler.ir import GRAD, PARAM, Domain, DType, Node, Op, Operand, Role
from fusestep._compiler.ir.verifier import verify


def test_a_graph_prints_as_it_reads():
    assert str(CASES[0].graph()).splitlines() == [
        "graph(param, grad, *, lr, momentum, dampening, weight_decay, nesterov, maximize):",
        "  %0: float[element] = load param",
        "  %1: float[element] = load grad",
        "  %2: float[tensor] = scalar lr",
        "  %3: float[element] = mul %2, %1",
        "  %4: float[element] = sub %0, %3",
        "  param <- %4",
    ]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node(Op.MUL, (2, 4), Domain.ELEMENT), "does not come before it"),
        (Node(Op.MUL, (2,), Domain.ELEMENT), "wrong arguments or type"),
        (Node(Op.MUL, (2, 1), Domain.TENSOR), "wrong arguments or type"),
        (Node(Op.XOR, (2, 1), Domain.ELEMENT, DType.INT), "wrong arguments or type"),
        (Node(Op.LOAD, (), Domain.ELEMENT, label="other"), "not one of the graph's inputs"),
    ],
)
def test_a_bad_node_is_refused(node, message):
    graph = CASES[0].graph()
    with pytest.raises(ValueError, match=f"%3 .*{message}"):
        verify(dataclasses.replace(graph, nodes=(*graph.nodes[:3], node, graph.nodes[4])))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outputs": ((PARAM, 4), (PARAM, 3))}, "written twice"),
        ({"outputs": ((PARAM, 5),)}, "no operand or no node"),
        ({"operands": (PARAM, GRAD, GRAD)}, "distinct"),
        ({"operands": (PARAM, GRAD, step := Operand(Role.STATE, "n", Domain.TENSOR)), "outputs": ((step, 4),)}, "hold"),
    ],
)
def test_bad_operands_and_outputs_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        verify(dataclasses.replace(CASES[0].graph(), **changes))
