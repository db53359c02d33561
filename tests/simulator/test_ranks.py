"""DDP and FSDP2 on two simulated devices. Each function without `test_` runs on both ranks."""

import pytest
import torch
import torch.distributed as dist
from counting import Ran
from ranks import World
from support import ADAMW, PACKAGED_TYPICAL, TYPICAL, Case
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

import fusestep

LIMIT = 0.05  # low enough that every step clips
EVERY_OPTIMIZER = [*TYPICAL, *PACKAGED_TYPICAL, Case("RowWiseAdagrad", {"lr": 0.1, "eps": 0.01})]
EVERY_OPTIMIZER += [Case("Muon", {"lr": 0.02}), Case("MuonAdamW", {"eps": 0.01})]

pytestmark = pytest.mark.xdist_group("simulated ranks")


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    world = World(2, tmp_path_factory, "nccl")
    yield world.run
    world.stop()


def refuses():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))
    with pytest.raises(TypeError, match="not supported for NCCL"):
        dist.all_reduce(torch.ones(2, dtype=torch.int16, device="cuda"))
    dist.all_reduce(ranks := torch.tensor([dist.get_rank() + 1], device="cuda"))
    assert (ranks.item(), ranks.get_device()) == (3, dist.get_rank())


def test_the_group_refuses_what_nccl_refuses(on_both):
    on_both(refuses)


def reduces_late():
    work = dist.all_reduce(total := torch.ones(1, device="cuda"), async_op=True)
    assert total.item() == 1
    work.wait()
    assert total.item() == 2


def test_an_asynchronous_collective_needs_its_wait(on_both):
    on_both(reduces_late)


def network(case):
    """Five rows split unevenly, and the last layer's one row leaves the second rank an empty shard."""
    torch.manual_seed(0)
    layers = [nn.Linear(*sizes, bias=case.name != "Muon") for sizes in ((3, 8), (8, 5), (5, 1))]
    return nn.Sequential(layers[0], nn.Tanh(), *layers[1:])


def spread(engine, model):
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model.cuda())
    policy = CPUOffloadPolicy() if engine == "offloaded" else OffloadPolicy()
    for module in (model[0], model[2], model):
        fully_shard(module, offload_policy=policy)
    return model


def groups_of(model, case):
    if case.name == "MuonAdamW":
        return [{"params": [p for p in model.parameters() if p.ndim == n], "use_muon": n == 2} for n in (1, 2)]
    return model.parameters()


def weights_of(model):
    """Gathered on the device, since NCCL takes no offloaded shard."""
    there = [param.detach().cuda() for param in model.parameters()]
    return [(weight.full_tensor() if isinstance(weight, DTensor) else weight).cpu() for weight in there]


def trains(engine, case, clips_in_step):
    """Compares with the same optimizer on the host, in one process, and with PyTorch's clipping."""
    reference, model = network(case), spread(engine, network(case))
    peer = case.ours(groups_of(reference, case))
    optimizer = case.ours(groups_of(model, case), max_grad_norm=LIMIT if clips_in_step else None)
    for batch in torch.randn(3, 8, 3):
        reference(batch).square().mean().backward()
        expected = nn.utils.clip_grad_norm_(reference.parameters(), LIMIT)
        peer.step()
        model(batch.chunk(2)[dist.get_rank()].cuda()).square().mean().backward()
        norm = None if clips_in_step else fusestep.clip_grad_norm_(model.parameters(), LIMIT)
        ran = Ran("cpu" if engine == "offloaded" else "gpu")
        optimizer.step()
        assert set(ran.updates()) == {"kernel"}
        assert LIMIT < expected == pytest.approx((optimizer.grad_norm if clips_in_step else norm).item(), rel=1e-4)
        optimizer.zero_grad()
        peer.zero_grad()
    assert all(param.is_cpu == (engine == "offloaded") for param in model.parameters())
    torch.testing.assert_close(weights_of(model), weights_of(reference), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("clips_in_step", [True, False], ids=["in the step", "function"])
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "offloaded"])
def test_engines(on_both, engine, clips_in_step):
    on_both(trains, engine, ADAMW, clips_in_step)


@pytest.mark.parametrize("engine", ["fsdp", "offloaded"])
@pytest.mark.parametrize("case", EVERY_OPTIMIZER, ids=lambda case: case.name)
def test_every_optimizer_with_clipping(on_both, case, engine):
    on_both(trains, engine, case, True)
