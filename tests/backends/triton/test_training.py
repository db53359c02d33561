"""Whole training loops, set up as users do: with explicit devices, and so with no function mode."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from support import ADAMW, bits, snapshot

import fusestep
from examples.gpt import GPT
from fusestep._native import devices
from fusestep._torch_internals.shortcuts import has_function_mode

DEVICE = devices.device_at(1)
STEPS, WIDTH = (3, 4) if devices.EMULATED else (40, 128)


@pytest.fixture(autouse=True)
def no_default_device(pytestconfig, ran):
    """A default device is a function mode, under which gradients are read in another way."""
    torch.set_default_device(None)
    assert not has_function_mode()
    yield
    if pytestconfig.getoption("--gpu"):
        torch.set_default_device("cuda")


def train(model, optimizer, scaler, clips):
    """Returns the losses on one batch, under a schedule."""
    batch = torch.randint(256, (4, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    scheduler, losses = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (2 * STEPS)), []
    for _ in range(STEPS):
        losses.append(model(batch))
        scaler.scale(losses[-1]).backward()
        if clips:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def check_training(ran, prepare):
    model = GPT(8, WIDTH, depth=0 if devices.EMULATED else 2).to(DEVICE)
    twin, options = copy.deepcopy(model), {"lr": 1e-2 if devices.EMULATED else 1e-3, "eps": 1e-6}
    prepare(model)
    ours = fusestep.optim.AdamW(model.parameters(), max_grad_norm=0.5, **options)
    losses = train(model, ours, fusestep.GradScaler(DEVICE.type), clips=False)
    expected = train(twin, torch.optim.AdamW(twin.parameters(), **options), torch.amp.GradScaler(DEVICE.type), True)
    assert expected[-1] < expected[0] - 0.05
    torch.testing.assert_close(losses, expected, rtol=0, atol=0.01 * float(expected[0] - expected[-1]))
    assert ran == dict.fromkeys(["kernel", "kernel norm"], STEPS * len(list(twin.parameters())))


@pytest.mark.exhaustive
def test_a_gpt_trains_as_with_pytorch(ran):
    check_training(ran, lambda model: None)


@pytest.mark.exhaustive
def test_fsdp2_on_one_rank(ran, tmp_path, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo" if devices.EMULATED else "nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        check_training(ran, lambda model: fully_shard(model, mesh=init_device_mesh(DEVICE.type, (1,))))
    finally:
        dist.destroy_process_group()


@pytest.mark.hardware
def test_a_captured_scaler_replays(ran):
    def start():
        param = torch.linspace(-1, 1, 5000, device=DEVICE).requires_grad_()
        param.grad = torch.ones_like(param)
        optimizer = ADAMW.ours([param], capturable=True, max_grad_norm=1.0)
        scaler = fusestep.GradScaler("cuda", 1024.0, growth_interval=2)
        scaler.scale(torch.ones((), device=DEVICE))
        step(optimizer, scaler)
        return param, optimizer, scaler

    def step(optimizer, scaler):
        scaler.step(optimizer)
        scaler.update()

    (param, *captured), (twin, *eager), graph = start(), start(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(*captured)
    for index in range(6):
        twin.grad.normal_(std=1000)[0] = math.inf if index == 2 else 1
        param.grad.copy_(twin.grad)
        graph.replay()
        step(*eager)
        assert (snapshot(captured[0]), bits(param.grad)) == (snapshot(eager[0]), bits(twin.grad))
        assert captured[1].get_scale() == eager[1].get_scale()
    assert set(ran) == {"kernel", "kernel norm"}
