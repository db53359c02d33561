"""Matrix stages on sharded parameters. Each function without `test_` runs on every rank, beside one process's step."""

import copy
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from counting import Ran
from ranks import World
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from fusestep import optim
from fusestep._runtime import matrices, program
from fusestep._runtime.distributed.matrices import Exchange
from fusestep.optim import _newton_schulz
from fusestep.optim.rules import PerRow, map_matrices, orthogonalize


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    world = World(4, tmp_path_factory)
    yield world.run
    world.stop()


def assert_same(sharded, wholes):
    torch.testing.assert_close([param.full_tensor() for param in sharded], list(wholes), rtol=0, atol=1e-11)


def trains(shape):
    """The layers' 8, 5 and 2 rows give even, uneven and empty shards."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    widths = [(12, 8), (8, 8), (8, 8), (8, 5), (5, 2), (2, 3)]
    reference = nn.Sequential(nn.Conv1d(2, 6, 3), nn.Flatten(), *(nn.Linear(*sizes) for sizes in widths)).double()
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    model = fully_shard(copy.deepcopy(reference), mesh=mesh)
    peer, ours = (optim.MuonAdamW(net, max_grad_norm=0.01) for net in (reference, model))
    for _ in range(3):
        batch = torch.randn(8, 2, 4, dtype=torch.float64)
        reference(batch).square().mean().backward()
        model(batch.chunk(4)[dist.get_rank()]).square().mean().backward()
        peer.step()
        ran = Ran()
        with (
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
            mock.patch.object(_newton_schulz, "product_dtype", wraps=_newton_schulz.product_dtype) as stacks,
        ):
            ours.step()
        assert_same(model.parameters(), reference.parameters())
        assert ran.updates() == {"kernel": 2 * 6 + 8}
        assert (all_to_all.call_count, all_reduce.call_count) == (2, len(shape) + 2)  # clipping, gradients, norms
        owned = torch.tensor(sum(len(call.args[0]) for call in stacks.call_args_list))
        assert 0 < owned < 6
        dist.all_reduce(owned, group=mesh.get_group("shards"))
        assert owned == 6
        ours.zero_grad()
        peer.zero_grad()


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["fsdp", "hybrid"])
def test_each_matrix_is_orthogonalized_whole_by_one_rank(on, shape):
    on(trains, shape)


def has_stages_for_collectives():
    """Notes for each stage of a clipped step its collectives, and whether it computes with kernels or matrices."""
    mesh, seen = init_device_mesh("cpu", (4,)), []
    param = distribute_tensor(torch.ones(8, 6), mesh, [Shard(0)])
    param.grad = distribute_tensor(torch.eye(8, 6), mesh, [Shard(0)])

    def watched(run):
        calls.reset_mock()
        ran, result = Ran(), run()
        seen.append(" ".join([*(call[0] for call in calls.mock_calls), *ran]))
        return result

    def run_program(plan, stages):
        return program.run_program(plan, [stage._replace(run=partial(watched, stage.run)) for stage in stages])

    calls = mock.Mock(wraps=SimpleNamespace(**vars(dist), call=matrices.call_in_place))
    with (
        mock.patch.multiple(dist, all_reduce=calls.all_reduce, all_to_all_single=calls.all_to_all_single),
        mock.patch.object(matrices, "call_in_place", calls.call),
        mock.patch("fusestep._runtime.step.run_program", run_program),
        mock.patch("fusestep._runtime.execution.run_program", run_program),
    ):
        optim.Muon([param], max_grad_norm=0.01).step()
    norm, exchange = ["kernel norm", "all_reduce"], ["all_to_all_single", "call", "all_to_all_single"]
    assert list(filter(None, seen)) == [*norm, "kernel", "all_reduce", *exchange, "kernel"], seen


def test_the_norm_and_each_collective_are_stages(on):
    on(has_stages_for_collectives)


class ByRows(optim.Base):
    """Has sums between its matrix calls, along rows and over the whole tensor."""

    state_slots = {"squares": PerRow()}

    @staticmethod
    def update_rule(param, grad, state):
        update = orthogonalize(grad)
        state["squares"] += update.square().mean(-1, keepdim=True)
        update = update / state["squares"].sqrt()
        update, rolled = map_matrices(lambda x: (x, x.roll(1, 1)), update / update.norm(), outputs=2)
        return param - map_matrices(lambda x, y: x @ x.mT @ y, (update, rolled)) * param.size(0)


def follows(shape, placements, bucket):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", shape)
    wholes = [torch.randn(size, dtype=torch.float64) for size in [(5, 7)] * 6 + [(1, 2), (9, 3)]]
    sharded = [distribute_tensor(whole.clone(), mesh, placements) for whole in wholes]
    optimizers = ByRows(wholes), ByRows(sharded)
    for _ in range(2):
        for whole, param in zip(wholes, sharded, strict=True):
            whole.grad = torch.randn_like(whole)
            param.grad = distribute_tensor(whole.grad, mesh, placements)
        with mock.patch.object(matrices, "LARGE_BUCKET", bucket):
            for optimizer in optimizers:
                optimizer.step()
    assert_same(sharded, wholes)


@pytest.mark.parametrize(
    ("shape", "placements", "bucket"),
    [
        ((4,), [Shard(0)], 35),
        ((4,), [Shard(1)], 1000),
        ((4,), [Replicate()], 1000),
        ((2, 2), [Shard(0), Shard(1)], 100),
        ((2, 2), [Shard(0), Shard(0)], 1000),
    ],
    ids=str,
)
def test_any_placement_gives_the_result_of_one_process(on, shape, placements, bucket):
    on(follows, shape, placements, bucket)


def holds_one_bucket(shape, placements):
    mesh, bucket = init_device_mesh("cpu", shape), 100
    params = [distribute_tensor(torch.ones(4, 9 + at // 4 % 4), mesh, placements) for at in range(32)]
    for param in params:
        param.grad = torch.ones_like(param)
    gather, wholes, held = Exchange.gather, [], []

    def watched(exchange, *args):
        gather(exchange, *args)
        wholes.extend(weakref.ref(whole) for stack in exchange.wholes for whole in stack)
        held.append(sum(whole().numel() for whole in wholes if whole() is not None))

    with mock.patch.object(matrices, "LARGE_BUCKET", bucket), mock.patch.object(Exchange, "gather", watched):
        optim.Muon(params).step()
    assert len(held) > 1 and 0 < max(held) <= bucket, held


@pytest.mark.parametrize(("shape", "placements"), [((4,), [Shard(0)]), ((2, 2), [Shard(0), Shard(1)])], ids=str)
def test_a_rank_holds_the_whole_matrices_of_one_bucket_at_a_time(on, shape, placements):
    on(holds_one_bucket, shape, placements)


def steps_views(shape, view, is_local):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (4,))
    whole = torch.randn(shape, dtype=torch.float64)
    sharded = distribute_tensor(whole.clone(), mesh, [Shard(0)])
    peer, ours = (optim.NorMuon([param], **view) for param in (whole, sharded))
    for _ in range(2):
        whole.grad = torch.randn_like(whole)
        sharded.grad = distribute_tensor(whole.grad, mesh, [Shard(0)])
        peer.step()
        with CommDebugMode() as collectives:
            ours.step()
        assert (collectives.get_total_counts() == 0) == is_local
    assert_same([sharded], [whole])


@pytest.mark.parametrize(
    ("shape", "view", "is_local"),
    [
        ((5, 6, 4), {"flatten": False}, True),  # the ranks have 2, 2, 1 and no experts
        ((5, 6, 4), {"flatten": False, "splits": 2}, True),
        ((9, 4), {"splits": 3}, False),
        ((5, 6, 4), {"flatten": True}, False),
        ((5, 6), {"transposed": True}, False),
        ((5, 3, 2, 2), {"transposed": True}, False),
    ],
    ids=str,
)
def test_only_matrices_that_are_cut_need_communication(on, shape, view, is_local):
    on(steps_views, shape, view, is_local)


def combines(folder):
    def made(model):
        matrices, others = optim.MuonAdamW.split(model)
        last = torch.optim.Adam(others["params"][-2:], foreach=False)
        parts = [optim.NorMuon([matrices]), optim.Lion(others["params"][:-2]), last]
        return optim.Combined(parts, max_grad_norm=0.01, nonfinite="skip")

    def train(model, optimizer, batch):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 5), nn.Linear(5, 3)).double()
    model, mesh = copy.deepcopy(reference), init_device_mesh("cpu", (4,))
    peer, ours = made(reference), made(fully_shard(model, mesh=mesh))
    for step in range(3):
        batch = torch.randn(8, 4, dtype=torch.float64)
        train(reference, peer, batch)
        train(model, ours, batch.chunk(4)[dist.get_rank()])
        torch.testing.assert_close(ours.grad_norm, peer.grad_norm)
        if step == 1:
            dcp.save(get_optimizer_state_dict(model, ours), checkpoint_id=folder)
            checkpoint = get_optimizer_state_dict(model, ours := made(model))
            dcp.load(checkpoint, checkpoint_id=folder)
            set_optimizer_state_dict(model, ours, checkpoint)
    assert_same(model.parameters(), reference.parameters())


def test_a_combination_trains_and_resumes_under_fsdp(on, tmp_path):
    on(combines, tmp_path)
