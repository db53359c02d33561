"""Collectives on tensors of any device. Under CPU offload they lie on the CPU, which NCCL cannot reach."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._runtime.distributed.shards import Layout
from fusestep._torch_internals.tensors import assert_on_device, has_no_values, sharding_placements


class Peers(NamedTuple):
    """A process group, and the device on which it exchanges tensors."""

    group: Any
    device: torch.device

    @staticmethod
    def along(mesh: Any, dim: int) -> "Peers":
        """Returns this rank's group in one dimension of a mesh."""
        return Peers(mesh.get_group(dim), torch.device(mesh.device_type))

    def sum(self, tensor: Tensor) -> Tensor:
        """Returns the sum over the ranks, on their device. It may overwrite `tensor`."""
        torch.distributed.all_reduce(result := tensor.to(self.device), group=self.group)
        return result

    def maximum(self, tensor: Tensor) -> Tensor:
        """Returns the maximum over the ranks, on their device. It may overwrite `tensor`, and may drop a NaN."""
        torch.distributed.all_reduce(result := tensor.to(self.device), torch.distributed.ReduceOp.MAX, self.group)
        return result

    def all_to_all(self, inbox: Tensor, outbox: Tensor, received: list[int], sent: list[int]) -> None:
        """Sends each rank its run of `outbox`, and fills `inbox` with theirs. The lists have the runs' lengths."""
        target = inbox if inbox.device.type == self.device.type else torch.empty_like(inbox, device=self.device)
        torch.distributed.all_to_all_single(target, outbox.to(target.device), received, sent, self.group)
        if target is not inbox:
            inbox.copy_(target)


def sharded_dims(layout: Layout) -> list[int]:
    """Returns the dimensions of the mesh along which this rank and others hold different parts."""
    if layout is None or layout[0].get_coordinate() is None:
        return []
    mesh, placements = layout
    return [dim for dim, kind in enumerate(placements) if type(kind) in sharding_placements() and mesh.size(dim) > 1]


def raise_if(flag: Tensor, message: str, may_wait: bool = False) -> None:
    """Raises if a flag that ranks have exchanged is set. Unless the host `may_wait`, a GPU asserts it by itself."""
    if not (flag.is_cpu or may_wait):
        assert_on_device(~flag, message)
    elif not has_no_values(flag) and flag:
        raise RuntimeError(message)
