"""DDP and FSDP2 on two simulated devices. Each function without `test_` runs on both ranks."""

import math
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from counting import Ran
from ranks import World
from support import ADAMW, LAMB, PACKAGED_TYPICAL, TYPICAL, Case, Lion
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard

import fusestep
from fusestep import optim
from fusestep._backends import triton
from fusestep._integrations import recorded
from fusestep._integrations.backward import buckets
from fusestep._runtime import device_support
from fusestep._runtime.distributed.shards import local_part
from fusestep._runtime.offload.gradients import HostGradient
from simulator import native

LIMIT = 0.05  # low enough that every step clips
EVERY_OPTIMIZER = [*TYPICAL, *PACKAGED_TYPICAL, Case("RowWiseAdagrad", {"lr": 0.1, "eps": 0.01})]
EVERY_OPTIMIZER += [Case("Muon", {"lr": 0.02}), Case("NorMuon", {}), Case("MuonAdamW", {"eps": 0.01})]

pytestmark = pytest.mark.xdist_group("simulated ranks")
with_float32_products = mock.patch("fusestep.optim._newton_schulz.has_bfloat16", lambda device: False)  # as on the host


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
    layers = [nn.Linear(*sizes, bias=not case.name.endswith("Muon")) for sizes in ((3, 8), (8, 5), (5, 1))]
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


@with_float32_products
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


@pytest.mark.parametrize("case", EVERY_OPTIMIZER, ids=lambda case: case.name)
def test_every_optimizer_offloaded_with_clipping(on_both, case):
    on_both(trains, "offloaded", case, True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", EVERY_OPTIMIZER, ids=lambda case: case.name)
def test_every_optimizer_under_fsdp_with_clipping(on_both, case):
    on_both(trains, "fsdp", case, True)


def test_the_cases_leave_out_no_optimizer():
    kinds = {name for name in optim.__all__ if hasattr(getattr(optim, name), "update_rule")} - {"Base"}
    assert kinds - {case.name for case in EVERY_OPTIMIZER} == {"SparseAdam"}  # FSDP2 has no sparse gradients


@contextmanager
def without_triton():
    with (
        mock.patch.multiple(device_support, _reasons={}, _warned={}, allowed=device_support.allowed),
        mock.patch.object(triton, "probe", side_effect=RuntimeError("no C compiler")),
        pytest.warns(UserWarning, match="Triton fails there"),
    ):
        yield


@with_float32_products
def skips_together(case, is_scaled):
    """The second rank waits for the skip flag, and the first does not. The first and the third step overflow."""
    reference, model = network(case), spread("fsdp", network(case))
    peer = case.ours(groups_of(reference, case), max_grad_norm=LIMIT)
    optimizer = case.ours(groups_of(model, case), max_grad_norm=LIMIT, nonfinite="skip")
    scaler = fusestep.GradScaler("cuda", 1024.0, enabled=is_scaled)
    with without_triton() if dist.get_rank() else nullcontext():
        for step, batch in enumerate(torch.randn(4, 8, 3)):
            scaler.scale(model(batch.chunk(2)[dist.get_rank()].cuda()).square().mean()).backward()
            if step % 2:
                reference(batch).square().mean().backward()
                peer.step()
            elif dist.get_rank() == 0:
                model[0].weight.grad.to_local()[0, 0] = math.inf
            ran = Ran("gpu")
            scaler.step(optimizer)
            scaler.update()
            assert optimizer.step_skipped != step % 2
            assert bool(optimizer.state) == (step > 0)
            assert not step or ("kernel" in ran.updates()) == (dist.get_rank() == 0)
            optimizer.zero_grad()
            peer.zero_grad()
    torch.testing.assert_close(weights_of(model), weights_of(reference), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "is_scaled"),
    [("Lamb", False), ("Adafactor", True), ("Prodigy", False), ("MuonAdamW", True), ("Muon", False)],
)
def test_a_step_is_skipped_though_triton_fails_on_one_rank(on_both, name, is_scaled):
    on_both(skips_together, next(case for case in EVERY_OPTIMIZER if case.name == name), is_scaled)


def compares_gradients():
    model = spread("fsdp", network(LAMB))
    optimizer = LAMB.ours(model.parameters(), max_grad_norm=LIMIT, nonfinite="skip")
    model(torch.ones(1, 3, device="cuda")).sum().backward()
    optimizer.step()
    waits = native.waits()
    optimizer.step()
    assert native.waits() == waits
    if dist.get_rank():
        model[0].bias.grad = None
    with (
        mock.patch("fusestep._runtime.step.result_of", side_effect=lambda *_: torch.cuda.synchronize()),
        pytest.raises(RuntimeError, match="gradients for different parameters"),
    ):
        optimizer.step()  # the first rank's device asserts it, which shows at the next wait


def test_ranks_compare_their_gradients_without_waiting(on_both):
    on_both(compares_gradients)


@with_float32_products
def trains_with_offload(engine, case, moves_gradients, dtype=torch.float32, options=None):
    """Two batches a step. The last step is taken by a new optimizer, from a gathered checkpoint."""
    reference, model = network(case).to(dtype), spread(engine, network(case).to(dtype))
    options = {"max_grad_norm": LIMIT, **(options or {})}
    peer = case.ours(groups_of(reference, case), **options)
    optimizer = case.ours(groups_of(model, case), offload=True, **options)
    for step, batches in enumerate(torch.randn(3, 2, 8, 3, dtype=dtype)):
        if step == 2:
            whole = StateDictOptions(full_state_dict=True)
            checkpoint = get_optimizer_state_dict(model, optimizer, options=whole)
            optimizer = case.ours(groups_of(model, case), offload=True, **options)
            set_optimizer_state_dict(model, optimizer, checkpoint, options=whole)
        for batch in batches:
            reference(batch).square().mean().backward()
            with fusestep.offload_gradients(optimizer) if moves_gradients else nullcontext():
                model(batch.chunk(2)[dist.get_rank()].cuda()).square().mean().backward()
        assert all(isinstance(local_part(p.grad), HostGradient) == moves_gradients for p in model.parameters())
        peer.step()
        ran = Ran("cpu")
        optimizer.step()
        assert set(ran.updates()) == {"kernel"}
        tolerance = 1e-4 if dtype is torch.float32 else 2**-6
        assert LIMIT < peer.grad_norm == pytest.approx(optimizer.grad_norm.item(), rel=tolerance)
        assert all(x.is_cpu for state in optimizer.state.values() for x in state.values())
        optimizer.zero_grad()
        peer.zero_grad()
    torch.testing.assert_close(weights_of(model), weights_of(reference), rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize(
    ("engine", "moves_gradients", "name"),
    [("ddp", False, "AdamW"), ("fsdp", False, "MuonAdamW"), ("fsdp", True, "Adafactor")],
)
def test_offload(on_both, engine, moves_gradients, name):
    on_both(trains_with_offload, engine, next(case for case in EVERY_OPTIMIZER if case.name == name), moves_gradients)


@pytest.mark.exhaustive
@pytest.mark.parametrize("moves_gradients", [False, True])
@pytest.mark.parametrize("case", EVERY_OPTIMIZER, ids=lambda case: case.name)
def test_every_optimizer_under_fsdp_with_offload(on_both, case, moves_gradients):
    on_both(trains_with_offload, "fsdp", case, moves_gradients)


def keeps_small_state_on_the_host(is_adopted):
    """A rank's part on the host has the bits of the same shard under FSDP2's own offloading."""
    weights = []
    for policy in (CPUOffloadPolicy(), OffloadPolicy()):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(128, 64), offload_policy=policy)
        if is_adopted:
            recorded.adopt(optimizer := Lion(model.parameters(), lr=0.01), {"state_bits": 8, "offload": True})
        else:
            (optimizer := optim.AdamWScheduleFree(model.parameters(), state_bits=8, offload=True)).train()
        for batch in torch.randn(3, 2, 128):
            with fusestep.offload_gradients(optimizer):
                model(batch[dist.get_rank()].cuda()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        state = optimizer.state[model.weight]["exp_avg" if is_adopted else "exp_avg_sq"]
        assert state.is_cpu and state.nbytes < 1.1 * model.weight.numel()
        getattr(optimizer, "eval", tuple)()
        weights.append(weights_of(model))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("is_adopted", [False, True])
def test_small_state_with_offload_under_fsdp(on_both, is_adopted):
    on_both(keeps_small_state_on_the_host, is_adopted)


def test_sharded_gradients_add_up_in_float32_on_the_host(on_both):
    case = Case("AdamW", {"lr": 1e-3, "eps": 0.01})
    on_both(trains_with_offload, "fsdp", case, True, torch.bfloat16, {"precision": "full"})


def clips_and_zeroes_on_the_host():
    """Other code works on the shards there, for a combination of which one part takes its own step."""
    weights = []
    for offload in (False, True):
        torch.manual_seed(0)
        model, scaler = fully_shard(nn.Linear(6, 5)), fusestep.GradScaler("cuda", 4.0)
        optimizer = optim.Combined(
            [optim.SGD([model.weight], 0.1), torch.optim.SGD([model.bias], 0.1)], offload=offload
        )
        for clip in (nn.utils.clip_grad_norm_, fusestep.clip_grad_norm_):
            for batch in torch.randn(2, 2, 6):
                with fusestep.offload_gradients(optimizer) if offload else nullcontext():
                    scaler.scale(model(batch[dist.get_rank()].cuda()).square().sum()).backward()
            scaler.unscale_(optimizer)
            clip(model.parameters(), LIMIT)
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad(set_to_none=False)
        assert isinstance(local_part(model.weight.grad), HostGradient) == offload
        weights.append(weights_of(model))
    torch.testing.assert_close(*weights)


def test_sharded_gradients_are_clipped_and_zeroed_on_the_host(on_both):
    on_both(clips_and_zeroes_on_the_host)


@with_float32_products
def steps_in_backward(engine, case, limit):
    reference, model = network(case), spread(engine, network(case))
    peer, optimizer = (case.ours(groups_of(each, case)) for each in (reference, model))
    with mock.patch.multiple(buckets, CPU_BYTES=64, DEVICE_BYTES=64):
        for batch in torch.randn(3, 8, 3):
            reference(batch).square().mean().backward()
            for param in reference.parameters() if limit else ():
                nn.utils.clip_grad_norm_(param, limit)
            peer.step()
            peer.zero_grad()
            loss = model(batch.chunk(2)[dist.get_rank()].cuda()).square().mean()
            with fusestep.step_in_backward(optimizer, limit):
                loss.backward()
                assert len(optimizer.state) == len(peer.state)
            assert all(param.grad is None for param in model.parameters())
            optimizer.step()
    torch.testing.assert_close(weights_of(model), weights_of(reference), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("engine", "name", "limit"),
    [("fsdp", "AdamW", None), ("fsdp", "Lamb", LIMIT), ("fsdp", "MuonAdamW", None), ("offloaded", "AdamW", LIMIT)],
)
def test_step_in_backward_under_fsdp(on_both, engine, name, limit):
    on_both(steps_in_backward, engine, next(case for case in EVERY_OPTIMIZER if case.name == name), limit)


def refuses_blocks_under_ddp():
    model = spread("ddp", network(ADAMW))
    for block, offload in ((fusestep.offload_gradients, True), (fusestep.step_in_backward, False)):
        with pytest.raises(RuntimeError, match="DDP"), block(ADAMW.ours(model.parameters(), offload=offload)):
            pass


def test_gradients_stay_for_ddp(on_both):
    on_both(refuses_blocks_under_ddp)


def sums_an_offloaded_gradient():
    mesh = init_device_mesh("cuda", (2,))
    param = nn.Parameter(DTensor.from_local(torch.zeros(2), mesh, [Shard(0)]).cpu())
    param.grad = DTensor.from_local(torch.full((4,), 1.0 + dist.get_rank()), mesh, [Partial()]).cpu()
    fusestep.optim.SGD([param], lr=1, max_grad_norm=3).step()
    torch.testing.assert_close(param.to_local(), torch.full((2,), -1.5))


def test_a_partial_gradient_may_be_offloaded(on_both):
    on_both(sums_an_offloaded_gradient)
