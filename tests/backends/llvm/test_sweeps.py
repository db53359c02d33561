"""Reductions in the CPU's kernels: every kind of loop, and what a schedule costs for unusual shapes."""

import itertools

import pytest
import torch
from support import forget_kernels, parameters, randomise_grads, wide

import fusestep
from fusestep import optim
from fusestep._backends import llvm as cpu
from fusestep._backends.llvm import program, sweeps
from fusestep._compiler.ir import Domain
from fusestep.optim import rules


def rows_and_columns(x):
    return x * x.sum(-1, True) + x.amax(-2, True) * x.norm(2, -2, True) + x.sum()


def test_runs_of_every_length(ran):
    """The sums of whole numbers are exact, so an element that is missed or counted twice shows."""
    xs = [torch.randint(-9, 10, (5, width)).float() for width in (0, 1, 2, 7, 8, 15, 16, *range(17, 54))]
    expected = [x * x.sum(1, True) + x.sum(0, True) + x.sum() for x in xs]
    fusestep.foreach(lambda x: x * x.sum(1, True) + x.sum(0, True) + x.sum())(xs)
    assert all(map(torch.equal, xs, expected))
    assert ran == {"kernel": len(xs)}


def test_dimensions_of_size_one_in_any_place_and_order(ran):
    shapes = list(itertools.product((1, 18), repeat=3))
    xs = [
        torch.randn(shape, dtype=torch.float64).permute(order) for shape in shapes for order in [(0, 1, 2), (2, 0, 1)]
    ]
    expected = [x * x.mean(-1, True) + x.amax(-2, True) - x.mean((0, 2), True) for x in xs]
    fusestep.foreach(lambda x: x * x.mean(-1, True) + x.amax(-2, True) - x.mean((0, 2), True))(xs)
    torch.testing.assert_close(xs, expected, rtol=1e-12, atol=1e-12)
    assert ran == {"kernel": len(xs)}


@pytest.mark.parametrize("shape", [(50, 1), (50, 3), (3, 50)], ids=str)
@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_a_norm_leaves_float32s_range_on_the_way(shape, size, ran):
    x = torch.randn(shape) * size
    expected = wide(x) / wide(x).norm(2, -1, True) + wide(x) / wide(x).norm()
    fusestep.foreach(lambda x: x / x.norm(2, -1, True) + x / x.norm())([x])
    torch.testing.assert_close(x, expected.float())
    assert ran == {"kernel": 1}


@pytest.mark.parametrize("shape", [(48, 40, 1, 1), (900, 1), (1, 900)], ids=str)
def test_rows_of_one_element_need_no_temporaries(shape, monkeypatch, ran):
    schedules, compile_ = [], sweeps.compile_for
    monkeypatch.setattr(program, "compile_for", lambda *args: schedules.append(compile_(*args)) or schedules[-1])
    monkeypatch.setattr(program, "_stages", program._stages.__wrapped__)
    (ours,) = parameters(shape)
    theirs = wide(ours).clone().requires_grad_()
    optimizers = optim.Adafactor([ours], eps=(1e-7, 1e-3)), torch.optim.Adafactor([theirs], eps=(1e-7, 1e-3))
    for _ in range(3):
        theirs.grad = wide(randomise_grads([ours])[0].grad)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs.float())
    assert ran == {"kernel": 3}

    long_axes = sum(1 << axis for axis, size in enumerate(reversed(shape)) if size > 1)
    every_sweep = schedules[-1].schedule.sweeps
    assert not any(int(temporary.domain) & long_axes for sweep in every_sweep for temporary in sweep.temporaries)
    assert sum(sweep.domain is Domain.ELEMENT for sweep in every_sweep) == (2 if len(shape) > 2 else 3)


@pytest.mark.parametrize("kind", [optim.Lamb, optim.Adafactor])
def test_new_sizes_compile_nothing_and_fill_no_cache(kind, ran):
    forget_kernels()
    kind(parameters((20, 30))).step()
    before = cpu.map_kernel_for.cache_info().misses, sweeps.compile_for.cache_info().misses
    shapes = [(300, 400), *itertools.product(range(2, 22), range(17, 37))]
    kind(parameters(*shapes)).step()
    assert (cpu.map_kernel_for.cache_info().misses, sweeps.compile_for.cache_info().misses) == before
    assert ran["kernel"] == 1 + len(shapes)


class Normalized(optim.Base):
    """Sums the rows and columns of its state, and uses those sums beside that state."""

    state_slots = {"mean": rules.PerElement()}

    @staticmethod
    def update_rule(param, grad, state):
        mean = state["mean"] = 0.5 * state["mean"] + grad
        return rows_and_columns(mean)


@pytest.mark.parametrize("shape", [(70, 67), (1500, 3), (301, 300), (9, 37, 23)], ids=str)
def test_rows_and_columns_beside_blocks_of_8_bit_state(shape, threads, ran):
    """Blocks cross from row to row. The state starts as zeros, which 8 bits hold exactly."""
    threads(2)
    param = torch.zeros(shape).requires_grad_()
    param.grad = torch.randint_like(param, -9, 10)
    optimizer = Normalized([param], state_bits=8)
    optimizer.step()
    assert any(x.itemsize == 1 for x in optimizer.state_dict()["state"][0].values())
    torch.testing.assert_close(param.detach(), rows_and_columns(wide(param.grad)).float(), rtol=1e-5, atol=1e-3)
    assert ran["kernel"] == 1
