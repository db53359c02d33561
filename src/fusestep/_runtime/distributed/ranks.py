"""One norm for all ranks, with one small all-reduce for each process group.

The parameters alone decide which ranks take part, so a rank that has no gradients joins in like any other.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from fusestep._backends.aten.norm import scaled_norm
from fusestep._backends.dtypes import working_dtype
from fusestep._native import Plan
from fusestep._runtime.device_support import is_on_host
from fusestep._runtime.distributed.collectives import Peers, raise_if
from fusestep._runtime.distributed.shards import Layout, layouts_of, placement_error
from fusestep._runtime.norms import CPU, Norm, as_widest, each_once, gradient_norm, norm_of, probe_of, shared_path
from fusestep._runtime.program import Stage
from fusestep._torch_internals.tensors import increment_versions, sharding_placements

Measure = Callable[[float], Norm]  # takes an order
Span = dict[int, bool]  # for each kind that spans a process group, whether its ranks hold different parts

_REPLICA_TOLERANCE = 2.0**-8  # by which norms of one gradient may differ, where its kernels are not deterministic
_NOT_REPLICAS = (
    "the plain tensors beside these DTensors count once in the norm, as replicas, but their norm differs from rank to "
    "rank. Make those that differ DTensors too, or pass the whole model's norm: `optimizer.step(grad_norm=norm)`"
)


class Ranks:
    """The ranks that hold parts of some tensors. `kinds` are their distinct layouts, which are measured apart.

    `partition` has the ranks among which an optimizer's parameters are dealt out whole, if they are.
    """

    is_alone = False  # the other ranks may not be in this call, so nothing is exchanged
    uses_norm = True  # or all that matters is whether it is finite
    has_gpu_collectives = False  # the update exchanges sums or matrices, which a GPU's skip flag does not stop

    # A norm's stages hand these on: a norm for each kind, a probe for each, and whether plain tensors are no replicas.
    _values: Tensor
    _dtype: torch.dtype

    def __init__(self, tensors: Sequence[Tensor], partition: Peers | None = None) -> None:
        self.tensors, self.partition = tensors, partition
        self.layouts = layouts = layouts_of(tensors)
        is_uniform = not layouts or layouts.count(layouts[0]) == len(layouts)
        self.kinds: list[Layout] = (layouts[:1] or [None]) if is_uniform else list(dict.fromkeys(layouts))

    def placement_error(self, may_be_partial: bool = False) -> tuple[int, str] | None:
        """Returns the position of a tensor whose placement is unknown, and the error."""
        errors = ((kind, placement_error(kind, may_be_partial)) for kind in self.kinds)
        return next(((self.layouts.index(kind), error) for kind, error in errors if error), None)

    def norm_stages(self, plan: Plan, order: float) -> list[Stage]:
        """Returns the stages that take the norm of all ranks' gradients. All ranks must run them."""
        if not order > 0:
            raise ValueError(f"norm_type must be positive for tensors that are spread over ranks, but is {order}")
        groups = {} if self.is_alone else self._groups()
        device = next((peers.device for peers in groups), self.tensors[0].device if self.tensors else CPU)
        spans = list(groups.values())
        actions: list[Callable[[], object]] = [
            partial(self._measure, plan, order, device),
            *(partial(self._all_reduce, peers, order, *spans[at:]) for at, peers in enumerate(groups)),
            partial(self._whole_norm, order),
        ]
        return [Stage(action, writes=False) for action in actions]

    def _measure(self, plan: Plan, order: float, device: torch.device) -> None:
        measures: list[Measure] = [partial(gradient_norm, plan)]
        if len(self.kinds) > 1:
            parts: dict[Layout, list[Tensor]] = {kind: [] for kind in self.kinds}
            entries = list(each_once(plan.entries()))
            for layout, entry in zip(layouts_of([entry.param for entry in entries]), entries, strict=True):
                parts[layout].append(entry.grad)
            measures = [partial(norm_of, part, path=shared_path(entries)) for part in parts.values()]
        norms = [measure(order) for measure in measures]
        probes = [probe_of(norm, order, measure) for norm, measure in zip(norms, measures, strict=True)]
        values = *(norm.value for norm in norms), *probes, 0.0
        self._values = torch.stack([as_widest(value, device) for value in values])
        self._dtype = working_dtype(norm.dtype for norm in norms)

    def _all_reduce(self, peers: Peers, order: float, is_split: Span, *later: Span) -> None:
        # Each rank fills a row of its own, so the sum is exact, and all ranks go on from the same bits.
        rows = torch.zeros(peers.group.size(), len(self._values), dtype=self._values.dtype, device=peers.device)
        rows[peers.group.rank()] = self._values
        rows = peers.sum(rows)
        merged = rows.amax(0)  # replicas agree, unless one has no gradient or a bad one
        for place in range(len(self.kinds)):
            if is_split.get(place):
                merged[place] = scaled_norm(rows[:, place], order)
            elif place not in is_split and any(span.get(place) for span in later):
                merged[place] = self._values[place]  # it is still in parts, which this group need not line up with
        if self._has_replicas(order):
            merged[-1] += _disagree(rows[:, self.kinds.index(None)])
        self._values = merged

    def _whole_norm(self, order: float) -> Norm:
        values, count = self._values, len(self.kinds)
        device = self.tensors[0].device if self.tensors else values.device
        if self._has_replicas(order):
            raise_if(values[-1].to(device) != 0, _NOT_REPLICAS)
        value, probe = (as_widest(x, device) for x in (scaled_norm(values[:count], order), values[count:-1].amax()))
        if is_on_host(value):
            return Norm(value.item(), self._dtype, device, probe.item())
        return Norm(value, self._dtype, device, probe)

    def replicated(self, norm: Tensor) -> Tensor:
        """Returns a norm as PyTorch would: as a DTensor."""
        mesh = next(kind[0] for kind in self.kinds if kind)
        return torch.distributed.tensor.DTensor.from_local(norm, mesh, run_check=False)

    def bump_versions(self, plan: Plan) -> None:
        """Counts a step's write to each parameter. Autograd watches a DTensor's own version, not its local tensor's."""
        if self.kinds != [None]:
            increment_versions(plan.params_and_gradients()[0])

    def _has_replicas(self, order: float) -> bool:
        """Returns whether the result relies on plain tensors being the same on all ranks."""
        return None in self.kinds and len(self.kinds) > 1 and self.uses_norm and order != math.inf

    def _groups(self) -> dict[Peers, Span]:
        """Returns the process groups. Smaller meshes come first, so that their norms are whole before they go on."""
        groups: dict[Peers, Span] = {}
        meshes = [(place, *kind) for place, kind in enumerate(self.kinds) if kind]
        for place, mesh, placements in sorted(meshes, key=lambda entry: entry[1].size()):
            if mesh.get_coordinate() is not None:
                for dim, placement in enumerate(placements):
                    groups.setdefault(Peers.along(mesh, dim), {})[place] = type(placement) in sharding_placements()
        if self.partition:
            groups[self.partition] = dict.fromkeys(range(len(self.kinds)), True)
        return {peers: is_split for peers, is_split in groups.items() if peers.group.size() > 1}


def _disagree(norms: Tensor) -> Tensor:
    """Returns whether the ranks' norms differ. A rank may have no gradients, and an overflow is no disagreement."""
    largest = norms.amax()
    return ((norms > 0) & (norms < largest * (1 - _REPLICA_TOLERANCE))).any() & (largest < math.inf)
