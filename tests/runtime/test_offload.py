"""The parts of offload that need no GPU. backends/triton/test_offloading.py has the others."""

from itertools import pairwise

import pytest
import torch

import fusestep
from fusestep import optim
from fusestep._runtime.offload import pinned


def test_parameters_on_the_host_just_step(ran):
    optimizer = optim.SGD([param := torch.zeros(4, requires_grad=True)], 1.0, max_grad_norm=1.0, offload=True)
    with fusestep.offload_gradients(optimizer):
        param.sum().backward()
    optimizer.step()
    torch.testing.assert_close((param, param.grad), (torch.full((4,), -0.5), torch.ones(4)))
    assert ran.updates() == {"kernel": 1}
    assert optimizer.offload and "offload: True" in repr(optimizer)


def test_bad_arguments():
    params = [torch.ones(1, requires_grad=True)]
    with pytest.raises(TypeError, match="offload must be True or False, but is 'cpu'"):
        optim.AdamW(params, offload="cpu")
    for optimizer in (optim.AdamW(params), torch.optim.AdamW(params)):
        with pytest.raises(RuntimeError, match="offload=True"), fusestep.offload_gradients(optimizer):
            pass
    (wrapper := torch.optim.SGD(params)).inner = optim.SGD(params, offload=True)
    with pytest.raises(RuntimeError, match="SGD wraps another optimizer"), fusestep.offload_gradients(wrapper):
        pass
    with pytest.raises(TypeError, match=r"must be a torch\.optim\.Optimizer"), fusestep.offload_gradients(params):
        pass
    with (
        pytest.raises(RuntimeError, match="offload_gradients"),
        fusestep.step_in_backward(optim.SGD(params, offload=True)),
    ):
        pass


def test_slabs_are_powers_of_two_and_waste_little():
    shapes = [(50257, 24), *[(768, 72), (768, 24), (768, 96), (96, 768), (768,)] * 12] * 2
    outlines = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    outlines.append(torch.empty(2, 3, 4, 5, device="meta", memory_format=torch.channels_last))
    tensors = pinned.allocate(outlines, pins=False)
    assert [(x.shape, x.stride(), x.dtype) for x in tensors] == [(x.shape, x.stride(), x.dtype) for x in outlines]
    slabs = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
    assert all(size.bit_count() == 1 for size in slabs) and sum(slabs) < 1.05 * sum(x.nbytes for x in tensors)
    spans = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors)
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))
