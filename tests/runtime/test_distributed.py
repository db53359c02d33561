"""Each function without `test_` runs on every rank, beside PyTorch's optimizer on the whole model and batch."""

import copy
import math
import re
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from counting import Ran
from ranks import World
from support import (
    ADAGRAD,
    ADAMW,
    NADAM,
    PACKAGED_TYPICAL,
    SCHEDULE_FREE,
    SGD,
    TYPICAL,
    bits,
    randomise_grads,
    started_scaler,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusestep
from fusestep import optim
from fusestep._integrations.recorded import reason_of

MANUAL = Path(__file__).parents[2] / "docs/distributed.md"
LIMIT = 0.05  # low enough that every step clips
SCALERS = {"torch": torch.amp.GradScaler, "fusestep": fusestep.GradScaler}


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """`on(size, function, *args)`"""
    worlds = {size: World(size, tmp_path_factory) for size in (1, 2, 4)}
    yield lambda size, *call: worlds[size].run(*call)
    for world in worlds.values():
        world.stop()


@cache
def mesh_of(**shape):
    torch.set_num_threads(1)
    return init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))


def network():
    """Five rows split unevenly, and the last layer's one row leaves all ranks but the first an empty shard."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 5), nn.LayerNorm(5), nn.Linear(5, 1)).double()


def spread(engine, model):
    """Returns the model, and the mesh over which the batch is split."""
    line = mesh_of(dp=dist.get_world_size())
    if engine.startswith("ddp"):
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=engine == "ddp views"), line
    if engine == "fsdp":
        return fully_shard(model, mesh=line), line
    if engine == "hybrid":
        return fully_shard(model, mesh=mesh_of(replicas=2, shards=2)), line
    grid = mesh_of(dp=2, tp=2)
    parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if engine == "fsdp over tp":  # the last layers are on the smaller mesh
        return fully_shard(model, mesh=grid["dp"]), grid["dp"]
    return model, None  # "tp": the last layers stay plain


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def loss_of(model, step, mesh=None):
    batch = torch.randn(8, 3, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
    share = batch if mesh is None else batch.chunk(mesh.size())[mesh.get_local_rank()]
    return model(share.to(next(model.parameters()).dtype)).square().mean()


def step_whole(model, optimizer, step, order=2):
    optimizer.zero_grad()
    loss_of(model, step).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), LIMIT, order)
    assert norm > LIMIT
    optimizer.step()
    return norm


def assert_same_weights(model, reference, **tolerance):
    found, expected = ([whole(param) for param in side.parameters()] for side in (model, reference))
    torch.testing.assert_close(found, expected, **tolerance or {"rtol": 1e-9, "atol": 1e-10})


@contextmanager
def counting():
    """Gives a Counter, which after the block has the entries that each back end updated, and the all-reduces."""
    counts, ran = Counter(), Ran()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        yield counts
    counts += {name: count for name, count in ran.items() if "norm" not in name} | {"all-reduce": all_reduce.call_count}


ENGINES = {"ddp": (2, 0), "ddp views": (2, 0), "fsdp": (2, 1), "hybrid": (4, 2), "tp": (4, 1), "fsdp over tp": (4, 2)}


def trains(engine, case, clipping, order=2):
    reference, (model, mesh) = network(), spread(engine, network())
    peer = case.theirs(reference.parameters())
    optimizer = case.ours(model.parameters(), max_grad_norm=LIMIT if clipping != "function" else None, norm_type=order)
    for step in range(3):
        expected = step_whole(reference, peer, step, order)
        optimizer.zero_grad(set_to_none=step != 1)
        loss_of(model, step, mesh).backward()
        with counting() as counts:
            if clipping == "function":
                norm = fusestep.clip_grad_norm_(model.parameters(), LIMIT, order)
                assert isinstance(norm, DTensor) == (not engine.startswith("ddp"))
            given = (
                fusestep.get_total_norm([p.grad for p in model.parameters()], order) if clipping == "given" else None
            )
            optimizer.step(grad_norm=given)
        torch.testing.assert_close(
            whole(norm) if clipping == "function" else optimizer.grad_norm, expected, rtol=1e-6, atol=0
        )
        assert counts == +Counter({"kernel": 16 if clipping == "function" else 8, "all-reduce": ENGINES[engine][1]})
    assert_same_weights(model, reference, **{"rtol": 1e-6, "atol": 1e-7} if case.name in ("NAdam", "ASGD") else {})
    assert "8 of 8 parameters take kernels" in fusestep.explain(optimizer)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("clipping", ["in the step", "function", "given"])
def test_engines(on, engine, clipping):
    on(ENGINES[engine][0], trains, engine, ADAMW, clipping)


@pytest.mark.parametrize("case", TYPICAL, ids=lambda case: case.name)
def test_every_optimizer_under_fsdp(on, case):
    on(2, trains, "fsdp", case, "in the step")


@pytest.mark.parametrize("order", [1, 3, math.inf])
def test_orders(on, order):
    on(4, trains, "fsdp over tp", SGD, "in the step", order)


def steps_lazily():
    """Each rank looks up other rows. DDP gives all ranks the mean of their sparse gradients."""
    line = mesh_of(dp=dist.get_world_size())
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Embedding(20, 3, sparse=True), nn.Linear(3, 1)).double()
    shared, start = nn.parallel.DistributedDataParallel(copy.deepcopy(alone)), alone[0].weight.detach().clone()
    optimizers, ran = [ADAMW.ours(x.parameters(), lazy=True, max_grad_norm=LIMIT) for x in (alone, shared)], Ran("cpu")
    for ids in torch.tensor([[[1, 1, 4], [4, 7, 2]], [[9, 1, 1], [3, 3, 3]]]):
        alone(ids).square().mean().backward()
        shared(ids[line.get_local_rank()]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(list(shared.parameters()), list(alone.parameters()))
    assert (shared.module[0].weight != start).any(1).nonzero().flatten().tolist() == [1, 2, 3, 4, 7, 9]
    assert ran["kernel"] == 12


def test_lazy_steps_under_ddp(on):
    on(2, steps_lazily)


def clips_in_a_graph():
    reference, (model, mesh) = network(), spread("fsdp", network())
    loss_of(reference, 0).backward()
    loss_of(model, 0, mesh).backward()
    params = list(model.parameters())
    clip = torch.compile(fusestep.clip_grad_norm_, fullgraph=True, backend="aot_eager")
    found = [whole(clip(params, LIMIT)), *(whole(param.grad) for param in params)]
    norm = nn.utils.clip_grad_norm_(reference.parameters(), LIMIT)
    torch.testing.assert_close(found, [norm, *(param.grad for param in reference.parameters())])


def test_compiled_clipping(on):
    on(2, clips_in_a_graph)


def scattered(scale=1.0):
    """Parameters on three meshes and on none, with every kind of gradient. Returns them and their plain twins."""
    torch.manual_seed(0)
    grid, line = mesh_of(dp=2, tp=2), mesh_of(dp=4)
    layouts = [
        (grid, [Shard(0), Shard(1)]),
        (grid, [Replicate(), Shard(0)]),
        (line, [Shard(0)]),
        (grid["tp"], [Replicate()]),
        (grid["tp"], [Shard(1)]),
    ]
    twins = [nn.Parameter(torch.randn(3, 5, dtype=torch.float64)) for _ in range(len(layouts) + 1)]
    params = [
        nn.Parameter(distribute_tensor(t.detach().clone(), *layout)) for t, layout in zip(twins, layouts, strict=False)
    ]
    params.append(copy.deepcopy(twins[-1]))
    for index, (param, twin) in enumerate(zip(params, twins, strict=True)):
        twin.grad = torch.randn_like(twin)
        grad = twin.grad * scale
        if index in (3, 4):
            param.grad = DTensor.from_local(grad * (3 if grid["tp"].get_local_rank() else -2), grid["tp"], [Partial()])
        else:
            param.grad = distribute_tensor(grad, *layouts[index]) if index < len(layouts) else grad
    return params, twins


def several_meshes(way):
    params, twins = scattered(1024 if "scaler" in way else 1)
    if way == "value":
        fusestep.clip_grad_value_(params, 0.5)
        nn.utils.clip_grad_value_(twins, 0.5)
    else:
        expected = nn.utils.get_total_norm([twin.grad for twin in twins])
        found = whole(fusestep.get_total_norm([param.grad for param in params]))
        torch.testing.assert_close(found, expected * (1024 if "scaler" in way else 1))
        unclipped = [twin.grad.clone() for twin in twins]
        nn.utils.clip_grad_norm_(twins, LIMIT)
    optimizer = SGD.ours(params, max_grad_norm=None if way in ("function", "value") else LIMIT)
    if way == "function":
        fusestep.clip_grad_norm_(params, LIMIT).mul_(2)  # callers change it in place
    if "scaler" in way:
        scaler = fusestep.GradScaler("cpu", 1024.0)
        scaler.scale(torch.ones(()))
        if way == "scaler, unscaled":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        torch.testing.assert_close([whole(param.grad) for param in params], unclipped)
    else:
        optimizer.step()
    SGD.theirs(twins).step()
    torch.testing.assert_close(list(map(whole, params)), list(map(whole, twins)), rtol=1e-12, atol=1e-12)
    fusestep.zero_grad(params, set_to_none=False)
    assert not any(whole(param.grad).any() for param in params)


@pytest.mark.parametrize("way", ["step", "function", "value", "scaler", "scaler, unscaled"])
def test_several_meshes_with_partial_and_plain_gradients(on, way):
    on(4, several_meshes, way)


def one_bad_rank(place, way):
    params, _ = scattered()
    params = params[:3] + params[5:] if way == "raise" else params
    for param in params:
        if isinstance(param, DTensor):
            param.grad = param.grad.redistribute(placements=param.placements)
    if dist.get_rank() == 1:
        grad = params[place].grad
        (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 0] = math.inf
    if dist.get_rank() == 2:
        fusestep.zero_grad(params)
    optimizer, before = (
        SGD.ours(params, nonfinite=way if way in ("skip", "raise") else "propagate"),
        list(map(bits, map(whole, params))),
    )
    if way == "raise":
        with pytest.raises(RuntimeError, match="holds an infinity" if dist.get_rank() == 1 else "on another rank"):
            optimizer.step()
    elif way == "skip":
        optimizer.step()
    else:
        scaler = fusestep.GradScaler("cpu", 8.0)
        scaler.scale(torch.ones(()))
        if way == "unscale":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4
    assert way == "raise" or optimizer.step_skipped
    assert not optimizer.state
    assert list(map(bits, map(whole, params))) == before


@pytest.mark.parametrize("place", [0, 1, 3, -1], ids=["sharded", "half replicated", "replicated", "plain"])
@pytest.mark.parametrize("way", ["skip", "raise", "scaler", "unscale"])
def test_one_ranks_infinity_stops_all_though_one_has_no_gradients(on, place, way):
    on(4, one_bad_rank, place, way)


def unequal_meshes():
    grid = mesh_of(dp=2, tp=2)
    layouts = [(grid, [Shard(0), Shard(0)]), (grid["tp"], [Shard(0)]), (DeviceMesh("cpu", [0, 3]), [Shard(0)])]
    params = [nn.Parameter(distribute_tensor(torch.zeros(4), *layout)) for layout in layouts]
    for param, value in zip(params, (1.0, 2.0, 2.0), strict=True):
        param.grad = distribute_tensor(torch.full((4,), value), param.device_mesh, param.placements)
    if dist.get_rank() == 3:  # its replica is on rank 1
        params[1].grad = None
    optimizer = SGD.ours(params, max_grad_norm=1)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(6)


def test_ranks_outside_a_mesh_get_its_norm(on):
    on(4, unequal_meshes)


def pytorchs_fused_optimizer():
    grid = mesh_of(dp=2, tp=2)
    params = [nn.Parameter(distribute_tensor(torch.zeros(4), grid[name], [Shard(0)])) for name in ("dp", "tp")]
    for param in params:
        param.grad = torch.ones_like(param)
    params[1].grad.to_local().fill_(math.inf if dist.get_rank() == 1 else 1)
    scaler = started_scaler()
    scaler.step(torch.optim.AdamW([{"params": [param]} for param in params], fused=True))
    scaler.update()
    assert scaler.get_scale() == 512
    assert not any(param.to_local().any() for param in params)


def test_our_scaler_makes_pytorchs_optimizer_skip_on_all_ranks(on):
    on(4, pytorchs_fused_optimizer)


def scaled(kind, fused, engine):
    reference, (model, mesh) = network().float(), spread(engine, network().float())
    peer, scaler = ADAMW.theirs(reference.parameters()), SCALERS[kind]("cpu", 1024.0)
    optimizer = ADAMW.ours(model.parameters(), max_grad_norm=LIMIT, fused=fused)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step, mesh)).backward()
        if step == 1 and dist.get_rank() == 1:
            model[0].weight.grad.to_local()[0, 0] = math.inf
        scaler.step(optimizer)
        scaler.update()
        if step != 1:
            torch.testing.assert_close(optimizer.grad_norm, step_whole(reference, peer, step))
    assert scaler.get_scale() == 512
    assert_same_weights(model, reference, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", SCALERS)
@pytest.mark.parametrize("fused", [None, True])
def test_scalers(on, kind, fused):
    on(2, scaled, kind, fused, "fsdp")


def stored(precision):
    model, mesh = spread("hybrid", network().bfloat16())
    single = [whole(param).float() for param in model.parameters()]
    optimizer, reference = ADAMW.ours(model.parameters(), lr=1e-3, precision=precision), ADAMW.ours(single, lr=1e-3)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model, step, mesh).backward()
        for param, twin in zip(model.parameters(), single, strict=True):
            twin.grad = whole(param.grad).float()
        with counting() as counts:
            optimizer.step()
        reference.step()
        assert counts == {"kernel": 8}
    for param, twin in zip(model.parameters(), single, strict=True):
        replicas = [None] * 4
        dist.all_gather_object(replicas, bits(whole(param)))
        assert replicas == replicas[:1] * 4
        torch.testing.assert_close(whole(param).float(), twin, rtol=3 * 2**-7, atol=1e-4)
        if precision == "full":
            remainder = whole(optimizer.state[param]["remainder"].int())
            assert bits(whole(param).float().view(torch.int32) + remainder) == bits(twin)


@pytest.mark.parametrize("precision", ["full", "stochastic"])
def test_precision(on, precision):
    on(4, stored, precision)


def others():
    line = mesh_of(dp=2)
    param = nn.Parameter(distribute_tensor(torch.ones(4), line, [Shard(0)]))
    loss = (param * param).sum()
    param.grad = torch.ones_like(param)
    optimizer = optim.Adam([param], max_grad_norm=1)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    average = torch.zeros_like(param)
    with counting() as counts:
        fusestep.ema_update_([average], [param], 0.5)
    assert torch.equal(whole(average), whole(param) / 2)
    assert counts == {"kernel": 1}

    with pytest.raises(RuntimeError, match="must both be DTensors"):
        fusestep.ema_update_([torch.zeros(4)], [param], 0.5)
    version = average._version
    fusestep.foreach(lambda x, y: (None, x + y))([param], [average])
    assert average._version > version
    param.grad = param * 2
    fusestep.zero_grad([param], set_to_none=False)
    assert not (param.grad.requires_grad or whole(param.grad).any())
    with pytest.raises(RuntimeError, match="it is a DTensor, whose step autograd cannot follow"):
        optim.SGD([param], differentiable=True).step()

    class Unknown(Replicate):
        pass

    before, (state,) = bits(whole(param)), optimizer.state.values()
    with (
        mock.patch.dict(state, exp_avg=torch.zeros(4)),
        pytest.raises(RuntimeError, match="'exp_avg' is a plain tensor"),
    ):
        optimizer.step()
    optimizer.norm_type = 0
    with pytest.raises(ValueError, match="norm_type must be positive"):
        optimizer.step()
    assert bits(whole(param)) == before
    for placement in (Partial(), Unknown()):
        odd = DTensor.from_local(torch.ones(2), line, [placement]).requires_grad_()  # Parameter() may drop its type
        for call in (optim.SGD([param, odd]).step, lambda odd=odd: fusestep.clip_grad_norm_([param, odd], 1)):
            with pytest.raises(RuntimeError, match=r"parameter 1.* has the placement"):
                call()


def test_versions_averages_and_refusals(on):
    on(2, others)


def zero(case, count, way):
    """With one parameter, the second rank has none."""
    reference, model = network(), network()
    for side in (reference, model):
        for param in list(side.parameters())[count:]:
            param.requires_grad_(False)
    model, mesh = spread("ddp", model)
    peer = case.theirs(list(reference.parameters())[:count])
    params = list(model.parameters())[:count]
    extras = {"max_grad_norm": LIMIT / 100, "nonfinite": "skip"}
    optimizer = ZeroRedundancyOptimizer(params, getattr(optim, case.name), **case.options, **extras)
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model, step, mesh).backward()
        if step == 1:
            params[0].grad[0, 0] = math.nan
        with counting() as counts:
            optimizer.step(**{"grad_norm": fusestep.get_total_norm([p.grad for p in params])} if way == "given" else {})
        assert optimizer.optim.step_skipped == (step == 1)
        assert counts["all-reduce"] == (way != "given")
        if step != 1:
            peer.zero_grad()
            loss_of(reference, step).backward()
            torch.testing.assert_close(
                optimizer.optim.grad_norm,
                nn.utils.clip_grad_norm_(reference.parameters(), LIMIT / 100),
                check_dtype=False,
            )
            peer.step()
    assert_same_weights(model, reference)
    optimizer.consolidate_state_dict(0)
    if dist.get_rank() == 0:
        torch.testing.assert_close(optimizer.state_dict()["state"], peer.state_dict()["state"])


@pytest.mark.parametrize("case", [SGD, ADAGRAD, ADAMW], ids=lambda case: case.name)
@pytest.mark.parametrize("count", [8, 1])
@pytest.mark.parametrize("way", ["own", "given"])
def test_zero_redundancy_optimizer(on, case, count, way):
    on(2, zero, case, count, way)


def pipeline():
    stages = [network()[0], network()[2]]
    for stage in stages:
        randomise_grads(list(stage.parameters()))
    own = copy.deepcopy(stages[dist.get_rank()])
    for param, twin in zip(own.parameters(), stages[dist.get_rank()].parameters(), strict=True):
        param.grad = twin.grad.clone()
    (recipe,) = re.findall("```python\n(grads.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    optimizer = SGD.ours(own.parameters(), max_grad_norm=LIMIT)
    exec(
        recipe,
        {"fusestep": fusestep, "torch": torch, "stage": own, "opt": optimizer, "pipeline_group": None, "device": "cpu"},
    )
    model = nn.Sequential(*stages)
    nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
    SGD.theirs(model.parameters()).step()
    assert_same_weights(own, stages[dist.get_rank()])


def recipes():
    for code in re.findall("```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[:2]:
        shard = partial(fully_shard, mesh=mesh_of(dp=2))
        names = {"fusestep": fusestep, "fully_shard": shard, "ZeroRedundancyOptimizer": ZeroRedundancyOptimizer}
        names["model"], reference = network(), network()
        exec(code, names)
        for model in (names["model"], reference):
            loss_of(model, 0).backward()
        names["opt"].step()
        found = getattr(names["opt"], "optim", names["opt"]).grad_norm
        torch.testing.assert_close(found, nn.utils.clip_grad_norm_(reference.parameters(), 1))


def test_the_manuals_recipes_for_fsdp_and_zero(on):
    on(2, recipes)


def test_the_manuals_recipe_for_pipeline_stages(on):
    on(2, pipeline)


def checkpointed(folder, case, library, precision, resumes):
    """Takes steps 0 and 1 and saves, or loads and takes step 2. The gradients do not depend on ranks."""
    dtype = torch.bfloat16 if precision else torch.float64
    reference, (model, _) = network().to(dtype), spread("fsdp", network().to(dtype))
    peer = case.ours(reference.parameters(), precision=precision) if precision else case.theirs(reference.parameters())
    optimizer = (
        case.ours(model.parameters(), precision=precision) if library == "fusestep" else case.theirs(model.parameters())
    )
    if resumes:
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    for step in range(3 if resumes else 2):
        torch.manual_seed(step)
        for param, twin in zip(model.parameters(), reference.parameters(), strict=True):
            twin.grad = torch.randn_like(twin)
            param.grad = distribute_tensor(twin.grad, param.device_mesh, param.placements)
        peer.step()
        if step == 2 or not resumes:
            optimizer.step()
    if precision == "stochastic":  # its random bits go by an element's place in its shard
        assert_same_weights(model, reference, rtol=2**-5, atol=2**-6)
        counts = [own.state_dict()["state"][0]["rounding_counter"] for own in (optimizer, peer)]
        assert counts[0] == counts[1]
    else:
        assert_same_weights(model, reference, **{"rtol": 0, "atol": 0} if precision else {"rtol": 1e-6, "atol": 1e-7})
    if not resumes:
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


@pytest.mark.parametrize(
    ("case", "saver", "loader", "precision"),
    [
        *(
            (case, *sides, None)
            for case in (SGD, ADAMW, NADAM)
            for sides in (("fusestep", "torch"), ("torch", "fusestep"))
        ),
        *((case, "fusestep", "fusestep", p) for case in (ADAGRAD, ADAMW) for p in (None, "full", "stochastic")),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_checkpoint_from_two_ranks_resumes_on_one_and_on_four(on, case, saver, loader, precision, tmp_path):
    on(2, checkpointed, tmp_path, case, saver, precision, False)
    for size in (1, 4):
        on(size, checkpointed, tmp_path, case, loader, precision, True)


def wide_network():
    """Shards of these layers end in the middle of a block, and the last leaves all ranks but the first nothing."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 70), nn.Linear(70, 67), nn.Linear(67, 4100), nn.Linear(4100, 1))


def small_state(engine, state_bits):
    reference, (model, mesh) = wide_network(), spread(engine, wide_network())
    peer, optimizer = ADAMW.theirs(reference.parameters(), lr=1e-3), ADAMW.ours(model.parameters(), lr=1e-3)
    optimizer.state_bits, optimizer.max_grad_norm = state_bits, LIMIT
    for step in range(3):
        step_whole(reference, peer, step)
        optimizer.zero_grad()
        loss_of(model, step, mesh).backward()
        with counting() as counts:
            optimizer.step()
        assert counts.keys() <= {"kernel", "all-reduce"}
    assert sum("rounding_counter" in state for state in optimizer.state_dict()["state"].values()) == 4
    for param, twin, start in zip(*(own.parameters() for own in (model, reference, wide_network())), strict=True):
        replicas = [None] * dist.get_world_size()
        dist.all_gather_object(replicas, whole(param))
        assert all(torch.equal(replica, replicas[0]) for replica in replicas)
        assert (replicas[0] - twin).norm() < 0.05 * (twin - start).norm()


@pytest.mark.parametrize(("engine", "state_bits"), [("ddp", 8), ("fsdp", 8), ("hybrid", 8), ("hybrid", 16)])
def test_state_bits(on, engine, state_bits):
    on(ENGINES[engine][0], small_state, engine, state_bits)


def small_checkpoint(folder, resumes):
    """Takes two steps and saves, or loads. Then it takes one more, and notes the state before and the weights after."""
    model, _ = spread("fsdp", wide_network())
    optimizer = ADAMW.ours(model.parameters(), state_bits=8)
    flat = StateDictOptions(flatten_optimizer_state_dict=True)

    def step(seed):
        torch.manual_seed(seed)
        for param in model.parameters():
            param.grad = distribute_tensor(torch.randn(param.shape), param.device_mesh, param.placements)
        optimizer.step()
        optimizer.zero_grad()

    for seed in () if resumes else (0, 1):
        step(seed)
    weights, state = get_state_dict(model, optimizer, options=flat)
    (dcp.load if resumes else dcp.save)({"model": weights, "optimizer": state}, checkpoint_id=folder)
    if resumes:
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=flat)
    moments = [whole(x) for own in optimizer.state_dict()["state"].values() for k, x in own.items() if "codes" in k]
    step(2)
    after = [whole(param) for param in model.parameters()]
    if not dist.get_rank():
        torch.save((moments, after), folder / f"{dist.get_world_size() if resumes else 'unbroken'}.pt")


def test_8_bit_state_resumes_on_any_number_of_ranks(on, tmp_path):
    on(2, small_checkpoint, tmp_path, False)
    moments, weights = torch.load(tmp_path / "unbroken.pt")
    assert len(moments) == 8
    for size in (2, 1, 4):
        on(size, small_checkpoint, tmp_path, True)
        found = torch.load(tmp_path / f"{size}.pt")
        if size == 2:
            torch.testing.assert_close(found, (moments, weights), rtol=0, atol=0)
        # Other shards have other blocks, and a block with a wider range rounds once more.
        assert all((x - y).float().norm() < 2**-4 * y.float().norm() for x, y in zip(found[0], moments, strict=True))
        torch.testing.assert_close(found[1], weights, rtol=0, atol=0.1 * 2**-3)


def passes_to_pytorch(folder, case):
    """In bfloat16 and with no option, a sharded checkpoint goes from fusestep to PyTorch and back."""
    model, mesh = spread("fsdp", network().bfloat16())
    saver = case.ours(model.parameters())
    loss_of(model, 0, mesh).backward()
    saver.step()
    saver.zero_grad()
    expected = copy.deepcopy(get_optimizer_state_dict(model, saver)["state"])
    for make in (case.theirs, case.ours):
        dcp.save(get_optimizer_state_dict(model, saver), checkpoint_id=folder / make.__name__)
        loader = make(model.parameters())
        state = get_optimizer_state_dict(model, loader)
        dcp.load(state, checkpoint_id=folder / make.__name__)
        set_optimizer_state_dict(model, saver := loader, state)
        found = get_optimizer_state_dict(model, loader)["state"]
        assert {name: {key: bits(whole(x)) for key, x in own.items()} for name, own in found.items()} == {
            name: {key: bits(whole(x)) for key, x in own.items()} for name, own in expected.items()
        }


@pytest.mark.parametrize("case", [SGD, ADAMW], ids=lambda case: case.name)
def test_the_default_in_bfloat16_passes_to_pytorch_and_back(on, case, tmp_path):
    on(2, passes_to_pytorch, tmp_path, case)


def gathers(case, options):
    """As the `Trainer` saves and resumes by default."""
    full, runs = StateDictOptions(full_state_dict=True), []
    for _ in range(2):
        model, mesh = spread("fsdp", wide_network().bfloat16())
        runs.append((model, case.ours(model.parameters(), **options)))

    def step(model, optimizer, seed):
        loss_of(model, seed, mesh).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(*runs[0], 0)
    weights, state = copy.deepcopy(get_state_dict(*runs[0], options=full))
    set_state_dict(*runs[1], model_state_dict=weights, optim_state_dict=state, options=full)
    for run in runs:
        step(*run, 1)
    unbroken, resumed = ([bits(whole(param)) for param in model.parameters()] for model, _ in runs)
    assert unbroken == resumed


@pytest.mark.parametrize(
    ("case", "options"),
    [(ADAMW, {"precision": "full"}), (ADAMW, {"precision": "full", "state_bits": 8}), (SCHEDULE_FREE, {})],
    ids=["full", "full in 8 bits", "schedule-free"],
)
def test_a_gathered_checkpoint_has_the_weights_low_bits(on, case, options):
    on(2, gathers, case, options)


def edits_shards():
    model, mesh = spread("fsdp", wide_network())
    optimizer = ADAMW.ours(model.parameters(), state_bits=8)
    for _ in range(2):
        loss_of(model, 0, mesh).backward()
        optimizer.step()
        for param, state in optimizer.state.items():
            assert whole(state["exp_avg"].clone()).any()
            state["exp_avg"].zero_()
            state["exp_avg_sq"] = torch.zeros_like(param)
            assert not whole(state["exp_avg"].clone()).any()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert not any(whole(state["exp_avg_sq"].clone()).any() for state in optimizer.state.values())


def test_sharded_8_bit_state_can_be_reset(on):
    on(2, edits_shards)


def zero_resumes(options):
    models = [spread("ddp", wide_network().bfloat16()) for _ in range(2)]
    optimizers = [ZeroRedundancyOptimizer(model.parameters(), optim.Lion, **options) for model, _ in models]

    def step(which, seed):
        optimizers[which].zero_grad()
        loss_of(models[which][0], seed, models[which][1]).backward()
        optimizers[which].step()

    step(0, 0)
    for rank in range(2):
        optimizers[0].consolidate_state_dict(rank)
        if rank == dist.get_rank():
            checkpoint = copy.deepcopy(optimizers[0].state_dict())
    models[1][0].load_state_dict(models[0][0].state_dict())
    optimizers[1].load_state_dict(checkpoint)
    step(0, 1)
    step(1, 1)
    assert_same_weights(models[0][0], models[1][0], rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"state_bits": 8, "precision": "stochastic"}, {"precision": "full"}], ids=str)
def test_a_zero_redundancy_optimizer_resumes_small_state(on, options):
    on(2, zero_resumes, options)


def test_small_state_is_refused_under_the_older_fsdp_before_any_step():
    params = list(network().parameters())
    params[0]._fsdp_flattened = True
    with pytest.raises(ValueError, match="parameter 0: FullyShardedDataParallel cannot save small state"):
        optim.AdamW(params, state_bits=16)


def reduces(engine, name, all_reduces, flags):
    """Beside one process of our own, which the contract suite holds to the reference."""
    (case,) = (case for case in PACKAGED_TYPICAL if case.name == name)
    reference, (model, mesh) = network(), spread(engine, network())
    peer, optimizer = case.ours(reference.parameters()), case.ours(model.parameters(), **flags)
    for step in range(3):
        step_whole(reference, peer, step)
        optimizer.zero_grad()
        loss_of(model, step, mesh).backward()
        fusestep.clip_grad_norm_(model.parameters(), LIMIT)
        with counting() as counts:
            optimizer.step()
        assert counts["interpreter" if flags else "kernel"] == 8
        assert counts["all-reduce"] <= all_reduces
    assert_same_weights(model, reference)
    for param, twin in zip(model.parameters(), reference.parameters(), strict=True):
        found = {key: whole(value) for key, value in optimizer.state[param].items()}
        torch.testing.assert_close(found, peer.state[twin], rtol=1e-9, atol=1e-12)
    norms = [fusestep.get_norms(side.parameters()) for side in (model, reference)]
    torch.testing.assert_close(*norms)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "hybrid", "tp", "fsdp over tp"])
@pytest.mark.parametrize(("name", "stages"), [("Adafactor", 4), ("Lamb", 1), ("Prodigy", 1)])
@pytest.mark.parametrize("flags", [{}, {"foreach": False}], ids=str)
def test_reductions_span_whole_tensors(on, engine, name, stages, flags):
    groups = {"ddp": 0, "fsdp over tp": 2}.get(engine, 1)
    on(ENGINES[engine][0], reduces, engine, name, (stages + 1) * groups, flags)  # one compares which gradients exist


def foreach_reduces():
    mesh, tensors = mesh_of(dp=2), [torch.arange(15.0).view(3, 5) for _ in range(2)]
    parts = [distribute_tensor(tensor, mesh, [Shard(dim)]) for dim, tensor in enumerate(tensors)]
    operation = fusestep.foreach(lambda x: x / x.amax(0, True) + x.mean(1, True))
    operation(parts)
    operation(tensors)
    torch.testing.assert_close(list(map(whole, parts)), tensors)
    vectors = [distribute_tensor(torch.tensor(own), mesh, [Shard(0)]) for own in ([1, math.nan], [math.nan, 1], [3.0])]
    expected = torch.tensor([math.nan, math.nan, 3])
    torch.testing.assert_close(fusestep.get_norms(vectors, "inf"), expected, equal_nan=True)


def test_foreach_reduces_over_ranks(on):
    on(2, foreach_reduces)


def refuses_parts():
    params = randomise_grads(list(network().parameters()))
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer gives each rank only some"):
        ZeroRedundancyOptimizer(params, optim.Prodigy).step()
    params[0]._fsdp_flattened = True
    with pytest.raises(RuntimeError, match="flattened parts of the parameters"):
        optim.Adafactor(params).step()
    twins = copy.deepcopy(params)
    with fusestep.patch():
        patched = torch.optim.Adafactor(params)
    for twin, param in zip(twins, params, strict=True):
        twin.grad = param.grad
    for optimizer in (patched, torch.optim.Adafactor(twins)) * 2:
        optimizer.step()
    assert type(patched) is torch.optim.Adafactor and list(map(bits, params)) == list(map(bits, twins))


def test_reductions_over_parts_that_an_engine_hands_out_are_refused(on):
    on(2, refuses_parts)


def sharded_ones(count, **shape):
    mesh = mesh_of(**shape)
    return [nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)] * mesh.ndim)) for _ in range(count)]


def other_gradients(name, flags, first_has, shape):
    params = sharded_ones(2, **shape)
    optimizer, is_first = getattr(optim, name)([{"params": params, **flags}]), dist.get_rank() == 0
    for index in first_has if is_first else [1]:
        params[index].grad = torch.ones_like(params[index])
    with pytest.raises(RuntimeError, match="gradients for different parameters") as error:
        optimizer.step()
    assert ("none for parameter" in str(error.value)) == (not is_first or len(first_has) < 2)
    assert not optimizer.state
    assert all((whole(param) == 1).all() for param in params)
    params[0].grad, params[1].grad = None, torch.ones_like(params[1])  # one that no rank has used is no error
    optimizer.step()
    assert list(map(id, optimizer.state)) == [id(params[1])]


@pytest.mark.parametrize("name", ["Lamb", "Adafactor", "Prodigy", "Muon"])
@pytest.mark.parametrize("first_has", [[0], [0, 1], []], ids=["another", "more", "none"])
def test_sums_over_ranks_that_have_other_gradients_are_refused_on_all(on, name, first_has):
    on(2, other_gradients, name, {}, first_has, {"dp": 2})


def test_that_refusal_reaches_a_whole_grid_without_kernels(on):
    on(4, other_gradients, "Lamb", {"foreach": False}, [0], {"dp": 2, "tp": 2})


def experts(shape):
    (shared,), expert = sharded_ones(1, **shape), nn.Parameter(torch.ones(1))
    shared.grad, expert.grad = torch.zeros_like(shared), torch.tensor([4.0 if dist.get_rank() else 3.0])
    params = [shared, expert]
    optimizer = optim.SGD(params, lr=1, max_grad_norm=1)
    for call in (optimizer.step, partial(fusestep.clip_grad_norm_, params, 1)):
        with pytest.raises(RuntimeError, match="their norm differs from rank to rank"):
            call()
    assert (expert.item(), expert.grad.item()) == (1, 4 if dist.get_rank() else 3)
    assert whole(fusestep.get_total_norm([param.grad for param in params], "inf")) == 4
    optim.SGD(params, lr=1, nonfinite="skip").step()  # which needs no norm
    optimizer.step(grad_norm=5.0)
    assert expert.item() == pytest.approx(1 - 1.2 * expert.grad.item())
    expert.grad.fill_(3 + dist.get_rank() / 1000)  # as replicas may differ
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(3, rel=0.002)


@pytest.mark.parametrize("shape", [{"dp": 2}, {"dp": 2, "tp": 2}], ids=["line", "grid"])
def test_plain_parameters_that_differ_by_rank_are_not_taken_for_replicas(on, shape):
    on(math.prod(shape.values()), experts, shape)


def saves_with_an_idle_rank(options):
    model, _ = spread("fsdp", network())
    optimizer, before = ADAMW.ours(model.parameters(), **options), [whole(param) for param in model.parameters()]
    for param in model.parameters() if dist.get_rank() == 0 else ():
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.zero_grad()
    state = get_optimizer_state_dict(model, optimizer)["state"]
    first, second = whole(state["0.weight"]["exp_avg"]).chunk(2)
    assert first.all() and not second.any()
    assert torch.equal(whole(model[0].weight)[4:], before[0][4:])


@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {"nonfinite": "skip"}], ids=str)
def test_a_rank_that_has_had_no_gradient_can_save(on, options):
    on(2, saves_with_an_idle_rank, options)


def recorded_on_shards(name, takes_kernels):
    from benchmarks.packages import constructors

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    first = torch.randn(64, 5, 4)  # the ranks get different numbers of rows
    ours = [nn.Parameter(distribute_tensor(x.clone(), mesh, [Shard(0)])) for x in first]
    theirs = [nn.Parameter(x.clone()) for x in first]
    converted, plain = (constructors("timm")[name]([{"params": params}], 0.01) for params in (ours, theirs))
    fusestep.convert(converted, max_grad_norm=LIMIT)
    ran = Ran()
    for _ in range(3):
        for sharded, whole, grad in zip(ours, theirs, torch.randn_like(first), strict=True):
            sharded.grad, whole.grad = distribute_tensor(grad.clone(), mesh, [Shard(0)]), grad
        norm = nn.utils.clip_grad_norm_(theirs, LIMIT)
        converted.step(), plain.step()
    torch.testing.assert_close(converted.grad_norm, norm)
    torch.testing.assert_close([param.full_tensor() for param in ours], theirs)
    assert (reason_of(converted) is None) == takes_kernels
    assert ran["kernel"] >= 2 * len(ours)  # or they clip


@pytest.mark.parametrize(("name", "takes_kernels"), [("adamwlegacy", True), ("cadamw", False)])
def test_a_recorded_optimizer_steps_shards_unless_it_sums_over_them(on, name, takes_kernels):
    on(2, recorded_on_shards, name, takes_kernels)
