"""How small kernels run, and the faults in them that are errors."""

import pytest
import torch
import triton
import triton.language as tl

from simulator import native


@triton.jit
def note_blocks(words):
    count = tl.load(words)
    tl.store(words + 1 + count, tl.program_id(0))
    tl.store(words, count + 1)


def test_blocks_run_in_varying_orders():
    orders = torch.zeros(8, 8, dtype=torch.int32)
    for words in orders:
        note_blocks[(7,)](words, num_warps=1)
    assert all(sorted(order) == list(range(7)) for order in orders[:, 1:].tolist())
    assert len(orders.unique(dim=0)) > 4


def test_a_seed_repeats_an_order():
    def order_for(seed):
        native.seed_order(seed)
        note_blocks[(7,)](words := torch.zeros(8, dtype=torch.int32), num_warps=1)
        return words.tolist()

    assert order_for(1) == order_for(1) != order_for(2)


@triton.jit
def overwrite(word):
    lanes = tl.arange(0, 128)
    tl.store(word + lanes * 0, lanes // 32)


def test_warps_run_in_varying_orders():
    words = torch.zeros(40, 4, dtype=torch.int32)
    for word in words:
        overwrite[(1,)](word, num_warps=4)
    assert set(words[:, 0].tolist()) == {0, 1, 2, 3}


@triton.jit(do_not_specialize=["address"])
def fetch(address, result):
    tl.store(result, tl.load(address.to(tl.int64).to(tl.pointer_type(tl.float32))))


@pytest.mark.parametrize(
    ("device", "offset", "error"),
    [
        ("cuda:0", 12, "illegal memory access"),
        ("cuda:0", 2, "misaligned address"),
        ("cuda:1", 0, "another device's memory"),
        ("cpu", 0, "illegal memory access"),
    ],
)
def test_a_bad_access_is_an_error_at_the_next_wait(device, offset, error):
    good, bad, result = torch.full((3,), 7.0), torch.ones(3, device=device), torch.zeros(())
    fetch[(1,)](good.data_ptr() + 8, result)
    assert result.item() == 7
    fetch[(1,)](bad.data_ptr() + offset, result)
    with pytest.raises(RuntimeError, match=f"in fetch: .*{error}"):
        result.item()


@triton.jit
def transpose(source, target):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    tl.store(target + columns * 64 + rows, tl.load(source + rows * 64 + columns))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32], ids=str)
def test_a_tile_goes_through_shared_memory(dtype):
    source, target = torch.arange(64 * 64, dtype=dtype).view(64, 64), torch.zeros(64, 64, dtype=dtype)
    transpose[(1,)](source, target)
    assert torch.equal(target, source.T)


@triton.jit
def count(word):
    tl.atomic_add(word, 1)


def test_an_unknown_instruction_is_refused():
    with pytest.raises(RuntimeError, match="the simulator lacks the instruction atom"):
        count[(1,)](torch.zeros((), dtype=torch.int32))
