"""A step under FSDP2, on two ranks of this machine."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import fusestep
from benchmarks.contenders import OPTIMIZERS, clipper, in_turn, parameters
from benchmarks.measuring import Rows, duration, median_seconds
from benchmarks.workloads import among, shapes_of

RANKS = 2


def sharded(args: argparse.Namespace) -> Rows:
    """Under FSDP2: a clipped step against clip_grad_norm_ and a step; then unclipped, and so on bare shards."""
    yield ["workload", "optimizer", "fusestep", "PyTorch", "unclipped", "on bare shards"]
    context = torch.multiprocessing.get_context("spawn")
    rows = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"file://{folder}/store", args, rows, _SharedClock(context)), RANKS)
    while not rows.empty():
        yield rows.get()


def _rank(rank: int, store: str, args: argparse.Namespace, rows: Any, clock: Callable[[], float]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    dist.init_process_group("gloo", store, world_size=RANKS, rank=rank)
    for workload, name in product(among(args, "lora", "resnet50"), args.optimizers):
        options = OPTIMIZERS[name] | {"lr": 1e-3}
        ours, theirs = (_sharded_parameters(workload, args.dtype) for _ in range(2))
        path = "fused" if name == "AdamW" else "foreach"  # DTensor has no rule for the other fused optimizers
        peer = getattr(torch.optim, name)(theirs, **{path: True}, **options)
        local = parameters([param.to_local().shape for param in ours], args.dtype)
        kind = getattr(fusestep.optim, name)
        calls = {
            "ours": kind(ours, max_grad_norm=1.0, **options).step,
            "fused": in_turn(clipper(nn.utils.clip_grad_norm_, theirs), peer.step),
            "unclipped": kind(ours, **options).step,
            "plain": kind(local, **options).step,
        }
        times = median_seconds(calls, args.seconds, clock)
        if rank == 0:
            ratio = f"{times['fused'] / times['ours']:.2f}× {path}"
            rows.put(
                [workload, name, duration(times["ours"]), ratio, duration(times["unclipped"]), duration(times["plain"])]
            )
    dist.destroy_process_group()


class _SharedClock:
    """Ranks that go by one clock make the same number of calls. An all-reduce would be too slow a way to read it."""

    def __init__(self, context: Any) -> None:
        self.barrier, self.time = context.Barrier(RANKS), context.RawValue("d")

    def __call__(self) -> float:
        if self.barrier.wait() == 0:
            self.time.value = time.perf_counter()
        self.barrier.wait()
        return self.time.value


def _sharded_parameters(workload: str, dtype: torch.dtype) -> list[torch.Tensor]:
    """With gradients from FSDP2's own backward pass."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = nn.ParameterList(param.detach() for param in parameters(shapes_of(workload), dtype))

        def forward(self) -> torch.Tensor:
            return sum(weight.square().sum() for weight in self.weights)

    model = fully_shard(Model(), mesh=init_device_mesh("cpu", (RANKS,)))
    model().backward()
    return list(model.parameters())
