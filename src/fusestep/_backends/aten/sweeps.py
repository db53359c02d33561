"""Runs schedules with PyTorch operations, an entry at a time."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusestep._backends.aten import interpreter
from fusestep._backends.counters import counts
from fusestep._backends.dtypes import widest_dtype, working_dtype
from fusestep._compiler.ir import Domain, Op
from fusestep._compiler.passes.scaling import with_passes
from fusestep._compiler.schedule import Sweep, Temporary, schedule, schedule_terms
from fusestep._native import Entry, Limit, Number, Path

_REDUCE: dict[Op, Callable[[Tensor, list[int], torch.dtype], Tensor]] = {
    Op.SUM: lambda x, dims, wide: x.sum(dims, True, dtype=wide),
    Op.SUM_SQUARES: lambda x, dims, wide: x.to(wide).square().sum(dims, True),
    Op.AMAX: lambda x, dims, wide: (x.amax(dims, True) if x.numel() else x.sum(dims, True) - math.inf).to(wide),
}


class Sweeps:
    """The schedules of some entries that no kernel takes. `_runtime/sweeps.py` describes the interface."""

    def __init__(
        self,
        entries: list[Entry],
        passes: int,
        shared: tuple[Number, ...],
        of_terms: bool,
        wholes: list[torch.Size] | None,
    ) -> None:
        self.entries, self.shared, self.wholes, self.of_terms = entries, shared, wholes, of_terms
        self.positions = [entry.position for entry in entries]
        self.schedules = [(schedule_terms if of_terms else schedule)(with_passes(e.graph, passes)) for e in entries]
        self.values: list[dict[int, Tensor]] = [{} for _ in entries]  # of each entry's temporaries, by their nodes
        self._terms: list[dict[int, Tensor]] = [{} for _ in entries]  # of each entry, by the total's number

    @property
    def terms(self) -> Tensor:
        device = self.entries[0].local.device
        zero = torch.zeros((), dtype=widest_dtype(device), device=device)
        terms = [entry.get(number, zero).to(zero) for entry in self._terms for number in range(Limit.MAX_TOTALS)]
        return torch.stack(terms).view(len(self.entries), -1)

    def run(self, number: int | None, totals: Tensor | None) -> None:
        for index, (entry, scheduled) in enumerate(zip(self.entries, self.schedules, strict=True)):
            with torch.set_grad_enabled(entry.path is Path.DIFFERENTIABLE):
                for sweep in scheduled.sweeps if number is None else scheduled.sweeps[number : number + 1]:
                    self._run_sweep(index, sweep, totals)
            if number is None:
                self.values[index].clear()
        if not number:
            counts["operations norm" if self.of_terms else "interpreter"] += len(self.entries)

    def values_of(self, index: int, temporary: Temporary) -> Tensor:
        return self.values[index][temporary.node]

    def _run_sweep(self, index: int, sweep: Sweep, totals: Tensor | None) -> None:
        entry, values = self.entries[index], self.values[index]
        first, wide = entry.local, widest_dtype(entry.local.device)
        whole = self.wholes[entry.position] if self.wholes else first.shape
        sizes = _sizes_in(sweep.domain, first.shape)
        pairs = zip((operand.domain for operand in entry.graph.operands), entry.tensors, strict=True)
        tensors = [x.view(_sizes_in(domain, first.shape)) if domain.is_partial else x for domain, x in pairs]
        working = working_dtype(tensors[at].dtype for at in entry.graph.operands_in(Domain.ELEMENT))
        dtype = working if sweep.domain is Domain.ELEMENT else wide

        for _, temporary, is_written in sweep.accesses():
            if temporary.op is Op.SIZE:
                tensors.append(float(math.prod(_sizes_in(int(temporary.label, 16), whole))))
            elif temporary.op is Op.TOTAL and totals is not None:
                tensors.append(totals[int(temporary.label)])
            elif temporary.op is Op.TOTAL:
                tensors.append(self._terms[index].setdefault(int(temporary.label), first.new_zeros((), dtype=wide)))
            elif is_written:
                tensors.append(first.new_empty(sizes, dtype=dtype))
            else:
                tensors.append(values[temporary.node].to(wide if temporary.domain is Domain.TENSOR else dtype))
        interpreter.evaluate_into(sweep.graph, self.shared + entry.scalars, tensors)
        for position, temporary, is_written in sweep.accesses():
            if is_written and temporary.op is not Op.TOTAL:
                values[temporary.node] = _reduced(tensors[position], temporary, wide)


def _sizes_in(domain: int, sizes: Sequence[int]) -> list[int]:
    return [size if domain >> len(sizes) - 1 - dim & 1 else 1 for dim, size in enumerate(sizes)]


def _reduced(elements: Tensor, temporary: Temporary, wide: torch.dtype) -> Tensor:
    if temporary.op not in _REDUCE:
        return elements
    dims = [-1 - axis for axis in range(elements.dim()) if not temporary.domain >> axis & 1]
    return _REDUCE[temporary.op](elements, dims, wide)
