"""Trains the small GPT under FSDP2, with PyTorch and with fusestep. Run it with `torchrun --nproc-per-node 2`."""

import argparse
import os

import torch
import torch.distributed as dist
from gpt import CONTEXT, GPT, TEXT, batches
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from tqdm import trange
from train_gpt import Trainer, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    args = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun --nproc-per-node 2")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group(dist.get_default_backend_for_device(device))
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    trainers = []
    for with_fusestep in (False, True):
        torch.manual_seed(0)
        model = GPT(CONTEXT)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        trainers.append(Trainer(model, args.steps, with_fusestep))

    torch.manual_seed(dist.get_rank())  # each rank has batches of its own
    for batch in batches(TEXT, trange(args.steps, disable=dist.get_rank() > 0)):
        for trainer in trainers:
            trainer.iterate(batch.to(device))
    if dist.get_rank() == 0:
        report(dict(zip(("PyTorch", "fusestep"), trainers, strict=True)))
    dist.barrier()  # under FSDP2 gloo's threads outlive their group, and one that is still busy aborts Python's exit
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
