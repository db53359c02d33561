"""Lazy steps. The reference is the dense step of the same optimizer, with the rows that were not stored put back."""

import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
from support import (
    ADAFACTOR,
    ADAGRAD,
    ADAMW,
    ADEMAMIX,
    ADOPT,
    ASGD,
    LAMB,
    ON_GPU,
    PATHS,
    PRODIGY,
    SGD,
    TYPICAL,
    bits,
    every_path,
    parameters,
    snapshot,
)

import fusestep
from benchmarks.references import reference
from fusestep import optim
from fusestep.optim.rules import PerElement, PerRow

pytestmark = pytest.mark.gpu

ROWS = 12


def gradient_for(param, rows=None, count=7):
    """Uncoalesced. Eighths add up exactly in any order."""
    rows = torch.randint(len(param) - 2, (count,)) if rows is None else torch.as_tensor(rows, dtype=torch.long)
    values = (torch.randint(-8, 9, (len(rows), *param.shape[1:])) / 8).to(param.dtype)
    values = values + 1j * values.flip(0) if param.is_complex() else values
    return torch.sparse_coo_tensor(rows[None], values, param.shape, check_invariants=True)


class Twins:
    """A lazy optimizer, and a dense one on copies."""

    def __init__(self, make, params, **options):
        self.params, self.copies = params, [param.detach().clone() for param in params]
        self.lazy, self.dense = make(params, lazy=True, **options), make(self.copies, **options)

    def step(self, *grads):
        before = []
        for param, twin, grad in zip(self.params, self.copies, grads, strict=True):
            param.grad, twin.grad = grad, torch.empty_like(twin).copy_(grad.to_dense())
            before.append({"param": twin.clone()} | copy.deepcopy(self.dense.state.get(twin, {})))
        self.lazy.step()
        self.dense.step()
        for param, twin, grad, old in zip(self.params, self.copies, grads, before, strict=True):
            ours, theirs = {"param": param} | self.lazy.state[param], {"param": twin} | self.dense.state[twin]
            assert ours.keys() == theirs.keys()
            for key, tensor in theirs.items():
                if grad.is_sparse and tensor.dim():
                    is_idle = torch.ones(grad.shape[: grad.sparse_dim()], dtype=torch.bool)
                    is_idle[tuple(grad._indices())] = False
                    # State that is new has no old value, so its first is checked elsewhere.
                    tensor[is_idle] = old.get(key, ours[key])[is_idle]
                yield key, ours[key], tensor

    def assert_same_bits(self, *grads):
        assert not [key for key, ours, theirs in self.step(*grads) if bits(ours) != bits(theirs)]

    def assert_close(self, *grads):
        for _, ours, theirs in self.step(*grads):
            torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    "case", [case for case in (*TYPICAL, ADEMAMIX, ADOPT) if case is not ASGD], ids=lambda case: case.name
)
def test_only_the_stored_rows_move_and_as_a_dense_step_would_move_them(case, ran):
    twins = Twins(case.ours, parameters((ROWS, 21), 9))
    for rows in ([3, 1, 3, 3], [1, 5], [], [0, 5, 3, 0]):
        twins.assert_same_bits(gradient_for(twins.params[0], rows), torch.randn(9))
    assert ran == {"kernel": 16}


@every_path
@pytest.mark.parametrize("case", [SGD, ADAMW], ids=str)
def test_every_path_is_lazy_in_rows_and_in_elements(case, path):
    twins = Twins(case.ours, parameters((ROWS, 5), (ROWS, 5)), **PATHS[path])
    for _ in range(3):
        elements = (torch.randn(ROWS, 5) * (torch.rand(ROWS, 5) < 0.3)).to_sparse()
        twins.assert_close(gradient_for(twins.params[0]), elements)


def test_the_state_of_an_idle_row_keeps_its_first_value():
    (param,) = parameters((ROWS, 3))
    param.grad = gradient_for(param, [2])
    for optimizer, key, first in [
        (optim.SGD([param], momentum=0.9, lazy=True), "momentum_buffer", 0),
        (optim.Rprop([param], lr=0.25, lazy=True), "step_size", 0.25),
    ]:
        optimizer.step()
        assert optimizer.state[param][key][3:].unique().tolist() == [first]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *((dtype, {}) for dtype in (torch.float64, torch.bfloat16, torch.float16, torch.complex64)),
        (torch.bfloat16, {"precision": "full"}),
        (torch.float16, {"precision": "full"}),
        (torch.bfloat16, {"precision": "stochastic"}),
    ],
    ids=str,
)
def test_dtypes_and_precisions(dtype, options):
    twins = Twins(ADAMW.ours, parameters((ROWS, 37), dtype=dtype), **options)
    for _ in range(3):
        twins.assert_same_bits(gradient_for(twins.params[0]))


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_gradient_is_read_exactly(dtype, ran):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 32)
    param = torch.zeros(values.shape)
    param.grad_dtype = dtype
    param.grad = torch.sparse_coo_tensor(torch.arange(len(values))[None], values, param.shape, check_invariants=True)
    optim.SGD([param], lr=1).step()
    torch.testing.assert_close(-param, values.float(), rtol=0, atol=0, equal_nan=True)
    assert ran == {"kernel": 1}


@pytest.mark.cpu
def test_any_width_and_layout(ran):
    base = torch.randn(ROWS, 9)
    shapes = ROWS, (ROWS, 0), (ROWS, 2, 3), *((ROWS, width) for width in (1, 3, 4, 16, 23, 300))
    params = [*parameters(*shapes), base[:, :5], torch.randn(5, ROWS).t()]
    twins, beside = Twins(ADAMW.ours, params), base[:, 5:].clone()
    for _ in range(2):
        twins.assert_same_bits(*map(gradient_for, params))
    assert torch.equal(base[:, 5:], beside)
    assert ran == {"kernel": 4 * len(params)}
    assert "10 of 11 parameters take kernels" in fusestep.explain(twins.lazy)  # the last one's rows are gathered


@pytest.mark.cpu
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_many_tables_get_the_same_bits_on_any_threads(max_grad_norm, threads, monkeypatch, ran):
    monkeypatch.setattr(torch.Tensor, "coalesce", lambda _: pytest.fail("indices were sorted"))
    results = []
    for count in (1, 2, 5):
        threads(count)
        torch.manual_seed(0)
        params = parameters(*[(700, 20)] * 5, 5000)
        optimizer = optim.AdamW(params, lazy=True, max_grad_norm=max_grad_norm)
        for _ in range(2):
            for table in params[:-1]:
                rows = (700 ** torch.rand(1, 4000)).long() - 1
                table.grad = torch.sparse_coo_tensor(rows, torch.randn(4000, 20), table.shape, check_invariants=True)
            optimizer.step()
        results.append(torch.cat([param.detach().flatten() for param in params]))
    assert all(torch.equal(result, results[0]) for result in results)
    assert ran["kernel"] == 36


@pytest.mark.cpu
@pytest.mark.parametrize("max_grad_norm", [None, 1e9])
def test_threads_leave_out_no_row_and_step_none_twice(max_grad_norm, threads):
    threads(3)
    twins = Twins(ADAGRAD.ours, parameters((3000, 20), (50, 33)), max_grad_norm=max_grad_norm)
    twins.assert_close(*(gradient_for(param, count=9000) for param in twins.params))


@pytest.mark.parametrize("norm_type", [2.0, 1.0, torch.inf])
def test_sparse_and_dense_gradients_share_one_norm(norm_type, ran):
    twins = Twins(SGD.ours, parameters((ROWS, 5), 9, (ROWS, 3)), max_grad_norm=0.5, norm_type=norm_type)
    for _ in range(2):
        twins.assert_close(gradient_for(twins.params[0]), torch.randn(9), gradient_for(twins.params[2]))
        assert twins.lazy.grad_norm.item() == pytest.approx(twins.dense.grad_norm.item(), rel=1e-6)
    assert ran == {"kernel": 12, "kernel norm": 12}


def test_repeats_are_summed_once_and_no_table_is_made_dense(monkeypatch):
    (param,) = parameters((ROWS, 5))
    param.grad = gradient_for(param)
    optimizer, sums, coalesce = optim.AdamW([param], lazy=True, max_grad_norm=1.0), [], torch.Tensor.coalesce
    optimizer.step()

    def counted(sparse):
        sums.append(sparse)
        with torch._C.DisableTorchFunction():  # or a default device's mode would come here a second time
            return coalesce(sparse)

    monkeypatch.setattr(torch.Tensor, "coalesce", counted)
    monkeypatch.delattr("fusestep._runtime.sparse.dense_of")
    optimizer.step()
    assert len(sums) == (1 if ON_GPU else 0)


@pytest.mark.parametrize("bad", [0, 1])
def test_one_bad_gradient_skips_tables_and_dense_parameters_alike(bad):
    params = parameters((ROWS, 5), 9)
    optimizer = optim.AdamW(params, lazy=True, nonfinite="skip")
    params[0].grad = gradient_for(params[0])
    optimizer.step()
    before = snapshot(optimizer)
    (params[0].grad._values(), params[1].grad)[bad][2] = torch.inf
    optimizer.step()
    assert optimizer.step_skipped
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("kind", [fusestep.GradScaler, torch.amp.GradScaler])
def test_under_a_scaler(kind):
    params = [torch.ones(ROWS, 5, requires_grad=True) for _ in range(2)]
    plain, scaled = (optim.AdamW([param], lazy=True, fused=True, max_grad_norm=1.0) for param in params)
    scaler = kind(params[0].device.type, 1024.0)
    for _ in range(2):
        params[0].grad = gradient_for(params[0])
        params[1].grad = params[0].grad * scaler.scale(torch.ones(()))
        plain.step()
        scaler.step(scaled)
        scaler.update()
    torch.testing.assert_close(params[1], params[0])
    assert torch.equal(params[1].grad.to_dense(), params[0].grad.to_dense())


def test_tied_tables_bags_and_a_padding_row():
    words = torch.nn.Embedding(ROWS, 4, padding_idx=0, sparse=True)
    bags = torch.nn.EmbeddingBag(ROWS, 4, padding_idx=0, sparse=True)
    bags.weight = words.weight
    torch.nn.init.normal_(words.weight)
    twins, start = Twins(ADAMW.ours, [words.weight]), words.weight.detach().clone()
    for _ in range(2):
        words.weight.grad = None
        (words(torch.tensor([0, 2, 2])).square().sum() + bags(torch.tensor([[0, 2], [5, 7]])).sum()).backward()
        twins.assert_close(words.weight.grad)
    assert (words.weight != start).any(1).nonzero().flatten().tolist() == [2, 5, 7]


def test_two_parameters_over_one_table_step_one_after_the_other():
    tied = torch.randn(ROWS, 5)
    apart, grads = tied.clone(), [gradient_for(tied, rows) for rows in ([1, 2, 2], [2, 3])]
    params = [tied, tied.detach()]
    for param, apart.grad in zip(params, grads, strict=True):
        param.grad = apart.grad
        ADAMW.ours([apart], lazy=True).step()
    ADAMW.ours(params, lazy=True).step()
    assert bits(tied) == bits(apart)


@pytest.mark.cpu
def test_in_backward_and_behind_autograds_back():
    table = torch.nn.Embedding(ROWS, 4, sparse=True)
    optimizer, start = optim.AdamW(table.parameters(), lazy=True), table.weight.detach().clone()
    stale = table.weight.square().sum()
    with fusestep.step_in_backward(optimizer):
        table(torch.tensor([4, 4])).sum().backward()
    assert (table.weight != start).any(1).nonzero().flatten().tolist() == [4]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@every_path
def test_a_sparse_momentum_buffer_stops_moving_its_rows_once_the_optimizer_is_lazy(path):
    (param,) = parameters((ROWS, 5))
    optimizer = optim.SGD([param], momentum=0.9, **PATHS[path])
    param.grad = gradient_for(param, [1])
    optimizer.step()
    optimizer.lazy, before = True, param.detach().clone()
    param.grad = gradient_for(param, [2])
    optimizer.step()
    assert (param != before).any(1).nonzero().flatten().tolist() == [2]
    assert optimizer.state[param]["momentum_buffer"].any(1).nonzero().flatten().tolist() == [1, 2]


def test_the_option_is_pointed_to_converted_pickled_and_checked():
    (param,) = parameters((ROWS, 5))
    param.grad = gradient_for(param)
    optimizer = fusestep.convert(torch.optim.AdamW([param]))
    with pytest.raises(RuntimeError, match=r"does not support sparse gradients.*lazy=True"):
        optimizer.step()
    fusestep.convert(optimizer, lazy=True).step()
    assert pickle.loads(pickle.dumps(optimizer)).lazy is True
    with pytest.raises(TypeError, match="lazy must be True or False, but is 'yes'"):
        optim.AdamW([param], lazy="yes")
    copied = param.clone()
    copied.grad = param.grad
    with pytest.raises(RuntimeError, match="autograd cannot follow a lazy step"):
        optim.SGD([copied], lazy=True, differentiable=True).step()


# SparseAdam


def sparse_adams(dtype=torch.float64, **options):
    params = [torch.arange(ROWS * 5.0, dtype=dtype).view(ROWS, 5).sin() for _ in range(2)]
    return [module.SparseAdam([param], **options) for module, param in zip((optim, torch.optim), params, strict=True)]


def step_alike(ours, theirs, grad=None):
    (param,), (twin,) = (optimizer.param_groups[0]["params"] for optimizer in (ours, theirs))
    param.grad = twin.grad = gradient_for(param) if grad is None else grad
    ours.step()
    theirs.step()
    torch.testing.assert_close(param, twin, rtol=1e-13, atol=1e-14)
    saved, expected = ours.state_dict(), theirs.state_dict()
    assert type(saved["state"][0]["step"]) is int
    assert saved["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(saved["state"], expected["state"], rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("options", [{}, {"lr": 0.1, "betas": (0.5, 0.7), "eps": 0.1, "maximize": True}], ids=str)
def test_sparse_adam_is_pytorchs(options, ran):
    ours, theirs = sparse_adams(**options)
    assert isinstance(ours, torch.optim.SparseAdam)
    elements = torch.eye(ROWS, 5, dtype=torch.float64).to_sparse()
    for grad in (None, None, elements, torch.zeros_like(elements), None):
        step_alike(ours, theirs, grad)
    assert ran == {"kernel": 5}


@every_path
def test_sparse_adam_continues_pytorchs_run_and_the_reverse(path):
    ours, theirs = sparse_adams(lr=0.1)
    ours.param_groups[0].update(PATHS[path])
    theirs.param_groups[0].update(PATHS[path])
    step_alike(ours, theirs)
    saved = ours.state_dict()
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(saved)
    step_alike(ours, theirs)
    converted = fusestep.convert(copy.deepcopy(theirs))
    assert type(converted) is optim.SparseAdam
    assert "error" not in fusestep.explain(converted)
    step_alike(converted, theirs)


# Rules with reductions


@pytest.mark.cpu
@every_path
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.5, "lr_decay": 0.3, "initial_accumulator_value": 0.1, "eps": 0.1, "maximize": True},
        {"weight_decay": 0.2},
    ],
    ids=str,
)
def test_row_wise_adagrad_is_torchrecs(options, is_sparse, path):
    params = parameters((ROWS, 21), (ROWS, 4), dtype=torch.float64)
    copies = [param.detach().clone() for param in params]
    ours, theirs = (
        optim.RowWiseAdagrad(params, **options, **PATHS[path]),
        reference("RowWiseAdagrad")(copies, **options),
    )
    for step in range(3):
        if step == 2:
            ours.load_state_dict(theirs.state_dict())
        for param, twin in zip(params, copies, strict=True):
            grad = gradient_for(param)
            param.grad, twin.grad = grad if is_sparse else grad.to_dense(), grad.to_dense()
        ours.step()
        theirs.step()
        torch.testing.assert_close(params, copies, rtol=1e-13, atol=1e-14)
        torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"max_grad_norm": 0.5}),
        pytest.param(torch.float16, {"precision": None}, marks=pytest.mark.cpu),
        pytest.param(torch.bfloat16, {"precision": "full", "state_bits": 8}, marks=pytest.mark.cpu),
    ],
    ids=str,
)
def test_row_wise_adagrad_decays_only_its_rows_and_makes_no_table_dense(dtype, options, monkeypatch, ran):
    monkeypatch.delattr("fusestep._runtime.sparse.dense_of")
    params = parameters((ROWS, 21), (ROWS, 400), (ROWS, 2, 3), 9, dtype=dtype)
    twins = Twins(optim.RowWiseAdagrad, params, weight_decay=0.1, **options)
    for _ in range(2):
        twins.assert_close(*map(gradient_for, params[:3]), torch.randn(9, dtype=dtype))
    assert ran["kernel"] == 16
    assert ON_GPU or "3 of 4 parameters take kernels" in fusestep.explain(twins.lazy)  # a rule's rows are a matrix's


def test_row_wise_adagrad_rounds_at_random_without_bias():
    param = torch.ones(ROWS, 4096, dtype=torch.bfloat16)
    param.grad = torch.sparse_coo_tensor([[3]], torch.ones_like(param[:1]), param.shape, check_invariants=True)
    optim.RowWiseAdagrad([param], lr=2**-10, precision="stochastic").step()
    assert param[3].double().mean().item() == pytest.approx(1 - 2**-10, abs=2**-13)
    assert param[4:].unique().tolist() == [1]


class WithinRows(optim.Base):
    """Has each reduction, one that needs another, and state for a row that is a constant."""

    state_slots = {"largest": PerRow(keepdim=False), "seen": PerRow(), "trace": PerElement()}

    @staticmethod
    def update_rule(param, grad, state, *, lr=0.1):
        centered = grad - grad.mean(dim=-1, keepdim=True)
        state["largest"] = state["largest"].maximum((param - 3).amax(dim=-1) + 3)
        state["trace"] = state["trace"] / 2 + centered / (centered.norm(dim=-1, keepdim=True) + state["seen"] + 1)
        state["seen"] = lr
        return param - lr * state["trace"] * state["largest"].unsqueeze(-1)


@pytest.mark.cpu
def test_a_users_rule_with_sums_over_rows(ran):
    twins = Twins(WithinRows, parameters((ROWS, 37), (ROWS, 3), (ROWS, 16)))
    for _ in range(3):
        twins.assert_close(*map(gradient_for, twins.params))
    assert ran == {"kernel": 18}


@pytest.mark.cpu
def test_sums_over_rows_of_a_gradient_that_stores_single_elements():
    (param,) = parameters((ROWS, 5))
    twin = param.detach().clone()
    twin.grad = torch.eye(ROWS, 5) + torch.eye(ROWS, 5).flip(1)
    param.grad = twin.grad.to_sparse()
    with pytest.raises(RuntimeError, match="stores single elements: use lazy=False"):
        optim.RowWiseAdagrad([param], lazy=True).step()
    optim.RowWiseAdagrad([param, twin]).step()
    assert bits(param) == bits(twin)


@pytest.mark.parametrize("case", [ADAFACTOR, LAMB, PRODIGY], ids=lambda case: case.name)
def test_a_rule_that_sums_over_more_than_a_row_refuses(case):
    params = parameters(9, (ROWS, 5))
    params[1].grad = gradient_for(params[1])
    optimizer = case.ours(params, lazy=True)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"parameter 1: this rule takes sums over whole tensors .* a dense gradient"):
        optimizer.step()
    assert snapshot(optimizer) == before
    if case is not LAMB:  # which takes a sparse gradient as its dense equivalent
        optimizer.lazy = False
        with pytest.raises(RuntimeError, match="sparse") as refusal:
            optimizer.step()
        assert "lazy" not in str(refusal.value)


@pytest.mark.cpu
@pytest.mark.unix
@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_a_large_tables_state_asks_for_huge_pages():
    def is_advised(tensor):
        mappings = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
        middle = tensor.data_ptr() + tensor.nbytes // 2
        return next(" hg" in flags for begin, end, flags in mappings if int(begin, 16) <= middle < int(end, 16))

    table = torch.zeros(2**17, 64)
    table.grad = gradient_for(table)
    optimizer = optim.SGD([table], momentum=0.9, lazy=True)
    optimizer.step()
    assert is_advised(optimizer.state[table]["momentum_buffer"])
    optimizer.load_state_dict(optimizer.state_dict())
    assert is_advised(optimizer.state[table]["momentum_buffer"])
