import math

import pytest
import torch
from support import DEVICE, FLOATS, bits, every_float, parameters, wide, with_grad

from fusestep import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

pytestmark = pytest.mark.gpu

either_path = pytest.mark.parametrize("foreach", [None, False], ids=["kernel", "loop"])
every_order = pytest.mark.parametrize("order", [2, 1, math.inf, 0.5, 3, 40, 0, -2, -math.inf])


def assert_clips_like_the_reference(params, max_norm, order=2.0, **options):
    twins = [with_grad(wide(param.grad)) for param in params]
    exact = torch.nn.utils.clip_grad_norm_(twins, max_norm, order, foreach=False)
    norm = clip_grad_norm_(params, max_norm, order, **options)
    assert norm.item() == pytest.approx(exact.item(), rel=max(torch.finfo(norm.dtype).eps, 1e-13), abs=0)
    for param, twin in zip(params, twins, strict=True):
        info = torch.finfo(param.dtype)
        rtol = max(2 * info.eps, 1e-13)
        torch.testing.assert_close(wide(param.grad), twin.grad, rtol=rtol, atol=info.tiny * info.eps)
    return norm


@either_path
@every_order
@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.complex128], ids=str)
def test_norm_and_result(foreach, order, dtype):
    norm = assert_clips_like_the_reference(parameters(37, (), (130, 70), dtype=dtype), 1e-2, order, foreach=foreach)
    assert norm.shape == ()
    assert norm.dtype == (torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32)


@pytest.mark.parametrize("foreach", [None, True, False])
@pytest.mark.parametrize("order", [2, 1, 3, math.inf])
def test_dtypes_may_mix(foreach, order, ran):
    params = [param for dtype in FLOATS for param in parameters(50, dtype=dtype)]
    assert assert_clips_like_the_reference(params, 0.5, order, foreach=foreach).dtype == torch.float64
    assert ran == ({"operations norm": 1, "loop": 4} if foreach is False else {"kernel norm": 4, "kernel": 4})


@pytest.mark.cpu
def test_devices_may_mix(ran):
    params = [with_grad(torch.empty(3, device="meta")), with_grad(torch.tensor([3.0, 4.0]))]
    assert get_total_norm([param.grad for param in params]).is_meta
    clip_grads_with_norm_(params, 1.0, torch.tensor(5.0))
    torch.testing.assert_close(params[1].grad, torch.tensor([0.6, 0.8]))
    assert ran == {"kernel norm": 1, "operations norm": 1, "kernel": 1, "foreach": 1}


@pytest.mark.cpu
def test_gradients_on_a_device_are_clipped_without_reading_the_norm(ran):
    params = [with_grad(torch.empty(3, device="meta", dtype=dtype)) for dtype in FLOATS]
    assert clip_grad_norm_(params, 1.0).is_meta
    clip_grad_value_(params, 1.0)
    assert ran == {"operations norm": 1, "foreach": 8}


def sparse(values, rows):
    return torch.sparse_coo_tensor([rows], values, (6, 2), check_invariants=True)


AWKWARD = {
    "sparse with repeats": lambda: sparse([[1.0, 2], [3, -4], [-5, 6]], [1, 4, 1]),
    "gaps": lambda: torch.randn(4, 8)[:, :3],
    "expanded": lambda: torch.full((3, 1), 2.0).expand(3, 7),
    "transposed": lambda: torch.randn(4, 8).T,
    "negative": lambda: torch._neg_view(torch.randn(9)),
    "negative float16": lambda: torch._neg_view(torch.randn(9).half()),
    "sparse and expanded": lambda: sparse(torch.ones(1).expand(2, 2), [0, 1]),
    "zero tensor": lambda: torch._efficientzerotensor(3, device=DEVICE),
    "conjugate": lambda: torch.randn(9, dtype=torch.complex64).conj(),
}


@either_path
@every_order
@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_gradients_beside_a_plain_one(foreach, order, kind):
    assert_clips_like_the_reference([with_grad(AWKWARD[kind]()), *parameters(20)], 1e-3, order, foreach=foreach)


@either_path
@pytest.mark.parametrize(
    ("dtype", "count", "value", "expected"),
    [
        (torch.float16, 64, 1e4, 8e4),
        (torch.float32, 4, 1e20, 2e20),
        (torch.float32, 4, 3e38, math.inf),  # only the returned float32 overflows
        (torch.float64, 4, 1e200, 2e200),
    ],
)
def test_large_gradients_are_clipped_not_zeroed(foreach, dtype, count, value, expected):
    param = with_grad(torch.full((count,), value, dtype=dtype))
    assert clip_grad_norm_(param, 8.0, foreach=foreach).item() == pytest.approx(expected)
    torch.testing.assert_close(param.grad, torch.full_like(param, 8 / count**0.5))


@either_path
def test_a_factor_too_small_for_float32(foreach):
    param = with_grad(torch.full((4,), 3e38))
    with pytest.raises(RuntimeError, match="non-finite"):  # the norm that it would return is
        clip_grad_norm_(param, 2e-8, error_if_nonfinite=True, foreach=foreach)
    clip_grad_norm_(param, 2e-8, foreach=foreach)
    assert param.grad.tolist() == pytest.approx([1e-8] * 4, rel=1e-6, abs=0)


@either_path
def test_the_norm_in_a_chosen_dtype(foreach):
    tensor = torch.full((4,), 3e38)
    assert get_total_norm(tensor, 2, True, foreach, torch.float64).item() == 2 * tensor[0].item()
    assert get_total_norm(tensor / 1e30, foreach=foreach, dtype=torch.float16) == math.inf
    assert get_total_norm([], dtype=torch.float64).dtype == torch.float64
    with pytest.raises(TypeError, match="dtype must be"):
        get_total_norm(tensor, dtype=torch.int64)


def test_a_norm_for_each_sample_under_vmap():
    samples = torch.randn(3, 5)
    torch.testing.assert_close(torch.vmap(get_total_norm)(samples), samples.norm(dim=1))


@either_path
@pytest.mark.parametrize(("dtype", "value", "order"), [(torch.float64, 1e-200, 2), (torch.float32, 1e-20, 20)])
def test_tiny_norms_do_not_underflow(foreach, dtype, value, order):
    norm = get_total_norm(torch.full((4,), value, dtype=dtype), order, foreach=foreach)
    assert norm.item() == pytest.approx(value * 4 ** (1 / order), rel=1e-6, abs=0)


@either_path
@pytest.mark.cpu
def test_a_long_sum_stays_accurate(foreach):
    value = torch.tensor(0.1).item()
    norm = get_total_norm(torch.full((50_000_000,), value), foreach=foreach)
    assert norm.item() == pytest.approx(value * 50_000_000**0.5, rel=1e-7)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.cpu
def test_norm_bits_do_not_depend_on_the_thread_count(order, threads, ran):
    tensors = [torch.randn(size, dtype=torch.float64) for size in (100_001, 5, 0, 8192, 70_000)]
    norms = set()
    for count in (1, 2, 3, 7):
        threads(count)
        norms.add(get_total_norm(tensors, order).item())
    assert len(norms) == 1
    assert ran == {"kernel norm": 20}


@either_path
@pytest.mark.parametrize("order", [2, math.inf])
@pytest.mark.parametrize("place", [0, 31, 99, 8200])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nonfinite_gradients(foreach, order, place, value):
    params = parameters(3, 8201, 0, 40)
    params[1].grad[place] = value
    before = [bits(param.grad) for param in params]
    with pytest.raises(RuntimeError, match=r"total norm of order .* is non-finite"):
        clip_grad_norm_(params, 1.0, order, True, foreach)
    assert [bits(param.grad) for param in params] == before
    assert clip_grad_norm_(params, 1.0, order, False, foreach).item() == pytest.approx(value, nan_ok=True)
    torch.testing.assert_close(params[0].grad.abs(), torch.full((3,), 1 / value), equal_nan=True)


@either_path
@pytest.mark.parametrize(
    "clip",
    [
        clip_grad_norm_,
        clip_grad_value_,
        lambda *args, foreach: clip_grads_with_norm_(*args, torch.tensor(9.0), foreach),
    ],
)
@pytest.mark.cpu
def test_nothing_is_written_when_nothing_needs_clipping(foreach, clip, ran):
    params = [*parameters(20), with_grad(torch.randn(4, 8)[:, :3])]
    versions = [param.grad._version for param in params]
    clip(params, 100.0, foreach=foreach)
    assert [param.grad._version for param in params] == versions
    assert all(name.endswith("norm") for name in ran)
    clip(params, 0.1, foreach=foreach)
    assert all(param.grad._version > version for param, version in zip(params, versions, strict=True))


@either_path
def test_a_parameter_listed_twice_counts_once(foreach):
    param = with_grad(torch.tensor([3.0, 4.0]))
    assert clip_grad_norm_([param, param], 1.0, foreach=foreach) == 5
    torch.testing.assert_close(param.grad, torch.tensor([0.6, 0.8]))


@either_path
def test_gradients_that_share_memory_are_scaled_once(foreach):
    base = torch.randn(100)
    first = base[:60]
    assert_clips_like_the_reference([with_grad(first), with_grad(first), with_grad(base[30:])], 1.0, foreach=foreach)


@either_path
@every_float
def test_clip_grad_value(foreach, dtype):
    param = with_grad(torch.tensor([-math.inf, -3, -0.25, 0, 1, math.nan] * 7, dtype=dtype))
    expected = param.grad.clamp(-0.3, 0.3)
    clip_grad_value_([torch.ones(1), param], 0.3, foreach)
    torch.testing.assert_close(param.grad, expected, rtol=0, atol=0, equal_nan=True)


@either_path
@pytest.mark.parametrize("kind", [kind for kind in AWKWARD if kind != "conjugate"])
def test_clip_grad_value_on_awkward_gradients(foreach, kind):
    param = with_grad(AWKWARD[kind]())
    expected = wide(param.grad).clamp(-0.5, 0.5)
    clip_grad_value_(param, 0.5, foreach)
    assert torch.equal(wide(param.grad), expected)


def test_the_two_halves_make_the_whole():
    params = parameters(20, 30)
    twins = [with_grad(param.grad.clone()) for param in params]
    norm = get_total_norm(tensors=(param.grad for param in params), norm_type="inf")
    clip_grads_with_norm_(parameters=iter(params), max_norm=torch.tensor(0.5), total_norm=norm)
    assert norm == clip_grad_norm_(parameters=twins, max_norm=0.5, norm_type="inf")
    assert [bits(param.grad) for param in params] == [bits(twin.grad) for twin in twins]


@either_path
@every_order
@pytest.mark.filterwarnings("error")
def test_no_gradients(foreach, order):
    for params in ([], [torch.ones(2)], parameters(0)):
        assert clip_grad_norm_(params, 1.0, order, foreach=foreach) == 0
        clip_grad_value_(params, 1.0, foreach)


@pytest.mark.parametrize("used_up", [iter([]), filter(None, []), (x for x in [])], ids=type)
def test_an_iterator_that_is_used_up_gets_a_warning(used_up):
    with pytest.warns(UserWarning, match="empty generator") as caught:
        assert clip_grad_norm_(used_up, 1.0) == 0
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda params: clip_grad_norm_(params, -1), ValueError, "max_norm must not be negative"),
        (lambda params: clip_grad_norm_(params, math.nan), ValueError, "max_norm must not be negative or NaN"),
        (lambda params: clip_grad_norm_(params, None), TypeError, "max_norm must be a number"),
        (lambda params: clip_grad_norm_(params, 1, "fro"), TypeError, "norm_type must be a number"),
        (lambda params: clip_grad_norm_([*params, "x"], 1), TypeError, "parameter 1 must be a tensor, but is str"),
        (lambda params: clip_grad_value_(params, -1), ValueError, "clip_value must not be negative"),
        (lambda params: clip_grad_value_(params + parameters(2, dtype=torch.cfloat), 0), RuntimeError, "complex"),
        (lambda params: clip_grads_with_norm_(params, 1, torch.ones(2)), ValueError, "total_norm must have one"),
        (lambda params: clip_grads_with_norm_(params, 1, -1.0), ValueError, "total_norm must not be neg"),
        (lambda params: get_total_norm([*params, torch.arange(3)]), RuntimeError, "tensor 1 has dtype torch.int64"),
    ],
)
def test_bad_input(call, error, message):
    params = parameters(20)
    before = bits(params[0].grad)
    with pytest.raises(error, match=message):
        call(params)
    assert bits(params[0].grad) == before
