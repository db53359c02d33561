"""One list of tensors, such as a model's gradients, to measure and to rewrite in place."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusestep._backends import cpu
from fusestep._backends.operations import norm as operations
from fusestep._backends.operations.tensors import as_real
from fusestep._backends.precision import working_dtype
from fusestep._expressions import Graph, Tracer, Value
from fusestep._host import Batch, Number, Obstacle, Path, Table
from fusestep._routing.route import is_on_host, run, suits_foreach
from fusestep._torch_internals import stored_values


def _trace(function: Callable[[Value, Value], Value | float] | None) -> Graph:
    tracer = Tracer()
    element = tracer.column()
    return tracer.graph([element], {0: function(element, tracer.number(0))} if function else {})


class TensorList:
    """The tensors are checked once, for both a norm and the rewrite that the list was made for."""

    READ = _trace(None)
    ZERO = _trace(lambda x, _: 0.0)
    SCALE = _trace(lambda x, factor: x * factor)
    UNSCALE = _trace(lambda x, scale: x / scale)
    CLAMP = _trace(lambda x, limit: x.maximum(-limit).minimum(limit))

    def __init__(self, tensors: list[Tensor], graph: Graph, path: Path) -> None:
        self.tensors = tensors
        self.graph = graph
        self.path = path
        self.table = Table([Batch(graph, (), [tensors], path)])

    @property
    def has_complex(self) -> bool:
        return bool(self.table.formats & cpu.HAS_COMPLEX) or any(t.is_complex() for t in self._leftovers())

    @property
    def is_on_host(self) -> bool:
        return all(map(is_on_host, self._leftovers()))

    def norm(self, order: float) -> Number:
        """A float where the norm is known on the host, or else a tensor on the first tensor's device."""
        total = None if self.table.leftovers else cpu.norm(self.table, order)
        if total is not None:
            return total
        with torch.no_grad():
            return TensorList([_sizes(t, order) for t in self.tensors], self.READ, self.path)._mixed_norm(order)

    def norm_as_tensor(self, norm: Number) -> Tensor:
        """On the first tensor's device, in float32 unless a tensor is wider."""
        if not self.tensors:
            return torch.tensor(0.0)
        dtype = torch.float64 if self.table.formats & cpu.HAS_FLOAT64 else torch.float32
        if self.table.leftovers:
            dtype = working_dtype([dtype, *(tensor.dtype for tensor in self._leftovers())])
        if isinstance(norm, Tensor):
            return norm.to(dtype)
        if dtype is torch.float32 and norm > _LARGEST_FLOAT32:  # PyTorch would refuse to round it
            norm = torch.inf
        return torch.scalar_tensor(norm, dtype=dtype, device=self.tensors[0].device)

    def rewrite(self, number: Number = 0.0) -> None:
        """Applies the graph once to each stored element, however many tensors or indices lead to it."""
        if not self.table.leftovers or not any(obstacles for _, _, obstacles in self.table.leftovers):
            run(self.table, (number,))
            return
        with torch.no_grad():
            unique = {id(tensor): tensor for tensor in self.tensors}.values()
            stored = TensorList([self._stored(tensor) for tensor in unique], self.graph, self.path)
            shared = [row for _, row, obstacles in stored.table.leftovers if obstacles & Obstacle.OVERLAP]
            separate = stored.tensors.copy()
            for row in shared:
                separate[row] = separate[row].clone()
            run(TensorList(separate, self.graph, self.path).table if shared else stored.table, (number,))
            for row in shared:
                stored.tensors[row].copy_(separate[row])

    def _leftovers(self) -> list[Tensor]:
        return [self.tensors[row] for _, row, _ in self.table.leftovers]

    def _mixed_norm(self, order: float) -> Number:
        device = self.tensors[0].device if self.tensors else torch.device("cpu")
        total = cpu.norm(self.table, order) if self.table.formats else None
        if total is None:
            rest = self.tensors
        else:
            rest = [*self._leftovers(), torch.scalar_tensor(total, dtype=torch.float64, device="cpu")]
        lists = self.path is not Path.LOOP and all(map(suits_foreach, rest))
        norm = operations.norm(rest, order, device, lists=lists)
        return norm.item() if is_on_host(norm) else norm

    def _stored(self, tensor: Tensor) -> Tensor:
        """A view with each of the tensor's stored elements once."""
        if tensor.layout is not torch.strided:
            if self.graph is self.ZERO:  # drop the entries, or they pile up from step to step
                tensor.zero_()
            elif self.graph is self.CLAMP and tensor.is_sparse:  # repeated indices must be added up first
                tensor.copy_(tensor.coalesce())
            return stored_values(tensor)
        if 0 in tensor.stride():
            return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        return tensor


_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def _sizes(tensor: Tensor, order: float) -> Tensor:
    """A real, strided tensor with the same norm."""
    if tensor.layout is not torch.strided:
        # Zeros count only in a negative order.
        tensor = tensor.to_dense() if order < 0 else stored_values(tensor.coalesce() if tensor.is_sparse else tensor)
    if not tensor.is_complex():
        return tensor
    return as_real(tensor) if order == 2 else tensor.to(torch.promote_types(tensor.dtype, torch.complex64)).abs()
