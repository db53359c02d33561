"""Tensors that are not simply contiguous, separate and alike: the result is right, and only they pay."""

import pytest
import torch
from support import ADAM, DEVICE, ON_GPU, PATHS, Trio, bits, every_path, off_kernels, parameters, plain, some_optimizers
from torch.testing._internal.two_tensor import TwoTensor

from fusestep import optim

pytestmark = pytest.mark.gpu


class Subclass(torch.Tensor):
    pass


def dense():
    return torch.randn(2, 3, 4, 5)


def channels_last():
    return dense().contiguous(memory_format=torch.channels_last)


def transposed():
    return torch.randn(5, 4, 3, 2).permute(3, 2, 1, 0)


def complex_():
    return torch.randn(9, dtype=torch.complex64)


# A parameter, its gradient, and where the pair goes when kernels are asked for.
PAIRS = {
    "both channels_last": (channels_last, channels_last, "kernel"),
    "both transposed": (transposed, transposed, "kernel"),
    "odd strides of size 1": (lambda: torch.randn(9).as_strided((1, 9), (3, 1)), lambda: torch.randn(1, 9), "kernel"),
    "channels_last parameter": (channels_last, dense, "foreach"),
    "channels_last gradient": (dense, channels_last, "foreach"),
    "transposed square gradient": (lambda: torch.randn(6, 6), lambda: torch.randn(6, 6).T, "foreach"),
    "gaps in both": (lambda: torch.randn(4, 8)[:, :3], lambda: torch.randn(4, 8)[:, :3], "foreach"),
    "expanded gradient": (lambda: torch.randn(50), lambda: torch.randn(1).expand(50), "foreach"),
    "conjugate gradient": (complex_, lambda: complex_().conj(), "foreach"),
    "conjugate parameter": (lambda: complex_().conj(), complex_, "foreach"),
    "negative gradient": (dense, lambda: torch._neg_view(dense()), "loop"),
    "negative parameter": (lambda: torch._neg_view(dense()), dense, "loop"),
    "negative float16": (lambda: torch._neg_view(dense().half()), lambda: torch._neg_view(dense().half()), "loop"),
    "negative complex": (lambda: torch._neg_view(complex_()), complex_, "loop"),
    "zero tensor gradient": (dense, lambda: torch._efficientzerotensor(2, 3, 4, 5, device=DEVICE), "foreach"),
}
if not ON_GPU:  # where its step count lies would depend on whether the GPU is real
    PAIRS["subclass"] = (lambda: dense().as_subclass(Subclass), dense, "loop")


@some_optimizers
@every_path
@pytest.mark.parametrize("pair", PAIRS)
def test_elements_pair_by_index(case, path, pair, ran):
    make_param, make_grad, route = PAIRS[pair]
    trio = Trio(case, [make_param(), *parameters(20)], **PATHS[path])
    for _ in range(3):
        trio.params[0].grad = make_grad()
        trio.step()
    route = route if path == "kernel" or route == "loop" else path
    if route != "kernel" and "step" in trio.ours.state[trio.params[0]]:
        route = off_kernels(route)
    assert ran == ({path: 6} if route == path else {path: 3, route: 3})


@some_optimizers
@every_path
def test_a_slice_leaves_the_rest_of_its_base_alone(case, path):
    base = torch.randn(4, 8)
    rest = bits(base[:, 3:])
    Trio(case, [base[:, :3]], **PATHS[path]).train()
    assert bits(base[:, 3:]) == rest


def test_a_16_bit_tensor_off_the_kernel_is_still_computed_in_float32(ran):
    param = torch.ones(4, 8, dtype=torch.float16)[:, :3]
    param.grad = torch.zeros_like(param)
    optim.Adam([param]).step()  # its eps is zero in float16, which would give 0/0
    assert param.eq(1).all()
    assert ran == {off_kernels("foreach"): 1}


@some_optimizers
@every_path
def test_a_gradient_may_be_wider_than_its_parameter(case, path, ran):
    param = torch.randn(50, dtype=torch.bfloat16, requires_grad=True)
    single = plain(param, torch.float32)
    param.grad_dtype = torch.float32
    param.grad = single.grad = torch.randn(50)
    case.ours([param], precision=None, **PATHS[path]).step()
    case.theirs([single]).step()
    assert param.dtype == torch.bfloat16
    torch.testing.assert_close(param.float(), single, rtol=2**-8, atol=1e-6)
    assert ran == {path: 1}


@every_path
def test_a_momentum_buffer_is_as_wide_as_its_gradient(path):
    param = torch.zeros(3, dtype=torch.float16, requires_grad=True)
    param.grad_dtype = torch.float32
    param.grad = torch.full((3,), 1e5)
    optimizer = optim.SGD([param], lr=1e-5, momentum=0.5, **PATHS[path])
    optimizer.step()
    optimizer.step()
    assert optimizer.state[param]["momentum_buffer"].tolist() == [1.5e5] * 3
    assert param.tolist() == [-2.5] * 3


@some_optimizers
@every_path
def test_a_gradient_that_overlaps_its_parameter_is_read_before_any_write(case, path, ran):
    base = torch.randn(101, dtype=torch.float64)
    param, twin = base[1:], base[1:].clone()
    param.grad, twin.grad = base[:100], base[:100].clone()
    case.ours([param, *parameters(3)], **PATHS[path]).step()
    case.theirs([twin]).step()
    torch.testing.assert_close(param, twin, rtol=1e-12, atol=1e-12)
    assert ran == {"interpreter": 1, path: 1}


@every_path
def test_state_may_be_narrower_than_its_parameter(path, ran):
    (param,) = parameters(50)
    twin = plain(param)
    twin.grad = param.grad
    optimizer, peer = optim.Adam([param], **PATHS[path]), torch.optim.Adam([twin])
    moments = {key: torch.zeros(50, dtype=torch.bfloat16) for key in ("exp_avg", "exp_avg_sq")}
    optimizer.state[param] = {"step": torch.tensor(0.0), **moments}
    optimizer.step()
    peer.step()
    torch.testing.assert_close(param, twin)
    for key, moment in moments.items():
        torch.testing.assert_close(moment, peer.state[twin][key].bfloat16())
    assert ran == {path: 1}


@some_optimizers
@every_path
@pytest.mark.parametrize("bystanders", [1, 100])  # few spans and many are sorted differently
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameters_over_the_same_memory_step_one_after_the_other(case, path, bystanders, ran):
    results = []
    for make in (lambda groups: case.ours(groups, **PATHS[path]), case.theirs):
        torch.manual_seed(0)
        base, twice = torch.randn(100, dtype=torch.float64), torch.randn(30, dtype=torch.float64)
        first, second = [base[:60], twice, twice], [base[59:], *parameters(*[3] * bystanders)]
        optimizer = make([{"params": first}, {"params": second, "weight_decay": 0.7}])
        for _ in range(3):
            for param in first + second:
                param.grad = torch.randn_like(param)
            optimizer.step()
        results.append([base, twice])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)
    assert ran == {path: 3 * (4 + bystanders)}


@some_optimizers
def test_neighbouring_views_and_a_shared_gradient_stay_on_the_kernel(case, ran):
    trio = Trio(case, torch.randn(3, 10).unbind())
    shared = torch.randn(10)
    for param in trio.params:
        param.grad = shared
    trio.step()
    assert ran == {"kernel": 3}


@some_optimizers
@every_path
def test_replaced_data_and_state_are_used(case, path):
    trio = Trio(case, parameters(20, 20), **PATHS[path])
    trio.train(1)
    old, fresh = trio.params[0].data, torch.rand(50)
    old_bits = bits(old)
    for optimizer in trio.optimizers:
        param = optimizer.param_groups[0]["params"][0]
        param.data, param.grad = plain(fresh, param.dtype), None
        state = optimizer.state.pop(param)
        optimizer.state[param] = {k: v if k == "step" else plain(fresh, param.dtype) for k, v in state.items()}
    trio.train(2)
    assert bits(old) == old_bits


@every_path
def test_steps_in_and_out_of_inference_mode(path, ran):
    trio = Trio(ADAM, parameters(20), **PATHS[path])
    inner = trio.ours.step
    trio.ours.step = torch.inference_mode()(inner)
    trio.train(2)
    trio.ours.step = inner
    trio.train(1)
    assert ran == {path: 3}


def test_a_lazy_clone_does_not_write_through_to_its_source(ran):
    source = torch.ones(50)
    param = torch._lazy_clone(source)
    param.grad = torch.ones(50)
    optim.SGD([param], lr=1).step()
    assert source.eq(1).all()
    assert param.eq(0).all()
    assert ran == {"kernel": 1}


@some_optimizers
def test_state_follows_a_parameter_that_changes_layout(case, ran):
    trio = Trio(case, [dense()])
    trio.train(1)
    trio.params[0].data = trio.params[0].contiguous(memory_format=torch.channels_last)
    trio.train(2)
    assert ran == {"kernel": 3}


@pytest.mark.cpu
def test_state_that_others_hold_keeps_its_memory(ran):
    param = dense()
    optimizer = optim.Adagrad([param])
    optimizer.share_memory()
    held = optimizer.state[param]["sum"]
    param.data = param.contiguous(memory_format=torch.channels_last)
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert held.eq(1).all()
    assert ran == {"foreach": 1}


@some_optimizers
@every_path
@pytest.mark.cpu
def test_a_wrapper_subclass_has_no_memory_of_its_own(case, path, ran):
    inner = parameters(20, 20)
    param = TwoTensor(*(tensor.detach().clone() for tensor in inner))
    param.grad = TwoTensor(*(tensor.grad for tensor in inner))
    ours, theirs = case.ours([param], **PATHS[path]), case.theirs(inner)
    for _ in range(2):
        ours.step()
        theirs.step()
    torch.testing.assert_close([param.a, param.b], inner)
    assert ran == {"loop": 2}


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_keeps_one_state_when_its_layout_changes():
    results = []
    for module in (optim, torch.optim):
        param = torch.zeros(2, 3, 4, 5)
        optimizer = module.SGD([param, param], lr=0.1, momentum=0.9, foreach=None if module is optim else False)
        for layout in [torch.contiguous_format] * 2 + [torch.channels_last] * 2:
            param.data = param.contiguous(memory_format=layout)
            param.grad = torch.ones_like(param)
            optimizer.step()
        results.append(param)
    torch.testing.assert_close(*results)
