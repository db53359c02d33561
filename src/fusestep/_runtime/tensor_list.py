"""One list of tensors, such as a model's gradients, to measure and to rewrite in place."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import coalesced
from fusestep._compiler import Graph, Tracer, Value
from fusestep._native import HAS_COMPLEX, Batch, Number, Obstacle, Path, devices
from fusestep._runtime.distributed import shards
from fusestep._runtime.distributed.ranks import Ranks
from fusestep._runtime.kernels import survey
from fusestep._runtime.norms import Norm, any_norm, kernel_norm
from fusestep._runtime.route import is_on_host, run
from fusestep._torch_internals import is_immutable_zero, stored_values


def trace_rewrite(function: Callable[..., Value | float], numbers: int = 1) -> Graph:
    """The graph that replaces an element with `function(element, *numbers)`."""
    tracer = Tracer()
    element = tracer.column()
    return tracer.graph([element], {0: function(element, *map(tracer.number, range(numbers)))})


class TensorList:
    """The tensors are checked once, for both a norm and the rewrite that the list was made for."""

    ZERO = trace_rewrite(lambda x: 0.0, 0)
    SCALE = trace_rewrite(lambda x, factor: x * factor)
    CLAMP = trace_rewrite(lambda x, limit: x.clamp(-limit, limit))

    def __init__(self, tensors: list[Tensor], graph: Graph, path: Path) -> None:
        self.tensors = tensors
        self.graph = graph
        self.path = path
        self.table = survey([Batch(graph, (), [tensors], path)])

    @property
    def has_complex(self) -> bool:
        return bool(self.table.formats(0) & HAS_COMPLEX) or any(t.is_complex() for t in self._leftovers())

    @property
    def is_on_host(self) -> bool:
        return self.table.devices <= devices.HOST and all(map(is_on_host, self._leftovers()))

    def norm(self, order: float) -> Norm:
        return kernel_norm(self.table, 0, order) or any_norm(self.tensors, order, self.path)

    def total_norm(self, order: float) -> Norm:
        """Of the tensors that these are this rank's parts of."""
        return self.norm(order)

    def presented(self, norm: Tensor) -> Tensor:
        """As PyTorch would return it."""
        return norm

    def rewrite(self, *numbers: Number) -> None:
        """Applies the graph once to each stored element, however many tensors or indices lead to it."""
        if not self.table.leftovers or not any(obstacles for _, _, obstacles in self.table.leftovers):
            run(self.table, numbers)
            return
        with torch.no_grad():
            unique = {id(tensor): tensor for tensor in self.tensors if not is_immutable_zero(tensor)}.values()
            stored = TensorList([self._stored(tensor) for tensor in unique], self.graph, self.path)
            shared = [row for _, row, obstacles in stored.table.leftovers if obstacles & Obstacle.OVERLAP]
            separate = stored.tensors.copy()
            for row in shared:
                separate[row] = separate[row].clone()
            run(TensorList(separate, self.graph, self.path).table if shared else stored.table, numbers)
            for row in shared:
                stored.tensors[row].copy_(separate[row])

    def zero(self) -> None:
        """A tensor whose memory is out of sight zeroes itself: a sparse one drops its entries, say."""
        opaque = {row for _, row, obstacles in self.table.leftovers if obstacles & Obstacle.OPAQUE}
        if not opaque:
            self.rewrite()
            return
        others = [tensor for row, tensor in enumerate(self.tensors) if row not in opaque]
        TensorList(others, self.graph, self.path).rewrite()
        for row in opaque:
            if not is_immutable_zero(self.tensors[row]):
                self.tensors[row].zero_()

    def _leftovers(self) -> list[Tensor]:
        return [self.tensors[row] for _, row, _ in self.table.leftovers]

    def _stored(self, tensor: Tensor) -> Tensor:
        """A view with each of the tensor's stored elements once."""
        if tensor.layout is not torch.strided:
            if self.graph is self.CLAMP and tensor.is_sparse:  # repeated indices must be added up first
                tensor.copy_(coalesced(tensor).to(tensor.dtype))
            tensor = stored_values(tensor)
        if 0 in tensor.stride():
            return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        return tensor


class ShardedList(TensorList):
    """The local parts of some DTensors, and maybe plain tensors. Each has the layout of its owner."""

    def __init__(self, tensors: list[Tensor], graph: Graph, path: Path, owners: list[Tensor], ranks: Ranks) -> None:
        super().__init__(shards.locals_of(tensors), graph, path)
        self.owners, self.ranks = owners, ranks

    def total_norm(self, order: float) -> Norm:
        return self.ranks.norm(lambda: (self.owners, self.tensors), self.norm, order, self.path)

    def presented(self, norm: Tensor) -> Tensor:
        mesh = next(kind[0] for kind in self.ranks.kinds if kind)
        return torch.distributed.tensor.DTensor.from_local(norm, mesh, run_check=False)
