"""One list of tensors, such as a model's gradients, to measure and to rewrite in place."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusestep._backends.aten.tensors import coalesced
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import Graph, Operand, Role
from fusestep._native import HAS_COMPLEX, Number, Path, Plan, Reason, devices
from fusestep._runtime import execution
from fusestep._runtime.device_support import is_on_host
from fusestep._runtime.distributed.ranks import Ranks
from fusestep._runtime.norms import Norm, gradient_norm
from fusestep._runtime.planning import plan_lists, signature_of
from fusestep._runtime.program import run_program
from fusestep._torch_internals.tensors import is_immutable_zero, stored_values


def trace_rewrite(function: Callable[..., Value | float], *scalars: str) -> Graph:
    """Returns the graph that replaces an element with `function(element, *scalars)`."""
    tracer, operand = Tracer(), Operand(Role.TENSOR)
    return tracer.graph([operand], scalars, {operand: function(tracer.load(operand), *map(tracer.scalar, scalars))})


ZERO = trace_rewrite(lambda x: 0.0)
SCALE = trace_rewrite(lambda x, factor: x * factor, "factor")
CLAMP = trace_rewrite(lambda x, limit: x.clamp(-limit, limit), "limit")


class TensorList:
    """A plan of one operand. Its tensors are checked once, for both a norm and the rewrite that it was made for.

    With `ranks`, the plan holds this rank's parts of the tensors.
    """

    def __init__(self, plan: Plan, graph: Graph, path: Path, ranks: Ranks | None = None) -> None:
        self.plan, self.graph, self.path, self.ranks = plan, graph, path, ranks

    @staticmethod
    def of(tensors: list[Tensor], graph: Graph, path: Path) -> "TensorList":
        """Plans a graph over some tensors."""
        return TensorList(plan_lists(signature_of(graph), [tensors], (), path), graph, path)

    @property
    def tensors(self) -> list[Tensor]:
        return self.plan.params_and_gradients()[1]

    @property
    def has_complex(self) -> bool:
        others = self.plan.unmeasured()
        return bool(self.plan.gradient_dtypes & HAS_COMPLEX) or any(entry.local.is_complex() for entry in others)

    @property
    def is_on_host(self) -> bool:
        return self.plan.devices <= devices.HOST and all(is_on_host(entry.local) for entry in self.plan.flagged())

    def total_norm(self, order: float) -> Norm:
        """Returns the norm of the tensors, together with their parts on other ranks."""
        if not self.ranks:
            return gradient_norm(self.plan, order)
        norm: Norm = run_program(self.plan, self.ranks.norm_stages(self.plan, order))
        return norm

    def presented(self, norm: Tensor) -> Tensor:
        """Returns a norm in the form that PyTorch gives it for these tensors."""
        return self.ranks.replicated(norm) if self.ranks else norm

    def rewrite(self, *scalars: Number) -> None:
        """Applies the graph once to each stored element, however many tensors or indices lead to it."""
        if not self.plan.flagged_count or not any(entry.reasons for entry in self.plan.flagged()):
            execution.run(self.plan, 0, scalars)
            return
        with torch.no_grad():
            unique = {id(tensor): tensor for tensor in self.tensors if not is_immutable_zero(tensor)}.values()
            stored = [self._stored(tensor) for tensor in unique]
            plan = TensorList.of(stored, self.graph, self.path).plan
            copies = {entry.position: entry.param.clone() for entry in plan.flagged() if entry.reasons & Reason.OVERLAP}
            if copies:
                plan = TensorList.of(list(map(copies.get, range(len(stored)), stored)), self.graph, self.path).plan
            execution.run(plan, 0, scalars)
            for position, copy in copies.items():
                stored[position].copy_(copy)

    def zero(self) -> None:
        """Zeroes the tensors. One whose memory is out of sight zeroes itself: a sparse one drops its entries, say."""
        opaque = {entry.position: entry.local for entry in self.plan.flagged() if entry.reasons & Reason.OPAQUE}
        if not opaque:
            self.rewrite()
            return
        others = [tensor for position, tensor in enumerate(self.tensors) if position not in opaque]
        TensorList.of(others, self.graph, self.path).rewrite()
        for tensor in opaque.values():
            if not is_immutable_zero(tensor):
                tensor.zero_()

    def _stored(self, tensor: Tensor) -> Tensor:
        """Returns a view that has each of the tensor's stored elements once."""
        if tensor.layout is not torch.strided:
            if self.graph is CLAMP and tensor.is_sparse:  # repeated indices must be added up first
                tensor.copy_(coalesced(tensor).to(tensor.dtype))
            tensor = stored_values(tensor)
        if 0 in tensor.stride():
            return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        return tensor
