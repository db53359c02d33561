"""Real processes over loopback. A world is started once, and then runs one function after another."""

import datetime
import multiprocessing.connection
import os
import traceback

import psutil
import pytest
import simulator  # before torch, in a new rank too
import torch
import torch.distributed as dist

PATIENCE = 120  # seconds, after which a rank counts as hung


def loopback():
    """Returns the name of the loopback interface, which differs from system to system."""
    return next(name for name, found in psutil.net_if_addrs().items() if any(a.address == "127.0.0.1" for a in found))


def serve(backend, rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = loopback()
    if "nccl" in backend:
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=PATIENCE), size, rank)
    for function, args in iter(pipe.recv, None):
        try:
            function(*args)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class World:
    def __init__(self, size, folders, backend="gloo"):
        self.size, self.folders, self.backend, self.ranks = size, folders, backend, {}

    def run(self, function, *args):
        """Calls it on every rank. Ranks that are out of step after a failure are not used again."""
        if not self.ranks:
            self.start()
        for pipe in self.ranks:
            pipe.send((function, args))
        waiting = list(self.ranks)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            if failure := ready[0].recv() if ready else "a rank hangs":
                self.stop()
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])

    def start(self):
        may_fork = "forkserver" in multiprocessing.get_all_start_methods() and not simulator.CHIP
        context = multiprocessing.get_context("forkserver" if may_fork else "spawn")
        if may_fork:  # which saves each rank seconds
            context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest"])
        store = self.folders.mktemp("world") / "store"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = self.backend, rank, self.size, store, theirs
            self.ranks[ours] = context.Process(target=serve, args=arguments, daemon=True)
            self.ranks[ours].start()

    def stop(self):
        for process in self.ranks.values():
            process.kill()
            process.join()
        self.ranks.clear()
