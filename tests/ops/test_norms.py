"""`get_norms`."""

import math

import pytest
import torch
from support import every_float, wide

from fusestep import get_norms

pytestmark = pytest.mark.gpu


@every_float
@pytest.mark.parametrize("order", [1, 2, 3, 0.5, math.inf])
def test_each_tensors_norm(dtype, order, ran):
    tensors = [torch.randn(shape, dtype=dtype) for shape in [(37,), (), (5, 6), (130, 9)]]
    tensors += [tensors[2].T, tensors[3][:, :2], tensors[2].to_sparse(), tensors[0]]
    expected = torch.stack([torch.linalg.vector_norm(wide(tensor), order) for tensor in tensors])
    torch.testing.assert_close(get_norms(tensors, order), expected.to(torch.promote_types(dtype, torch.float32)))
    assert ran == {"kernel norm": 7, "operations norm": 1}


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 1e4), (torch.float32, 1e20), (torch.float64, 1e200)])
def test_large_values_do_not_overflow(dtype, value):
    assert get_norms([torch.full((64,), value, dtype=dtype)]).item() == pytest.approx(8 * value)


@pytest.mark.parametrize("order", [2, 3, math.inf])
def test_empty_complex_and_non_finite_tensors(order):
    tensors = [torch.ones(0), torch.tensor([3 + 4j]), torch.tensor([1, math.nan]), torch.tensor([1, -math.inf])]
    torch.testing.assert_close(get_norms(tensors, order), torch.tensor([0, 5, math.nan, math.inf]), equal_nan=True)
    assert get_norms([]).shape == (0,)


def test_bad_input():
    with pytest.raises(RuntimeError, match="tensor 1 must be a tensor, but is NoneType"):
        get_norms([torch.ones(2), None])
    with pytest.raises(ValueError, match="norm_type must be positive"):
        get_norms([torch.ones(2)], 0)
