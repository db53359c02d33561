"""A step under FSDP2, on two ranks of this machine."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

from benchmarks.contenders import clipping_first, ours, parameters, paths_of, stepping
from benchmarks.measuring import back_to_back, in_rounds
from benchmarks.races import OURS, Contender, Rows, agrees, on_noise
from benchmarks.workloads import WORKLOADS, among

RANKS = 2


def sharded(args: argparse.Namespace) -> Rows:
    """Under FSDP2: AdamW with max_grad_norm, against clip_grad_norm_ and PyTorch's fused step."""
    context = torch.multiprocessing.get_context("spawn")
    rows = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"file://{folder}/store", args, rows, _SharedClock(context)), RANKS)
    while not rows.empty():
        yield rows.get()


def _rank(rank: int, store: str, args: argparse.Namespace, rows: Any, clock: Callable[[], float]) -> None:
    if sys.platform != "win32":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    dist.init_process_group("gloo", store, world_size=RANKS, rank=rank)
    builders = {OURS: stepping(ours("AdamW", max_grad_norm=1.0)), "fused": clipping_first(paths_of("AdamW")["fused"])}
    for workload in among(args, "lora", "resnet50"):
        contenders = {label: build(_sharded_parameters(workload)) for label, build in builders.items()}
        if not agrees(*(on_noise(Contender(_shards(params), step)) for params, step in contenders.values())):
            raise AssertionError(f"fusestep and PyTorch disagree on {workload}")  # which ends the other rank too
        timers = {label: partial(back_to_back, step, clock) for label, (_, step) in contenders.items()}
        times = in_rounds(timers, 2 * args.seconds, clock)
        if rank == 0:
            rows.put({"workload": workload, "seconds": times})
    dist.barrier()  # a thread of gloo's that is still busy would abort Python's exit
    dist.destroy_process_group()


def _shards(params: list[Any]) -> list[torch.Tensor]:
    """Returns views of this rank's part of each parameter, and of its gradient."""
    shards = [param.detach().to_local() for param in params]
    for shard, param in zip(shards, params, strict=True):
        shard.grad = param.grad.to_local()
    return shards


class _SharedClock:
    """Ranks that go by one clock make the same number of calls. An all-reduce would be too slow a way to read it."""

    def __init__(self, context: Any) -> None:
        self.barrier, self.time = context.Barrier(RANKS), context.RawValue("d")

    def __call__(self) -> float:
        if self.barrier.wait() == 0:
            self.time.value = time.perf_counter()
        self.barrier.wait()
        return self.time.value


def _sharded_parameters(workload: str) -> list[torch.Tensor]:
    """With gradients from FSDP2's own backward pass."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = nn.ParameterList(param.detach() for param in parameters(WORKLOADS[workload]))

        def forward(self) -> torch.Tensor:
            return sum(weight.square().sum() for weight in self.weights)

    model = fully_shard(Model(), mesh=init_device_mesh("cpu", (RANKS,)))
    model().backward()
    return list(model.parameters())
