"""What can be proved about a graph, so that sparse tensors and skipped steps need no rules of their own."""

from functools import cache

from fusestep._compiler.ir.graph import Graph, Node

_KEEP_ZERO = ("div", "neg", "sqrt", "detach", "abs", "sign")
_KEEP_STORED = ("high", "low", "dither")  # they give back what columns held


@cache
def ignores_zeros(graph: Graph, sparse: tuple[int, ...]) -> bool:
    """Whether the graph changes nothing where all of the `sparse` columns are zero."""
    equals: list[int | None] = []  # for each node: None if it is zero there, or else a node that it equals
    for index, node in enumerate(graph.nodes):
        args = [equals[arg] for arg in node.args]
        if node.op == "column":
            equals.append(None if node.place in sparse else index)
        elif (node.op == "mul" and None in args) or (node.op in _KEEP_ZERO and args[0] is None):
            equals.append(None)
        elif node.op in _KEEP_STORED or (node.op in ("add", "sub") and args[1] is None):
            equals.append(args[0])
        else:
            equals.append(args[1] if node.op == "add" and args[0] is None else index)

    def sources(index: int | None) -> set[int]:
        """The columns in which a node is stored."""
        node = Node("constant") if index is None else graph.nodes[index]
        if node.op in ("join", "resume"):
            return {graph.nodes[arg].place for arg in node.args}
        return {node.place} if node.op == "column" else set()

    return all(
        equals[index] is None if place in sparse else place in sources(equals[index])
        for place, index in graph.element_outputs
    )


@cache
def adds_linearly(graph: Graph, column: int) -> bool:
    """Whether all that the graph does to elements is to add a multiple of `column` to the first."""
    if [place for place, _ in graph.element_outputs] != [0]:
        return False
    result = graph.nodes[graph.element_outputs[0][1]]
    if result.op not in ("add", "sub"):
        return False
    start, term = (graph.nodes[arg] for arg in result.args)
    while term.op in ("mul", "neg"):
        factors = [graph.nodes[arg] for arg in term.args if graph.nodes[arg].per_element]
        if len(factors) != 1:
            return False
        (term,) = factors
    return (start.op, start.place, term.op, term.place) == ("column", 0, "column", column)


def guard_of(graph: Graph) -> int | None:
    """A node of the scalar stage that, where it is not zero, leaves every element as it was."""
    flags = set()
    for place, index in graph.element_outputs:
        node = graph.nodes[index]
        if node.op != "where" or graph.nodes[node.args[1]] != Node("column", per_element=True, place=place):
            return None
        flags.add(node.args[0])
    return flags.pop() if len(flags) == 1 and flags <= set(graph.bridge) else None
