"""`state_bits` beside the other features, and in checkpoints."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from support import (
    ADAMW,
    LAMB,
    PACKAGED_TYPICAL,
    PATHS,
    SCHEDULE_FREE,
    TYPICAL,
    bits,
    every_path,
    parameters,
    randomise_grads,
    snapshot,
    with_grad,
)

import fusestep
from benchmarks.measuring import peak_bytes
from benchmarks.small_state import state_bytes
from fusestep import optim
from fusestep.optim.rules import PerElement

SHAPE, WIDTHS = (66, 67), (None, 16, 8)
every_width = pytest.mark.parametrize("state_bits", [16, 8])


def train(optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.randn(param.shape).to(param.dtype)
                param.grad = torch.empty_like(param).copy_(param.grad)
        optimizer.step()
    return optimizer


def weights(optimizer):
    return optimizer.param_groups[0]["params"]


def twins(params):
    return [param.detach().clone().requires_grad_() for param in params]


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def moments(optimizer):
    """The first parameter's state, by way of a checkpoint that PyTorch's optimizer takes."""
    wide = optim.AdamW([param.detach().float() for param in weights(optimizer)], state_bits=None)
    wide.load_state_dict(saved(optimizer))
    return torch.stack([wide.state[weights(wide)[0]][key] for key in ("exp_avg", "exp_avg_sq")])


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.gpu
@every_path
@pytest.mark.parametrize("case", TYPICAL + PACKAGED_TYPICAL, ids=lambda case: case.name)
def test_every_optimizer_follows_float32(case, path, ran):
    (start,) = parameters(SHAPE)
    flags = PATHS[path]
    expected = weights(train(case.ours(twins([start]), **flags), range(3)))[0] - start
    for state_bits, rounding in ((16, 2**-7), (8, 2**-3)):
        ran.clear()
        found = weights(train(case.ours(twins([start]), state_bits=state_bits, **flags), range(3)))[0] - start
        assert ("kernel" in ran) == (path == "kernel")
        # Where the step is a sign, an element that is within a rounding of zero goes the other way.
        assert error(found, expected) < (rounding**0.5 if case.name in ("Lion", "Rprop") else rounding)


@pytest.mark.parametrize(
    ("dtype", "precision", "state_bits", "size"),
    [
        (torch.float32, None, 16, 4),
        (torch.float32, None, 8, 2.04),
        (torch.bfloat16, "stochastic", 8, 2.04),
        (torch.bfloat16, "full", 8, 4.04),
        (torch.float16, "full", 8, 6.04),
    ],
    ids=str,
)
def test_the_bytes_of_state_and_that_none_is_made_wide_first(dtype, precision, state_bits, size):
    params = parameters((256, 256), dtype=dtype)
    optimizer = ADAMW.ours(params, precision=precision, state_bits=state_bits)

    def first_step():
        optimizer.step()
        optimizer.state.clear()

    assert peak_bytes(first_step) / params[0].numel() == pytest.approx(size, abs=0.01)
    assert state_bytes(train(optimizer, [0])) == pytest.approx(size, abs=0.01)


def test_adagrads_constructor_makes_its_sums_small_from_the_start():
    params = parameters((256, 256), (256, 256))
    assert peak_bytes(lambda: optim.Adagrad(params, state_bits=16)) / 2 / 256**2 == pytest.approx(2, abs=0.01)


@every_width
def test_small_and_complex_tensors_stay_as_they_are(state_bits, ran):
    params = [*parameters(4095, 4096, 4095), *parameters(5000, dtype=torch.complex64)]
    ours, plain = (train(ADAMW.ours(twins(params), state_bits=own), range(2)) for own in (state_bits, None))
    assert [a == b for a, b in zip(snapshot(ours), snapshot(plain), strict=True)] == [True, False, True, True]
    assert ran == {"kernel": 16}


@pytest.mark.parametrize("precision", ["full", "stochastic"])
def test_with_precision_small_updates_add_up(precision):
    param = torch.ones(SHAPE, dtype=torch.bfloat16, requires_grad=True)
    optimizer = optim.AdamW([param], lr=1e-4, weight_decay=0, precision=precision, state_bits=8)
    param.grad = torch.ones_like(param)
    for _ in range(500):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(0.95, abs=2**-9)


@pytest.mark.gpu
@every_width
@every_path
def test_clipping_and_skipping(state_bits, path):
    params = parameters(SHAPE)
    ours = ADAMW.ours(params, state_bits=state_bits, max_grad_norm=1.0, nonfinite="skip", **PATHS[path])
    ours.step()
    assert error(moments(ours)[0], 0.1 * params[0].grad / params[0].grad.norm()) < 2**-3
    before = snapshot(ours)
    params[0].grad[3, 3] = torch.inf
    ours.step()
    assert ours.step_skipped
    assert snapshot(ours) == before


def test_a_nan_gradient_reaches_only_its_own_weight():
    optimizer = train(ADAMW.ours(parameters(SHAPE), state_bits=8), range(2))
    spoilt = copy.deepcopy(optimizer)
    for own, value in ((optimizer, 0.0), (spoilt, torch.nan)):
        weights(own)[0].grad = torch.ones(SHAPE)
        weights(own)[0].grad[1, 1] = value
        train(own.step() or own, range(3))
    found, expected = weights(spoilt)[0].detach(), weights(optimizer)[0].detach()
    assert found.isnan().nonzero().tolist() == [[1, 1]]
    assert (found - expected).nan_to_num().abs().max() < 0.1 * 2**-3


@every_width
def test_a_step_in_backward_has_the_same_bits(state_bits):
    model = torch.nn.Sequential(torch.nn.Linear(64, 70), torch.nn.Linear(70, 64))
    models = model, copy.deepcopy(model)
    early, late = (ADAMW.ours(own.parameters(), state_bits=state_bits) for own in models)
    for batch in torch.randn(3, 4, 64):
        with fusestep.step_in_backward(early):
            models[0](batch).square().sum().backward()
        models[1](batch).square().sum().backward()
        for optimizer in (early, late):
            optimizer.step()
            optimizer.zero_grad()
    assert snapshot(early) == snapshot(late)


def lookups(table, rows):
    indices = torch.tensor([rows])
    return torch.sparse_coo_tensor(indices, torch.randn(len(rows), table.shape[1]), table.shape, check_invariants=True)


@pytest.mark.gpu
@every_width
@every_path
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_lazy_step_moves_only_its_rows(state_bits, path, is_transposed):
    start = torch.randn(67, 66).t() if is_transposed else torch.randn(SHAPE)
    ours, wide = (ADAMW.ours(twins([start]), lazy=True, state_bits=own, **PATHS[path]) for own in (state_bits, None))
    for rows in ([0, 1, 2, 30, 65], [65, 1, 1], []):
        grad, before = lookups(start, rows) if rows else torch.zeros(SHAPE).to_sparse(1), weights(ours)[0].clone()
        for optimizer in (ours, wide):
            weights(optimizer)[0].grad = grad
            optimizer.step()
        assert (weights(ours)[0] != before).any(1).nonzero().flatten().tolist() == sorted(set(rows))
    assert error(weights(ours)[0] - start, weights(wide)[0] - start) < 2**-4
    for found, expected in zip(moments(ours), moments(wide), strict=True):
        assert error(found, expected) < 2**-4
        assert not found[expected == 0].any()


@pytest.mark.gpu
@every_path
@pytest.mark.parametrize(("shape", "block"), [((70, 64), 64), ((90, 3, 16), 16), ((70, 512), 256)], ids=str)
def test_idle_rows_keep_their_codes_and_grids(shape, block, path, ran):
    start = torch.randn(shape)
    ours, wide = (ADAMW.ours(twins([start]), lazy=True, state_bits=bits, **PATHS[path]) for bits in (8, None))
    for scale, rows in ((1, list(range(shape[0]))), (1e3, [1, 65, 1]), (1, [])):
        before = saved(ours)["state"].get(0, {})
        indices, values = torch.tensor([rows], dtype=torch.int64), scale * torch.randn(len(rows), *shape[1:])
        for optimizer in (wide, ours):
            ran.clear()
            weights(optimizer)[0].grad = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
            optimizer.step()
        assert ("kernel" in ran) == (path == "kernel")
        after = saved(ours)["state"][0]
        for key in (key for key in before if key.startswith("exp_avg")):
            has_changed = (after[key] != before[key]).view(shape[0], -1).any(1)
            assert has_changed.nonzero().flatten().tolist() == sorted(set(rows))
    assert len(after["exp_avg_grids"]) == start.numel() // block
    train(ours, [0]), train(wide, [0])  # a dense gradient takes the same blocks
    assert error(weights(ours)[0] - start, weights(wide)[0] - start) < 2**-4
    assert all(error(*pair) < 2**-4 for pair in zip(moments(ours), moments(wide), strict=True))


def test_tables_of_one_group_each_get_their_own_blocks_and_stay_in_the_plan(monkeypatch):
    monkeypatch.delattr("fusestep._runtime.sparse._work_for")
    tables = parameters((256, 96), (256, 64), (256, 100))
    optimizer = optim.SparseAdam(tables, state_bits=8)
    for table in tables:
        table.grad = lookups(table, [3, 200, 3])
    optimizer.step()
    first, second, third = saved(optimizer)["state"].values()
    assert (len(first["exp_avg_grids"]), len(second["exp_avg_grids"])) == (3 * 256, 256)
    assert third["exp_avg"].dtype is torch.bfloat16


@pytest.mark.parametrize("width", [64, 67])
@pytest.mark.parametrize("how", ["checkpoint", "live state"])
def test_blocks_that_cross_rows_are_split_with_no_loss(width, how):
    """Lazy optimizers had such blocks in 0.2."""
    optimizer = train(ADAMW.ours(parameters((66, width)), state_bits=8), range(3))
    (table,), before = weights(optimizer), moments(optimizer)
    lazy = ADAMW.ours([table], lazy=True, state_bits=8)
    if how == "checkpoint":
        lazy.load_state_dict(saved(optimizer))
    else:  # as a pickle brings it
        lazy.state[table] = optimizer.state[table]
    table.grad = lookups(table, [65])
    lazy.step()
    assert torch.equal(moments(lazy)[:, :65], before[:, :65])
    assert not torch.equal(moments(lazy)[:, 65], before[:, 65])


@pytest.mark.gpu
def test_a_lazy_step_of_single_elements_moves_only_those():
    start = torch.randn(70, 64)
    ours, wide = (train(ADAMW.ours(twins([start]), lazy=True, state_bits=bits), [0]) for bits in (8, None))
    grad, before = (torch.randn(70, 64) * (torch.rand(70, 64) < 0.1)).to_sparse(), weights(ours)[0].clone()
    for optimizer in (ours, wide):
        weights(optimizer)[0].grad = grad
        optimizer.step()
    assert torch.equal(weights(ours)[0] != before, grad.to_dense() != 0)
    assert all(error(*pair) < 2**-4 for pair in zip(moments(ours), moments(wide), strict=True))


@every_width
@pytest.mark.parametrize(("kind", "options"), [(optim.SGD, {"momentum": 0.9}), (optim.Adagrad, {}), (optim.Lion, {})])
def test_sparse_gradients(kind, options, state_bits):
    start = torch.randn(SHAPE)
    ours, wide = (kind(twins([start]), lr=0.1, state_bits=own, **options) for own in (state_bits, None))
    for rows in ([0, 1, 2, 30, 65], [65, 1, 1], [7]):
        weights(ours)[0].grad = weights(wide)[0].grad = lookups(start, rows)
        ours.step()
        wide.step()
    assert error(weights(ours)[0] - start, weights(wide)[0] - start) < 2**-3
    assert torch.equal(weights(ours)[0][8:30], start[8:30])


def test_a_sparse_gradient_in_a_rule_with_norms():
    start = torch.randn(SHAPE)
    ours, wide = (LAMB.ours(twins([start]), state_bits=own) for own in (8, None))
    for rows in ([0, 1, 2, 30, 65], [65, 1, 1]):
        weights(ours)[0].grad = weights(wide)[0].grad = lookups(start, rows)
        ours.step()
        wide.step()
    assert error(weights(ours)[0] - start, weights(wide)[0] - start) < 2**-4


class RowNormalized(optim.Base):
    state_slots = {"momentum": PerElement()}

    @staticmethod
    def update_rule(param, grad, state):
        state["momentum"] = 0.9 * state["momentum"] + grad / grad.norm(dim=-1, keepdim=True)
        return param - state["momentum"]


def test_a_lazy_rule_with_sums_over_rows_steps_and_resumes():
    start = torch.randn(SHAPE)
    ours, wide = (RowNormalized(twins([start]), lazy=True, state_bits=own) for own in (8, None))
    for rows in ([0, 1, 2, 30, 65], [65, 1, 1]):
        weights(ours)[0].grad = weights(wide)[0].grad = lookups(start, rows)
        ours.step()
        wide.step()
        ours.load_state_dict(saved(ours))
        assert ours.state[weights(ours)[0]]["momentum"].dtype is torch.bfloat16
    assert error(weights(ours)[0] - start, weights(wide)[0] - start) < 2**-7


class RowScaled(optim.Base):
    """Changes nothing in a row whose gradient is zero, so a sparse gradient needs no `lazy`."""

    state_slots = {"trace": PerElement()}

    @staticmethod
    def update_rule(param, grad, state):
        state["trace"] += grad.abs() * (grad - state["trace"]) / 8
        return param - grad * (state["trace"] + grad.norm(dim=-1, keepdim=True))


def test_sums_over_rows_of_a_sparse_gradient_beside_codes():
    start = torch.randn(SHAPE)
    sparse, dense = (RowScaled(twins([start]), state_bits=8) for _ in range(2))
    for rows in ([0, 1, 30, 65], [65, 1]):
        weights(sparse)[0].grad = lookups(start, rows)
        weights(dense)[0].grad = weights(sparse)[0].grad.to_dense()
        sparse.step()
        dense.step()
    assert "trace_codes" in saved(sparse)["state"][0]
    assert snapshot(sparse) == snapshot(dense)


def channels_last():
    return [torch.randn(16, 33, 3, 3).to(memory_format=torch.channels_last).requires_grad_()]


@every_width
@pytest.mark.parametrize("how", ["checkpoint", "contiguous checkpoint", "pickle"])
@pytest.mark.parametrize("make", [lambda: parameters(SHAPE, 5, SHAPE), channels_last], ids=["plain", "channels_last"])
def test_a_resumed_run_repeats_an_unbroken_one(make, how, state_bits, ran):
    unbroken = train(ADAMW.ours(make(), state_bits=state_bits), range(3))
    if how == "pickle":
        resumed = pickle.loads(pickle.dumps(unbroken))
    else:
        resumed, checkpoint = ADAMW.ours(twins(weights(unbroken)), state_bits=state_bits), saved(unbroken)
        for state in checkpoint["state"].values() if how != "checkpoint" else ():  # as safetensors would
            state.update({key: tensor.contiguous() for key, tensor in state.items()})
        resumed.load_state_dict(checkpoint)
    assert snapshot(train(resumed, range(3, 6))) == snapshot(train(unbroken, range(3, 6)))
    assert set(ran) == {"kernel"}


@pytest.mark.parametrize("case", TYPICAL + PACKAGED_TYPICAL, ids=lambda case: case.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_optimizer_resumes_and_converts(case, dtype, threads):
    threads(1)
    unbroken = train(case.ours(parameters((200, 201), 4100, dtype=dtype), state_bits=8), range(2))
    resumed, wide = (case.ours(twins(weights(unbroken)), state_bits=own) for own in (8, None))
    for optimizer in (resumed, wide):
        optimizer.load_state_dict(saved(unbroken))
    widened = copy.deepcopy(unbroken)
    widened.state_bits = None
    assert snapshot(widened) == snapshot(wide)
    wide.state_bits = 8
    assert list(map(set, wide.state.values())) == list(map(set, unbroken.state.values()))
    train(unbroken, [2])
    threads(3)
    assert snapshot(train(resumed, [2])) == snapshot(unbroken)


def test_schedule_free_switches_modes_and_leaves_its_state_alone():
    optimizer = train(SCHEDULE_FREE.ours(parameters(SHAPE), state_bits=8), range(3))
    ((_, state),), (before,) = snapshot(optimizer), twins(weights(optimizer))
    optimizer.eval()
    assert not torch.equal(weights(optimizer)[0], before)
    optimizer.train()
    torch.testing.assert_close(weights(optimizer)[0], before)
    assert snapshot(optimizer)[0][1] == state


def test_decoded_values_encode_to_themselves():
    param = with_grad(torch.zeros(256, 256).t())
    param.data = param.data.t()
    optimizer = optim.AdamW([param], state_bits=8)
    for step in range(12):
        spread = torch.linspace(0, 12 - step, 256) * torch.randn(256, 256) + torch.linspace(-70, 30, 256)
        param.grad = torch.empty_like(param).copy_(spread.exp2() * torch.randn(256, 256).round())
        optimizer.step()
        before = moments(optimizer)
        optimizer.load_state_dict(saved(optimizer))
        assert torch.equal(moments(optimizer), before)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(WIDTHS, WIDTHS)), ids=str)
@pytest.mark.parametrize("how", ["load", "assign", "convert"])
def test_state_converts_between_any_two_widths(source, target, how):
    optimizer = train(ADAMW.ours(parameters(SHAPE, 5), state_bits=source), range(3))
    before, fresh = moments(optimizer), train(ADAMW.ours(parameters(SHAPE, 5), state_bits=target), [0])
    if how == "load":
        checkpoint, optimizer = saved(optimizer), ADAMW.ours(weights(optimizer), state_bits=target)
        optimizer.load_state_dict(checkpoint)
    elif how == "assign":
        optimizer.state_bits = target
    else:
        fusestep.convert(optimizer, state_bits=target)
    rounding = 0 if (target or 32) >= (source or 32) else 2**-8 if target == 16 else 2**-4
    assert all(error(*pair) <= rounding for pair in zip(moments(optimizer), before, strict=True))

    def kinds(own):
        return [{key: x.dtype for key, x in state.items()} for state in own.state_dict()["state"].values()]

    assert kinds(optimizer) == kinds(fresh)
    widened = copy.deepcopy(optimizer)
    widened.state_bits = None  # with no step between
    assert {dtype for state in kinds(widened) for dtype in state.values()} == {torch.float32}
    assert kinds(train(optimizer, [3])) == kinds(fresh)
    assert all(state["step"] == 4 for state in optimizer.state.values())


@every_width
def test_to_and_from_pytorchs_optimizer(state_bits):
    (start,) = parameters(SHAPE)
    reference = train(ADAMW.theirs(twins([start])), range(6))
    first = train(ADAMW.theirs(twins([start])), range(2))
    ours = train(fusestep.convert(first, state_bits=state_bits), range(2, 4))
    ours.state_bits = None
    theirs = ADAMW.theirs(weights(ours))
    theirs.load_state_dict(saved(ours))
    assert theirs.state[weights(theirs)[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert error(weights(train(theirs, range(4, 6)))[0] - start, weights(reference)[0] - start) < 0.03


@pytest.mark.parametrize(("source", "target"), [(None, 8), (16, 8), (8, 16), (8, 8)], ids=str)
def test_a_full_state_dict_of_another_width_is_not_lost_among_placeholders(source, target):
    from torch.distributed.checkpoint import state_dict as dcp

    model, options = torch.nn.Linear(*SHAPE), dcp.StateDictOptions(full_state_dict=True)
    saver, loader = (ADAMW.ours(model.parameters(), state_bits=own) for own in (source, target))
    checkpoint = dcp.get_optimizer_state_dict(model, train(saver, range(2)), options=options)
    model.zero_grad()
    dcp.set_optimizer_state_dict(model, loader, checkpoint, options=options)
    assert all(error(*pair) < 2**-4 for pair in zip(moments(loader), moments(saver), strict=True))


def test_pytorchs_optimizer_cannot_take_codes_for_moments():
    ours = train(ADAMW.ours(parameters(SHAPE), state_bits=8), [0])
    theirs = ADAMW.theirs(weights(ours))
    theirs.load_state_dict(saved(ours))
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()
    with pytest.raises(ValueError, match=r"'exp_avg_grids' of parameter 0 must be int32.*PyTorch's casts it"):
        ours.load_state_dict(saved(theirs))


@pytest.mark.parametrize(("source", "target"), [(None, 8), (8, 8), (8, None), (8, 16), (16, 8)], ids=str)
def test_loading_needs_at_most_one_tensor_more(source, target):
    params = parameters(*[(128, 128)] * 6)
    checkpoint = saved(train(ADAMW.ours(params, state_bits=source), [0]))
    held = state_bytes(train(ADAMW.ours(params, state_bits=target), [0])) * 6 * params[0].numel()
    assert (
        peak_bytes(lambda: ADAMW.ours(params, state_bits=target).load_state_dict(checkpoint)) <= held + params[0].nbytes
    )


DAMAGE = {
    "'exp_avg_grids' of parameter 1 is missing": lambda s: s.pop("exp_avg_grids"),
    "'exp_avg_codes' of parameter 1 is missing": lambda s: s.pop("exp_avg_codes"),
    "'exp_avg' of parameter 1 has shape": lambda s: s["exp_avg_codes"].t_(),
    "'exp_avg_codes' of parameter 1 must be int8": lambda s: s.update(exp_avg_codes=s["exp_avg_codes"].float()),
    "'exp_avg_grids' of parameter 1 must be dense": lambda s: s.update(exp_avg_grids=s["exp_avg_grids"].to_sparse()),
    "'exp_avg_grids' of parameter 1 must be a tensor, but is list": lambda s: s.update(exp_avg_grids=[1]),
    "'exp_avg_grids' of parameter 1 has version 3": lambda s: s.update(
        exp_avg_codes=torch.zeros(SHAPE, dtype=torch.bfloat16), exp_avg_grids=torch.tensor([3 << 8], dtype=torch.int32)
    ),
    "'exp_avg_grids' of parameter 1 has shape": lambda s: s.update(exp_avg_grids=s["exp_avg_grids"][1:]),
    "'exp_avg_grids' of parameter 1 has version 2": lambda s: s["exp_avg_grids"].add_(256),
    "'exp_avg_grids' of parameter 1 is damaged": lambda s: s["exp_avg_grids"][3:5].zero_(),
    "'exp_avg_sq_grids' of parameter 1 is damaged": lambda s: s["exp_avg_sq_grids"][-1:].bitwise_or_(0x7F000000),
    "'exp_avg_sq_grids' of parameter 1 is damaged:": lambda s: s["exp_avg_sq_grids"][:1].add_(7),
}


@pytest.mark.parametrize("message", DAMAGE)
@pytest.mark.parametrize("target", [8, None])
def test_a_damaged_checkpoint_is_refused_by_name_and_changes_nothing(message, target):
    checkpoint = saved(train(ADAMW.ours(parameters(SHAPE, SHAPE), state_bits=8), [0]))
    optimizer = train(ADAMW.ours(parameters(SHAPE, SHAPE), state_bits=target), [1])
    before = snapshot(optimizer)
    DAMAGE[message](checkpoint["state"][1])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert snapshot(optimizer) == before


def test_a_new_width_that_is_refused_changes_nothing():
    optimizer = train(ADAMW.ours(parameters(SHAPE, SHAPE), state_bits=8), [0])
    optimizer.state[weights(optimizer)[1]]["exp_avg"] = torch.zeros(3)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="'exp_avg' of parameter 1 has shape"):
        optimizer.state_bits = None
    assert (optimizer.state_bits, snapshot(optimizer)) == (8, before)


def test_state_loads_before_a_lazy_module_has_its_shape():
    unbroken, layer = train(ADAMW.ours(parameters(SHAPE), state_bits=8), [0]), torch.nn.LazyLinear(66, bias=False)
    resumed = ADAMW.ours(layer.parameters(), state_bits=8)
    resumed.load_state_dict(saved(unbroken))
    layer.load_state_dict({"weight": weights(unbroken)[0]})
    assert snapshot(train(resumed, [1])) == snapshot(train(unbroken, [1]))


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize("spoil", [lambda x: x[1:], lambda x: x.long(), lambda x: None, lambda x: x.to("meta")])
def test_a_step_refuses_damaged_state(key, spoil):
    optimizer = train(ADAMW.ours(parameters(5, SHAPE), state_bits=8), [0])
    state, before = optimizer.state[weights(optimizer)[1]], list(map(bits, weights(optimizer)))
    state[key] = spoil(state[key])
    with pytest.raises(RuntimeError, match=f"cannot step parameter 1: its state '{key}'"):
        optimizer.step()
    assert list(map(bits, weights(optimizer))) == before


def test_state_follows_its_parameter_into_another_layout(ran):
    (param,) = channels_last()
    optimizer = train(optim.AdamW([param], betas=(0.999, 0.999), state_bits=8), range(3))
    before = moments(optimizer)
    param.data, param.grad = param.data.contiguous(), torch.zeros(param.shape)
    optimizer.step()
    assert all(error(*pair) < 2**-4 for pair in zip(moments(optimizer), before, strict=True))
    assert set(ran) == {"kernel"}


def test_a_parameter_with_gaps_keeps_its_neighbours():
    base = torch.randn(66, 80)
    start, param = base.clone(), base[:, :67].requires_grad_()
    (dense,) = twins([param])
    for own in (param, dense):
        train(ADAMW.ours([own], state_bits=8), range(2))
    assert torch.equal(base[:, 67:], start[:, 67:])
    assert error(param - start[:, :67], dense - start[:, :67]) < 1e-3


def test_state_widens_when_a_group_needs_it_to():
    optimizer = train(optim.RMSprop(parameters(SHAPE), state_bits=8), range(2))
    (state,) = optimizer.state.values()
    optimizer.param_groups[0]["centered"], state["grad_avg"] = True, torch.zeros(SHAPE)
    train(optimizer, [2])
    assert state["square_avg"].dtype is torch.float32
    assert state["square_avg"].mean().item() == pytest.approx(0.03, rel=0.1)
    assert type(state["square_avg"]) is torch.Tensor


def test_zeroing_the_state_in_place_starts_it_again():
    optimizer = train(ADAMW.ours(parameters(SHAPE), state_bits=8), range(2))
    fresh = ADAMW.ours(twins(weights(optimizer)), state_bits=8)
    for tensor in optimizer.state[weights(optimizer)[0]].values():
        tensor.zero_()
    assert not moments(optimizer).any()
    optimizer.load_state_dict(saved(optimizer))
    assert snapshot(train(optimizer, [2])) == snapshot(train(fresh, [2]))


@pytest.mark.parametrize("bad", [4, 32, "8", True, 8.0])
def test_another_width_is_refused(bad):
    optimizer = optim.SGD(randomise_grads(parameters(3)))
    for call in (
        lambda: optim.SGD(parameters(3), state_bits=bad),
        lambda: fusestep.convert(optimizer, state_bits=bad),
        lambda: setattr(optimizer, "state_bits", bad),
    ):
        with pytest.raises(ValueError, match="state_bits must be None, 16 or 8"):
            call()


def test_autograd_cannot_follow_it():
    with pytest.raises(ValueError, match="parameter 0: state_bits=8 works on bits"):
        optim.Adam(parameters(SHAPE), state_bits=8, differentiable=True)
    optimizer = train(optim.Adam(parameters(SHAPE)), [0])
    optimizer.param_groups[0]["differentiable"] = True
    with pytest.raises(ValueError, match="parameter 0: state_bits=8 works on bits"):
        optimizer.state_bits = 8


def test_the_data_of_state_can_be_set_aside_and_assigned_back():
    optimizer = train(ADAMW.ours(parameters(SHAPE), state_bits=8), range(2))
    (state,) = optimizer.state.values()
    moment, before = state["exp_avg"], state["exp_avg"].clone()
    kept, moment.data = moment.data, torch.zeros(SHAPE)
    assert hasattr(moment, "codes") and not moment.any()
    moment.data = kept
    assert torch.equal(moment, before)
