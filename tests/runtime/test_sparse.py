import pytest
import torch
from support import ADAGRAD, ADAM, CASES, PATHS, Trio, bits, every_path, parameters, snapshot

import fusestep
from fusestep import optim
from fusestep._runtime import sparse

ROWS = 12
TAKE_SPARSE = [c for c in CASES if c.name == "SGD" or (c.name == "Adagrad" and "weight_decay" not in c.options)]


def some_rows(dtype=torch.float32):
    """Uncoalesced, as an embedding's gradient is. Small integers add up exactly."""
    rows = torch.tensor([[*torch.randint(ROWS, (3,)).tolist()] * 2])
    return torch.sparse_coo_tensor(rows, torch.randint(-4, 5, (6, 5)).to(dtype), (ROWS, 5), check_invariants=True)


def some_elements(dtype=torch.float32):
    return (torch.randn(ROWS, 5, dtype=dtype) * (torch.rand(ROWS, 5) < 0.2)).to_sparse()


@pytest.mark.parametrize("case", TAKE_SPARSE, ids=str)
@every_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_a_sparse_gradient_acts_as_its_dense_equivalent(case, path, dtype):
    trio = Trio(case, parameters((ROWS, 5), (ROWS, 5), 9, dtype=dtype), **PATHS[path])
    for _ in range(4):
        trio.params[0].grad, trio.params[1].grad = some_rows(dtype), some_elements(dtype)
        trio.step()


@pytest.mark.parametrize("case", TAKE_SPARSE, ids=str)
def test_a_gradient_may_be_sparse_empty_or_dense_by_turns(case):
    trio = Trio(case, parameters((ROWS, 5)))
    for grad in (some_rows(), torch.zeros(ROWS, 5).to_sparse(1), torch.randn(ROWS, 5), some_elements(), some_rows()):
        trio.params[0].grad = grad
        trio.step()


def test_one_sparse_gradient_among_many_dense_ones(monkeypatch, ran):
    params = parameters((ROWS, 5), *[3] * 1000)
    params[0].grad = some_rows()
    optimizer = ADAGRAD.ours(params)
    monkeypatch.setattr(torch.Tensor, "to_dense", lambda _: pytest.fail("a gradient was made dense"))
    optimizer.step()
    assert ran == {"kernel": 1001}


def test_a_sparse_momentum_buffer_does_not_grow_and_serves_pytorch():
    embedding = torch.nn.Embedding(ROWS, 5, sparse=True)
    optimizer = optim.SGD(embedding.parameters(), momentum=0.9)
    for _ in range(200):
        optimizer.zero_grad()
        embedding(torch.randint(ROWS - 2, (4,))).sum().backward()
        optimizer.step()
    assert optimizer.state[embedding.weight]["momentum_buffer"]._nnz() == ROWS - 2

    twin = embedding.weight.detach().clone()
    twin.grad = embedding.weight.grad
    peer = torch.optim.SGD([twin])
    peer.load_state_dict(optimizer.state_dict())
    optimizer.load_state_dict(peer.state_dict())
    peer.step()
    optimizer.step()
    torch.testing.assert_close(embedding.weight, twin)


@every_path
@pytest.mark.parametrize(
    ("case", "message"), [(ADAM, "Adam does not support sparse gradients"), (ADAGRAD, "weight_decay .* sparse")]
)
def test_refusals_name_the_parameter_and_change_nothing(case, message, path):
    params = parameters(4, (ROWS, 5))
    params[1].grad = some_rows()
    optimizer = case.ours(params, weight_decay=0.1, **PATHS[path])
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"parameter 1: {message}"):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("case", [CASES[0], CASES[2], CASES[4], ADAGRAD], ids=str)
def test_rows_that_repeat_get_the_same_bits_on_any_threads_and_nothing_else_is_touched(case, threads, ran):
    results = []
    for count in (1, 3):
        threads(count)
        torch.manual_seed(0)
        base = torch.randn(600, 70)
        start, exact = base.clone(), base[:, :67].double()
        param = base[:, :67]
        ours, theirs = case.ours([param]), case.theirs([exact])
        for _ in range(3):
            rows, values = torch.randint(500, (1, 2000)), torch.randint(-4, 5, (2000, 67)).float()
            param.grad = torch.sparse_coo_tensor(rows, values, (600, 67), check_invariants=True)
            exact.grad = param.grad.to_dense().double()
            ours.step()
            theirs.step()
        torch.testing.assert_close(param, exact.float())
        assert torch.equal(base[500:], start[500:])
        assert torch.equal(base[:, 67:], start[:, 67:])
        results.append(bits(base))
    assert results[0] == results[1]
    assert ran == {"kernel": 6}


@pytest.mark.parametrize("is_tied", [False, True])
def test_rows_are_summed_without_sorting(is_tied, monkeypatch, ran):
    monkeypatch.delattr(sparse, "coalesced")
    first = torch.zeros(4, 3)
    tables = [first, first.detach() if is_tied else first.clone()]
    rows = torch.tensor([[2, 9, 0, 9, 2]])[:, ::2]
    for table in tables:
        table.grad = torch.sparse_coo_tensor(rows, torch.ones(3, 3), (4, 3), check_invariants=False)
    optim.SGD([{"params": [table], "lr": lr} for table, lr in zip(tables, (1, 4), strict=True)]).step()
    expected = [[-5, 0, -10, 0]] * 2 if is_tied else [[-1, 0, -2, 0], [-4, 0, -8, 0]]
    assert [table[:, 0].tolist() for table in tables] == expected
    assert ran == {"kernel": 2}


def test_clipping_a_gradient_far_too_large_to_make_dense():
    rows = 2**40
    param = torch.zeros(1).expand(rows, 2)
    param.grad = torch.sparse_coo_tensor([[5, rows - 1, 5]], torch.ones(3, 2), (rows, 2), check_invariants=True)
    assert fusestep.clip_grad_norm_(param, 1.0) == pytest.approx(10**0.5)
    assert fusestep.get_total_norm(param.grad) == pytest.approx(1, rel=1e-5)


@every_path
@pytest.mark.parametrize("row", [-1, ROWS, 2**40])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"lazy": True, "max_grad_norm": 1.0}], ids=str)
def test_an_index_out_of_range_is_refused_before_any_write(row, options, path):
    params = parameters(4, (ROWS, 5), (ROWS, 5))
    params[1].grad = some_rows()
    params[2].grad = torch.sparse_coo_tensor([[3, row, 3]], torch.ones(3, 5), (ROWS, 5), check_invariants=False)
    optimizer = optim.SGD(params, **options, **PATHS[path])
    before, message = snapshot(optimizer), f"its gradient has the index {row} in dimension 0, whose size is {ROWS}"
    with pytest.raises(IndexError, match=f"parameter 2: {message}"):
        optimizer.step()
    assert snapshot(optimizer) == before
    assert message in fusestep.explain(optimizer)


def test_a_sparse_buffer_turns_dense_with_its_gradient(ran):
    trio = Trio(CASES[2], parameters((ROWS, 5)))
    trio.params[0].grad = some_rows()
    trio.step()
    trio.train(1)
    assert not trio.ours.state[trio.params[0]]["momentum_buffer"].is_sparse
    assert ran == {"kernel": 2}


@every_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"weight_decay": 1e-9}], ids=str)
def test_a_row_that_repeats_often_is_summed_in_float32(path, dtype, options):
    param, repeats = torch.ones(ROWS, 4, dtype=dtype), 4096
    indices, values = torch.zeros(1, repeats, dtype=torch.long), torch.ones(repeats, 4, dtype=dtype)
    param.grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=True)
    optim.SGD([param], lr=2**-13, **options, **PATHS[path]).step()
    assert param[:2, 0].tolist() == [0.5, 1]
    assert fusestep.clip_grad_norm_(param, 4096, foreach=path != "loop") == 8192
    fusestep.clip_grad_value_(param, 1024, foreach=path != "loop")
    assert param.grad.to_dense()[0].tolist() == [1024] * 4


@every_path
@pytest.mark.parametrize("stride", [0, 3])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"weight_decay": 1e-9}], ids=str)
def test_a_lone_value_with_an_unusual_stride(path, stride, options):
    param, values = torch.zeros(7, 1), torch.tensor([1.0, 9, 5]).as_strided((1, 1), (stride, stride))
    param.grad = torch.sparse_coo_tensor([[2]], values, (7, 1), check_invariants=True)
    optim.SGD([param], lr=1, **options, **PATHS[path]).step()
    assert param.flatten().tolist() == [0, 0, -1, 0, 0, 0, 0]
