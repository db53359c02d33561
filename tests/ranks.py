"""Real processes on gloo over loopback. A world is started once, and then runs one function after another."""

import datetime
import multiprocessing.connection
import os
import sys
import traceback

import pytest
import torch.distributed as dist

PATIENCE = 120  # seconds, after which a rank counts as hung


def serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=PATIENCE), size, rank)
    for function, args in iter(pipe.recv, None):
        try:
            function(*args)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class World:
    def __init__(self, size, folders):
        self.size, self.folders, self.ranks = size, folders, {}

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
        context, store = multiprocessing.get_context("forkserver"), self.folders.mktemp("world") / "store"
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest"])  # seconds for each rank
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self.ranks[ours] = context.Process(target=serve, args=(rank, self.size, store, theirs), daemon=True)
            self.ranks[ours].start()

    def stop(self):
        for process in self.ranks.values():
            process.kill()
            process.join()
        self.ranks.clear()
