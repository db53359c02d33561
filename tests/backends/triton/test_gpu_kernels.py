"""The Triton kernels: their bounds, their search for a block, and their bits beside the CPU's."""

import ctypes
import itertools
import math

import pytest
import simulator
import torch
from support import ADAMW, FLOATS, Trio, bits, every_case, every_float, parameters, snapshot, with_grad

import fusestep
from fusestep import _native
from fusestep._backends.triton import jit
from fusestep._backends.triton.emitter import TILE
from fusestep._backends.triton.table import BLOCK
from fusestep._compiler.ir import Op
from fusestep._native import devices
from fusestep._runtime import device_support, kernel_check
from fusestep._torch_internals import layout

SPECIAL = [0.0, -0.0, 1e-42, 1e-22, 6e-8, 65504.0, 1e19]


def trained(case, dtype, **extras):
    generator = torch.Generator("cpu").manual_seed(0)

    def values():
        noise = torch.randn(TILE + 50, generator=generator, dtype=torch.float64, device="cpu")
        noise[: len(SPECIAL)] = noise.new_tensor(SPECIAL).clamp(max=torch.finfo(dtype).max ** 0.4)
        return noise.to(dtype).to(torch.get_default_device())

    param = values()
    optimizer = case.ours([param], **extras)
    for _ in range(3):
        param.grad = values()
        optimizer.step(**({"grad_norm": 3.0} if extras else {}))
    return optimizer


@every_case
@every_float
def test_bits_are_the_cpus(case, dtype, on_the_cpu, ran):
    # Powers, exp and log come from another library, which may differ in float64's last bit.
    is_same = dtype is not torch.float64 or not {Op.POW, Op.EXP, Op.LOG} & {node.op for node in case.graph().nodes}
    extras = {"max_grad_norm": 1.0} if dtype is torch.bfloat16 else {}
    ours = trained(case, dtype, **extras)
    with on_the_cpu():
        reference = trained(case, dtype, **extras)
    if is_same:
        assert snapshot(ours) == snapshot(reference)
    found, expected = (optimizer.param_groups[0]["params"][0].cpu() for optimizer in (ours, reference))
    torch.testing.assert_close(found, expected, rtol=1e-13, atol=1e-14)
    assert ran == {"kernel": 3, "cpu kernel": 3}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_and_every_tie_converts_as_in_pytorch(dtype, ran):
    everything = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ties = ((everything[1:].double() + everything[:-1].double()) / 2).float()
    neighbours = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 1)]
    for source, target in ((everything, torch.float32), (torch.cat([ties, *neighbours]), dtype)):
        param = torch.zeros_like(source, dtype=target, requires_grad=True)
        param.grad_dtype = source.dtype
        param.grad = source
        fusestep.optim.SGD([param], lr=1, maximize=True, precision=None).step()
        torch.testing.assert_close(param, source.to(target), rtol=0, atol=0, equal_nan=True)
    assert ran == {"kernel": 2}


def embedded(values):
    """A buffer of sentinels, and in it copies of the start of `values`, aligned and not."""
    places = [(length, shift) for length in (1, TILE - 1, TILE, len(values)) for shift in (0, 1)] + [
        (TILE, 2),
        (TILE, 4),
    ]
    buffer = torch.full((len(places), 2 * TILE), 7.0, dtype=values.dtype)
    views = [row[16 + shift :][:length] for row, (length, shift) in zip(buffer, places, strict=True)]
    for view in views:
        view.copy_(values[: len(view)])
    return buffer, views


@every_float
@pytest.mark.parametrize("misplaced", ["param", "grad"])
def test_a_step_at_any_length_and_alignment(dtype, misplaced, ran):
    (whole,) = parameters(2 * TILE - 100, dtype=dtype)
    buffer, params = embedded(whole.detach())
    for param, grad in zip(params, embedded(whole.grad)[1], strict=True):
        param.grad = grad.clone() if misplaced == "param" else grad
    separate = params if misplaced == "param" else [with_grad(param.grad).detach() for param in params]
    for param, own in zip(params, separate, strict=True):
        own.copy_(param).grad = param.grad
    ADAMW.ours([whole, *separate]).step()
    assert all(bits(own) == bits(whole[: len(own)]) for own in separate)
    assert misplaced == "grad" or torch.equal(buffer, embedded(whole.detach())[0])
    assert ran == {"kernel": 1 + len(params)}


@pytest.fixture(params=[True, False], ids=["fast float64", "slow float64"])
def any_chip(request, monkeypatch):
    """Both ways to sum a norm, each with its own check."""
    monkeypatch.setattr(jit, "has_fast_float64", lambda device: request.param)
    monkeypatch.setattr(kernel_check, "_norm_failures", {})


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [0.0, 1e-39, 1e-25, 1e-11, 1e-9, 1e18, 1e37, math.inf, math.nan])
def test_a_norm_over_all_of_float32s_range(scale, dtype, order, any_chip, ran):
    values = (torch.randn(3 * TILE) * scale).to(dtype)
    exact = torch.linalg.vector_norm(values.double(), order).item()
    norm = fusestep.get_total_norm(values, order, dtype=torch.float64).item()
    assert norm == pytest.approx(exact, rel=1e-14, abs=0, nan_ok=True)
    assert ran == {"kernel norm": 1}


def test_equal_elements_do_not_add_up_their_roundings(any_chip):
    """Blocks are summed in float64, so the error of one full block is that of any number of them."""
    for value in torch.rand(4).tolist():
        norm = fusestep.get_total_norm(torch.full((BLOCK,), value), dtype=torch.float64).item()
        assert norm == pytest.approx(value * math.sqrt(BLOCK), rel=1e-13, abs=0)


@every_float
@pytest.mark.parametrize("order", [2, 3, math.inf])
def test_a_norm_at_any_length_and_alignment(dtype, order, any_chip):
    values, by_length = torch.randn(2 * TILE - 100, dtype=dtype), {}
    for view in embedded(values)[1]:
        norm = fusestep.get_total_norm(view, order, dtype=torch.float64).item()
        assert by_length.setdefault(len(view), norm) == norm
        assert norm == pytest.approx(torch.linalg.vector_norm(view.double(), order).item(), rel=1e-14, abs=0)


def test_reductions_in_any_order_of_axes_and_at_any_alignment(ran):
    def function(x):
        return (x - x.sum((0, 2), keepdim=True)) * x.amax(1, keepdim=True) / x.norm()

    shape, values = (7, 5, 2 * TILE // 35 + 3), torch.randn(3 * TILE)
    aligned = [
        values[: math.prod(shape)].clone().view(shape).permute(order) for order in itertools.permutations(range(3))
    ]
    shifted = [torch.empty_like(values).as_strided(x.shape, x.stride(), 1).copy_(x) for x in aligned]
    expected = [function(x.double()).float() for x in aligned]
    fusestep.foreach(function)(aligned + shifted)
    torch.testing.assert_close(aligned, expected)
    assert all(map(torch.equal, aligned, shifted))
    assert ran == {"kernel": 12}


def test_each_block_finds_its_tensor(ran):
    sizes = [3, 2 * BLOCK + 1, 0, 0, BLOCK, 5, BLOCK + 1, 3 * BLOCK - 1, 1, 0]
    Trio(ADAMW, parameters(*sizes), max_grad_norm=1.0).step()
    assert ran == {"kernel": len(sizes), "kernel norm": len(sizes)}


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_a_norm_of_more_blocks_than_a_tile_holds(dtype):
    tensors = list(torch.randn(TILE + 9, 1, dtype=dtype))
    exact = torch.cat(tensors).double().norm().item()
    assert fusestep.get_total_norm(tensors, dtype=torch.float64).item() == pytest.approx(exact, rel=1e-14, abs=0)


def test_offsets_have_64_bits(monkeypatch, request, ran):
    count = 2**31 + 2 * BLOCK + TILE + 37
    param = torch.empty(count, dtype=torch.bfloat16)
    param.grad = torch.empty_like(param)
    param[-2 * TILE :], param.grad[-2 * TILE :] = 3, 1
    fusestep.optim.SGD(parameters(1, dtype=torch.bfloat16), lr=1).step()  # has the kernel checked
    ran.clear()
    if simulator.CHIP:  # it has time for the last two programs only
        torch.cuda.synchronize()
        simulator.native.run_last_blocks_only(2)
        request.addfinalizer(lambda: simulator.native.run_last_blocks_only(0))
    elif devices.EMULATED:  # and so has the interpreter
        from triton.runtime.interpreter import interpreter_builder as builder

        run, blocks = jit.run, -(-count // BLOCK)

        def run_the_last(launches, device):
            run(launches[:1], device)
            monkeypatch.setattr(
                builder, "set_grid_idx", lambda x, *_: setattr(builder, "grid_idx", (blocks - 1 - x, 0, 0))
            )
            run([launches[1]._replace(programs=2)], device)

        monkeypatch.setattr(jit, "run", run_the_last)
    fusestep.optim.SGD([param], lr=1).step()
    assert param[-2 * TILE :].eq(2).all()
    assert ran == {"kernel": 1}


@pytest.fixture
def three_devices(monkeypatch):
    """Gives three parameters: on the first GPU, on the host, and on the last GPU.

    Without GPUs, the C extension is told that a tensor's device goes by its count of dimensions.
    """
    if not devices.EMULATED:
        places = ["cuda:0", "cpu", f"cuda:{torch.cuda.device_count() - 1}"]
        yield [with_grad(torch.randn(20, device=place)) for place in places]
        return
    library = layout.library()

    @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int32))
    def device_index(handle, index):
        dim = ctypes.c_int64()
        library.aoti_torch_get_dim(ctypes.c_void_p(handle), ctypes.byref(dim))
        index[0] = {1: -1, 2: -2, 3: 0}[dim.value] if dim.value else -1
        return 0

    library.aoti_torch_get_device_index = device_index
    with monkeypatch.context() as patch:
        patch.setattr(layout, "library", lambda: library)
        patch.setattr(devices, "device_at", lambda number: torch.device("cpu"))
        patch.setattr(device_support, "_probe", lambda number: None)
        _native._connect()
        yield parameters(20, (4, 5), (2, 2, 5))
    _native._connect()


@pytest.mark.parametrize("chosen", [[0, 1, 2], [1, 2], [2, 0]], ids=str)
def test_devices_share_an_optimizer_and_a_norm(chosen, three_devices, ran):
    if 1 in chosen:
        pytest.importorskip("llvmlite")
    params = [three_devices[index] for index in chosen]
    starts, grads = (
        [tensor.detach().cpu().clone() for tensor in tensors] for tensors in (params, [p.grad for p in params])
    )
    norm = torch.cat([grad.flatten() for grad in grads]).norm()
    optimizer = fusestep.optim.SGD(params, lr=1, momentum=0.9, dampening=0.5, max_grad_norm=1, nonfinite="skip")
    params[-1].grad.fill_(math.nan)
    optimizer.step()
    assert optimizer.step_skipped
    params[-1].grad.copy_(grads[-1])
    optimizer.step()
    torch.testing.assert_close([p.cpu() for p in params], [s - g / norm for s, g in zip(starts, grads, strict=True)])
    torch.testing.assert_close(fusestep.clip_grad_norm_(params, 1).cpu(), norm)
    torch.testing.assert_close([param.grad.cpu() for param in params], [grad / norm for grad in grads])
    assert ran["kernel"]
    assert bool(ran["cpu kernel"]) == (1 in chosen)
