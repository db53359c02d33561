"""Lets a dense rule serve sparse tensors, by handing it only the entries that they store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from fusestep._expressions import Graph


@contextmanager
def densified(graph: Graph, row: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Gives a dense stand-in for the row, and afterwards stores what the graph wrote to it."""
    elements, scalars = row[: graph.elements], row[graph.elements :]
    sparse = {place: tensor for place, tensor in enumerate(elements) if tensor.is_sparse}
    written = [place for place, _ in graph.element_outputs]
    depths = {tensor.sparse_dim() for tensor in sparse.values()}
    if len(depths) == 1 and 0 not in depths and _ignores_zeros(graph, frozenset(sparse)):
        indices, values = _on_common_indices(sparse)
        where = tuple(indices)
        dense = [values[place] if place in sparse else tensor[where] for place, tensor in enumerate(elements)]
        yield [*dense, *scalars]
        for place in written:
            if place in sparse:
                row[place].copy_(_sparse_like(row[place], indices, dense[place], is_coalesced=True))
            else:
                row[place].index_put_(where, dense[place])
    else:
        dense = [tensor.to_dense() if tensor.is_sparse else tensor for tensor in elements]
        yield [*dense, *scalars]
        for place in sparse.keys() & written:
            row[place].copy_(dense[place].to_sparse(row[place].sparse_dim()))


def _on_common_indices(tensors: dict[int, Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
    """Every index that any of the tensors stores, once, and each tensor's values there."""
    parts = {place: tensor.coalesce() for place, tensor in tensors.items()}
    if len(parts) > 1:
        indices = torch.cat([part.indices() for part in parts.values()], dim=1)
        padded = {}
        for place, own in parts.items():
            values = [
                part.values() if other == place else own.values().new_zeros(part.values().shape)
                for other, part in parts.items()
            ]
            padded[place] = _sparse_like(own, indices, torch.cat(values), is_coalesced=False).coalesce()
        parts = padded
    return next(iter(parts.values())).indices(), {place: part.values() for place, part in parts.items()}


def _sparse_like(tensor: Tensor, indices: Tensor, values: Tensor, is_coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False, is_coalesced=is_coalesced)


@cache
def _ignores_zeros(graph: Graph, sparse: frozenset[int]) -> bool:
    """Whether the graph changes nothing where all of the sparse columns are zero."""
    equals: list[int | None] = []  # for each node: None if it is zero there, or else a node that it equals
    for index, node in enumerate(graph.nodes):
        args = [equals[arg] for arg in node.args]
        if node.op == "column":
            equals.append(None if node.place in sparse else index)
        elif (node.op == "mul" and None in args) or (node.op in ("div", "neg", "sqrt", "detach") and args[0] is None):
            equals.append(None)
        elif node.op in ("add", "sub") and args[1] is None:
            equals.append(args[0])
        else:
            equals.append(args[1] if node.op == "add" and args[0] is None else index)
    own = {node.place: equals[index] for index, node in enumerate(graph.nodes) if node.op == "column"}
    return all(
        equals[index] is None if place in sparse else place in own and equals[index] == own[place]
        for place, index in graph.element_outputs
    )
