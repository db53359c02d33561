"""Lets a dense rule serve sparse tensors, by running it only where they store entries."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusestep._backends import llvm
from fusestep._backends.aten.tensors import coalesced, dense_of
from fusestep._compiler.ir.properties import adds_linearly, ignores_zeros
from fusestep._native import Batch, Number, Path
from fusestep._runtime.kernels import survey
from fusestep._torch_internals import stored_indices, stored_values

RunDense = Callable[[list[Tensor]], None]

_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def add_rows(batch: Batch, index: int, shared: tuple[Number, ...]) -> bool:
    """Runs a kernel if all that the graph does is add a multiple of a sparse second column. Or returns False.

    A sum can take repeated indices as they come, unless each term would be rounded to 16 bits.
    """
    if not adds_linearly(batch.graph, 1):
        return False
    total, term, *_ = row = batch.row(index)
    if not (term.is_sparse and term.sparse_dim() == 1 and total.is_cpu and total.dtype in _WIDE):
        return False
    return _run_kernel(batch, row, stored_indices(term), {1: (stored_values(term), None)}, shared)


def run(batch: Batch, row: Sequence[Tensor], run_dense: RunDense) -> None:
    """Applies the batch's graph to a row in which some tensors are sparse."""
    graph = batch.graph
    sparse = {place: tensor for place, tensor in enumerate(row) if tensor.is_sparse}
    depth, *other_depths = {tensor.sparse_dim() for tensor in sparse.values()}
    places = tuple(sparse)
    if other_depths or not depth or batch.path is Path.DIFFERENTIABLE or not ignores_zeros(graph, places):
        _run_everywhere(batch, row, run_dense)
        return
    wants_kernel = batch.path is Path.KERNEL and depth == 1 and 0 not in sparse and row[0].is_cpu
    indices, entries = _on_common_indices(sparse, graph.written)
    if not (wants_kernel and _run_kernel(batch, row, indices, entries)):
        _run_gathered(batch, row, indices, entries, run_dense)


# For each sparse column: values, and which of them belongs to each common index (None if they are in step).
Entries = dict[int, tuple[Tensor, Tensor | None]]


def _run_kernel(
    batch: Batch, row: Sequence[Tensor], indices: Tensor, entries: Entries, shared: tuple[Number, ...] = ()
) -> bool:
    """In place, with no copy of the dense tensors' rows. Returns False if a kernel cannot take them."""
    tensors = list(row)
    picks: list[Tensor | None] = [indices] * batch.graph.elements
    for place, (values, pick) in entries.items():
        tensors[place], picks[place] = values, pick
    table = survey([batch.with_row(tensors)], picks)
    if table.kernel_rows:
        llvm.run(table, shared)
    return bool(table.kernel_rows)


def _run_gathered(batch: Batch, row: Sequence[Tensor], indices: Tensor, entries: Entries, run_dense: RunDense) -> None:
    where, dense = tuple(indices), list(row)
    for place in range(batch.graph.elements):
        values, pick = entries.get(place, (row[place], where))
        dense[place] = values if pick is None else values[pick]
    run_dense(dense)
    for place, _ in batch.graph.element_outputs:
        if place not in entries:
            row[place].index_put_(where, dense[place])


def _run_everywhere(batch: Batch, row: Sequence[Tensor], run_dense: RunDense) -> None:
    dense = [dense_of(tensor) if tensor.is_sparse else tensor for tensor in row]
    run_dense(dense)
    for place, _ in batch.graph.element_outputs:
        if row[place].is_sparse:
            row[place].copy_(dense[place].to(row[place].dtype).to_sparse(row[place].sparse_dim()))


def _on_common_indices(sparse: dict[int, Tensor], written: int) -> tuple[Tensor, Entries]:
    """Every index that any tensor stores, once. Tensors that are written grow to store all of them."""
    parts = {place: coalesced(tensor) for place, tensor in sparse.items()}
    grown = {place: tensor for place, tensor in sparse.items() if written >> place & 1}
    for place, tensor in grown.items():
        whole = parts[place]
        for other in parts.keys() - {place}:
            whole = _with_entries_at(whole, stored_indices(parts[other]))
        if whole is not tensor:
            tensor.data = whole.to(tensor.dtype)
    common, *others = (grown or parts).values()
    for part in () if grown else others:
        common = _with_entries_at(common, stored_indices(part))
    indices = stored_indices(common)
    entries: Entries = {}
    for place, part in (parts | grown).items():
        values, own = stored_values(part), stored_indices(part)
        if own.shape == indices.shape:
            entries[place] = values, None
        else:  # what it does not store is read from an extra entry of zeros
            pick = indices.new_full(indices.shape[1:], len(values))
            found = torch.searchsorted(_flat(indices, part.shape), _flat(own, part.shape))
            pick[found] = torch.arange(len(values), device=pick.device)
            entries[place] = torch.cat([values, values.new_zeros(1, *values.shape[1:])]), pick
    return indices, entries


def _with_entries_at(tensor: Tensor, wanted: Tensor) -> Tensor:
    """Inserts zeros into a coalesced tensor, without sorting it again. Returns the same tensor if it has them all."""
    indices, values = stored_indices(tensor), stored_values(tensor)
    if not len(values):
        indices, values = wanted.clone(), values.new_zeros(wanted.shape[1], *values.shape[1:])
    else:
        keys, wanted_keys = _flat(indices, tensor.shape), _flat(wanted, tensor.shape)
        places = torch.searchsorted(keys, wanted_keys)
        (new,) = (keys[places.clamp(max=len(keys) - 1)] != wanted_keys).nonzero(as_tuple=True)
        if not len(new):
            return tensor
        places = places[new] + torch.arange(len(new), device=new.device)
        is_old = keys.new_ones(len(keys) + len(new)).index_fill_(0, places, 0)
        sources = is_old.cumsum_(0).sub_(1).clamp_(min=0)
        indices = indices.index_select(1, sources).index_copy_(1, places, wanted[:, new])
        values = values.index_select(0, sources).index_fill_(0, places, 0)
    return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False, is_coalesced=True)


def _flat(indices: Tensor, shape: torch.Size) -> Tensor:
    """One number for each index, in the same order."""
    flat = indices[0]
    for dim in range(1, len(indices)):
        flat = flat * shape[dim] + indices[dim]
    return flat.contiguous()
