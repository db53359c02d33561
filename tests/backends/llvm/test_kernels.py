"""The generated code: its bounds, its rounding and its instructions."""

import ctypes
import subprocess
import sys

import pytest
import torch
from support import ADAMW, PATHS, bits, every_float, operands, parameters, some_optimizers, with_grad

import fusestep
from fusestep._backends import llvm as cpu
from fusestep._backends.llvm import jit, map_kernel
from fusestep._compiler.frontend.tracer import Tracer

LENGTHS = range(3 * 32 + 2)  # a norm's vectors have 32 lanes
SENTINEL = 7.0


def embed(values, dtype):
    """A buffer of sentinels, and in it a copy of `values[:n]` for every length n and every misalignment."""
    per_line = map_kernel.VECTOR_BYTES // dtype.itemsize
    places = [(length, shift) for length in LENGTHS for shift in range(per_line)]
    buffer = torch.full((len(places), 192), SENTINEL, dtype=dtype)
    assert buffer.data_ptr() % map_kernel.VECTOR_BYTES == 0
    views = [row[per_line + shift :][:length] for row, (length, shift) in zip(buffer, places, strict=True)]
    for view in views:
        view.copy_(values[: len(view)])
    return buffer, views


@some_optimizers
@every_float
def test_step_at_every_length_and_misalignment(case, dtype, ran):
    (whole,) = parameters(LENGTHS[-1], dtype=dtype)
    reference = case.ours([whole], precision=None)  # random rounding would differ by parameter
    reference.step()
    state = reference.state[whole]
    sources = {"param": whole.detach(), "grad": whole.grad} | {k: v for k, v in state.items() if k != "step"}
    embedded = {key: embed(values, dtype) for key, values in sources.items()}
    params = embedded["param"][1]
    optimizer = case.ours(params, precision=None)
    for index, param in enumerate(params):
        param.grad = embedded["grad"][1][index]
        optimizer.state[param] = {k: v.clone() if k == "step" else embedded[k][1][index] for k, v in state.items()}
    reference.step()
    optimizer.step()
    for key, values in sources.items():
        assert torch.equal(embedded[key][0], embed(values, dtype)[0]), key
    assert ran == {"kernel": 2 + len(params)}


@every_float
@pytest.mark.parametrize(
    ("rewrite", "expected"),
    [
        (lambda params: fusestep.zero_grad(params, set_to_none=False), torch.zeros_like),
        (lambda params: fusestep.clip_grad_value_(params, 0.5), lambda x: x.clamp(-0.5, 0.5)),
        (lambda params: fusestep.clip_grads_with_norm_(params, 1e30, torch.tensor(4e30, dtype=float)), lambda x: x / 4),
    ],
    ids=["zero", "clamp", "scale"],
)
def test_rewrite_at_every_length_and_misalignment(rewrite, expected, dtype, ran):
    values = torch.randn(LENGTHS[-1], dtype=dtype)
    buffer, grads = embed(values, dtype)
    rewrite([with_grad(grad) for grad in grads])
    assert torch.equal(buffer, embed(expected(values), dtype)[0])
    assert ran["kernel"] == len(grads)


@every_float
@pytest.mark.parametrize("order", [1, 2, 3, torch.inf])
def test_norm_at_every_length_and_misalignment(order, dtype, ran):
    values = torch.randn(LENGTHS[-1], dtype=dtype)
    views = [view for view in embed(values, dtype)[1] if len(view)]
    by_length = {}
    for view in views:
        norm = fusestep.get_total_norm(view, order)
        assert by_length.setdefault(len(view), norm.item()) == norm.item()
    for length, found in by_length.items():
        exact = torch.linalg.vector_norm(values[:length].double(), order).item()
        assert found == pytest.approx(exact, rel=4 * torch.finfo(norm.dtype).eps, abs=0)
    assert ran == {"kernel norm": len(views)}


def test_memory_that_is_not_aligned_to_its_elements(ran):
    param = torch.frombuffer(bytearray(401), dtype=torch.float32, offset=1)
    param.grad = torch.ones(100)
    fusestep.optim.SGD([param], lr=0.5).step()
    assert param.tolist() == [-0.5] * 100
    assert ran == {"kernel": 1}


@pytest.mark.parametrize("path", PATHS)
def test_the_last_of_more_than_two_billion_elements_is_updated(path, ran):
    param = torch.empty(2**31 + 37, dtype=torch.bfloat16)
    param.grad = torch.empty_like(param)  # memory that is only read takes no room
    param[-40:], param.grad[-40:] = 3, 1
    fusestep.optim.SGD([param], lr=1, **PATHS[path]).step()
    assert param[-40:].eq(2).all()
    assert ran == {path: 1}


@some_optimizers
@every_float
def test_equal_elements_get_equal_bits(case, dtype, ran):
    """Only kernels promise it. On Windows, PyTorch's `add_` and `lerp_` round a tensor's last elements differently."""
    param = torch.full((37,), 0.7, dtype=dtype)
    optimizer = case.ours([param], precision=None)
    for value in (0.3, -1.1, 0.9):
        param.grad = torch.full_like(param, value)
        optimizer.step()
    assert len(set(param.tolist())) == 1
    assert param[0] != torch.tensor(0.7, dtype=dtype)
    assert set(ran.updates()) == {"kernel"}


def convert(source, dtype, target):
    tracer = Tracer()
    old, new = operands(2)
    module = map_kernel.build(tracer.graph([old, new], (), {new: tracer.load(old)}), [source.dtype, dtype], target)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3)
    result = torch.empty_like(source, dtype=dtype)
    pointers = (ctypes.c_void_p * 2)(source.data_ptr(), result.data_ptr())
    library = jit.load(module, "element_loop")
    signature(library["element_loop"])(pointers, None, 0, len(source), 0)
    return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("target", [jit.host(), jit.Target("x86_64", "", ())], ids=["host", "without F16C"])
def test_every_16_bit_value_and_every_tie_converts_as_in_pytorch(dtype, target):
    def assert_same(ours, theirs):
        assert torch.equal(ours.isnan(), theirs.isnan())
        assert bits(ours[~ours.isnan()]) == bits(theirs[~ours.isnan()])

    everything = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_same(convert(everything, torch.float32, target), everything.float())
    ties = ((everything[1:].double() + everything[:-1].double()) / 2).float()
    ties = torch.cat([ties, torch.tensor([65520.0, -65520.0])])
    neighbours = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 1)]
    noise = torch.randint(-(2**31), 2**31, (100_000,), dtype=torch.int32).view(torch.float32)
    inputs = torch.cat([everything.float(), ties, *neighbours, noise])
    assert_same(convert(inputs, dtype, target), inputs.to(dtype))


def test_new_numbers_compile_nothing(ran):
    optimizer = ADAMW.ours(parameters(5))
    optimizer.step()
    compiled = cpu.map_kernel_for.cache_info().misses
    for lr in (0, 0.3, torch.tensor(0.2)):
        optimizer.param_groups[0].update(lr=lr, betas=(0.0, 0.7), weight_decay=0.4)
        optimizer.step()
    assert cpu.map_kernel_for.cache_info().misses == compiled
    assert ran == {"kernel": 4}


def test_importing_compiles_nothing():
    code = """
import sys, fusestep
assert not {"triton", "torch._dynamo"} & sys.modules.keys()
assert not fusestep._backends.llvm.jit._linker.cache_info().currsize
"""
    subprocess.run([sys.executable, "-c", code], check=True)
