"""PyTorch's own tensors and operations on the simulated devices."""

import gc
import io

import pytest
import torch
from support import parameters, snapshot

import fusestep
from simulator import native


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        torch.ones(3, device="cuda:0") + torch.ones(3, device=other)


def test_a_bad_call_raises_at_once_and_good_values_are_not_mistaken_for_one():
    with pytest.raises(RuntimeError, match="must match the size"):
        torch.ones(3).add_(torch.ones(4))
    assert (torch.tensor([7]) % torch.tensor([4])).item() == 3  # its rehearsal divides by zero


def test_random_numbers_do_not_depend_on_when_they_are_drawn():
    torch.manual_seed(1)
    first, other = torch.randn(5), torch.randn(5)
    torch.manual_seed(1)
    assert first.tolist() == torch.randn(5).tolist() != other.tolist()


def test_each_devices_bytes_are_counted():
    gc.collect()
    torch.cuda.reset_peak_memory_stats(1)
    before, on_the_first = torch.cuda.memory_allocated(1), torch.cuda.memory_allocated(0)
    values = torch.empty(1000, device="cuda:1")
    values + 1
    assert torch.cuda.memory_allocated(1) - before == 4096  # in multiples of 512, as PyTorch counts
    assert torch.cuda.max_memory_allocated(1) - before == 2 * 4096
    assert torch.cuda.memory_allocated(0) == on_the_first
    values.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated(1) == before


def test_pinned_bytes_are_counted():
    gc.collect()
    native.reset_pinned_peak()
    before = native.pinned_bytes()
    torch.empty(1024, device="cpu", pin_memory=True)
    assert (native.pinned_bytes(), native.peak_pinned_bytes()) == (before, before + 4096)


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_sparse_gradients_accumulate_and_train_as_on_the_host(name, ran):
    def train(library, device):
        with torch.device(device), torch.sparse.check_sparse_tensor_invariants():
            table = torch.nn.Embedding.from_pretrained(torch.arange(30.0).view(10, 3), freeze=False, sparse=True)
            optimizer = getattr(library.optim, name)(table.parameters(), lr=0.1)
            for rows in ([1, 2, 1], [7, 2]):
                for _ in range(2):
                    table(torch.tensor(rows)).square().sum().backward()
                assert table.weight.grad.is_sparse
                optimizer.step()
                optimizer.zero_grad()
        return table.weight.cpu()

    torch.testing.assert_close(train(fusestep, "cuda:1"), train(torch, "cpu"))
    assert ran == {"kernel": 2}


@pytest.mark.parametrize(("place", "device"), [(None, "cuda:1"), ("cuda:0", "cuda:0"), ("cpu", "cpu")])
def test_a_checkpoint_loads(place, device):
    param = torch.randn(5, device="cuda:1", requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer, resumed = (fusestep.optim.AdamW([param]) for _ in range(2))
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
    assert loaded["state"][0]["exp_avg"].device == torch.device(device)
    resumed.load_state_dict(loaded)
    assert snapshot(resumed) == snapshot(optimizer)


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("NAdam", {}), ("AdamW", {"state_bits": 8}), ("Prodigy", {}), ("Lamb", {"nonfinite": "skip"})],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.exhaustive)], ids=str)
def test_state_dict_waits_once_however_many_parameters_there_are(name, options, dtype):
    optimizer = getattr(fusestep.optim, name)(parameters(*[4096] * 5, dtype=dtype), **options)
    optimizer.step()
    optimizer.step()
    waits = native.waits()
    state = optimizer.state_dict()["state"]
    assert native.waits() - waits <= 1
    if name != "Lamb":  # which counts in its group
        assert [(own["step"].item(), own["step"].is_cpu) for own in state.values()] == [(2, True)] * 5
