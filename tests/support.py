"""The cases that every optimizer must pass, and the float64 reference. A new optimizer adds rows to `CASES`."""

import copy
import inspect
import re
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
from references import Adapter

import fusestep
from benchmarks.references import in_training
from fusestep import optim
from fusestep._backends import llvm as cpu
from fusestep._compiler.ir import Operand, Role
from fusestep._native import Path, devices
from fusestep._runtime.planning import plan_lists, plan_step, signature_of

DEVICE = torch.get_default_device().type
ON_GPU = DEVICE == "cuda" or devices.EMULATED


class Lion(torch.optim.Optimizer):
    """The paper's algorithm in plain operations, since PyTorch has none."""

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0, maximize=False, **flags):
        flags = {"foreach": None, "fused": None, "capturable": False, "differentiable": False} | flags
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize} | flags)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (beta1, beta2), lr = group["betas"], group["lr"]
            for param in (param for param in group["params"] if param.grad is not None):
                tensors = param, param.grad, self.state[param].setdefault("exp_avg", torch.zeros_like(param))
                x, g, m = map(torch.view_as_real, tensors) if param.is_complex() else tensors
                g = -g if group["maximize"] else g
                x -= lr * (torch.sign(beta1 * m + (1 - beta1) * g) + group["weight_decay"] * x)
                m.copy_(beta2 * m + (1 - beta2) * g)


class Case(NamedTuple):
    name: str
    options: dict

    @property
    def has_fused(self):
        return "fused" in inspect.signature(getattr(optim, self.name)).parameters

    def ours(self, params, **more):
        """Where PyTorch's constructor has no `fused`, the groups get it."""
        late = {"fused": more.pop("fused")} if "fused" in more and not self.has_fused else {}
        optimizer = getattr(optim, self.name)(params, **copy.deepcopy(self.options) | more)
        for group in (optimizer.defaults, *optimizer.param_groups):
            group.update(late | group)
        return in_training(optimizer)

    def theirs(self, params, **more):
        if any(self is case for case in PACKAGED):
            return Adapter(self.name, params, **copy.deepcopy(self.options) | more)
        kind = Lion if self.name == "Lion" else getattr(torch.optim, self.name)
        return kind(params, **copy.deepcopy(self.options) | (more or {"foreach": False}))

    def graph(self, shape=1):
        return graph_of(self.ours(parameters(shape)))

    def __str__(self):
        return "-".join([self.name, *self.options])


# PyTorch's default eps is zero in float16, where its own results would then be no yardstick.
CASES = [
    Case("SGD", {"lr": 0.1}),
    Case("SGD", {"lr": torch.tensor([0.125]), "weight_decay": 0.1, "maximize": True}),
    Case("SGD", {"lr": 0.1, "momentum": 0.9}),
    Case("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.5, "weight_decay": 0.1, "maximize": True}),
    Case("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    Case("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    Case("Adagrad", {"lr": 0.1, "eps": 0.01}),
    Case("Adagrad", {"lr": 0.1, "lr_decay": 0.3, "initial_accumulator_value": 0.5}),
    Case("Adagrad", {"lr": torch.tensor(0.125).double(), "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    Case("Adam", {"lr": 0.1, "eps": 0.01}),
    Case("Adam", {"lr": 0.1, "eps": 0.01, "betas": (0.0, 0.5), "amsgrad": True}),
    Case("Adam", {"lr": 0.1, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    Case("Adam", {"lr": 0.1, "eps": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    Case("AdamW", {"lr": 0.1, "eps": 0.01}),
    Case("AdamW", {"lr": 0.1, "eps": 0.01, "betas": (0.3, 0.6), "weight_decay": 0.3, "amsgrad": True}),
    Case("AdamW", {"eps": 0.01, "maximize": True, "betas": tuple(torch.tensor([0.75, 0.875]).double())}),
    Case("RMSprop", {"lr": 0.1, "eps": 0.01, "alpha": 0.7, "momentum": 0.5, "centered": True}),
    Case("RMSprop", {"eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    Case("Adadelta", {"eps": 0.01}),
    Case("Adadelta", {"lr": 0.5, "eps": 0.01, "rho": 0.5, "weight_decay": 0.1, "maximize": True}),
    Case("Adamax", {"lr": 0.1, "eps": 0.01}),
    Case("Adamax", {"lr": 0.1, "eps": 0.01, "betas": (0.3, 0.6), "weight_decay": 0.1, "maximize": True}),
    Case("NAdam", {"lr": 0.1, "eps": 0.01, "momentum_decay": 2.0}),
    Case("NAdam", {"lr": 0.1, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    Case("NAdam", {"lr": 0.1, "eps": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    Case("RAdam", {"lr": 0.1, "eps": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    Case("RAdam", {"lr": 0.1, "eps": 0.01, "betas": (0.9, 0.6), "weight_decay": 0.1, "maximize": True}),
    Case("ASGD", {"lr": 0.1, "lambd": 0.3, "t0": 1}),
    Case("ASGD", {"lr": 0.1, "alpha": 0.5, "weight_decay": 0.1, "maximize": True}),
    Case("Rprop", {"lr": 0.1, "step_sizes": (0.03, 0.15)}),
    Case("Rprop", {"etas": (0.25, 1.5), "maximize": True}),
    Case("Lion", {"lr": 0.1, "betas": (0.75, 0.5)}),
    Case("Lion", {"lr": 0.01, "weight_decay": 0.5, "maximize": True}),
]
TYPICAL = [CASES[index] for index in (3, 7, 10, 13, 16, 18, 20, 22, 25, 27, 29, 31)]
SGD, ADAGRAD, ADAM, ADAMW, RMSPROP, ADADELTA, ADAMAX, NADAM, RADAM, ASGD, RPROP, LION = TYPICAL

# Those that have reductions, or follow another package. references.py has their yardsticks.
PACKAGED = [
    Case("Adafactor", {"lr": 0.5, "weight_decay": 0.1}),
    Case("Lamb", {"lr": 0.1, "eps": 0.01, "max_grad_norm": None}),
    Case("Lars", {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1, "trust_coeff": 0.1}),
    Case("StableAdamW", {"lr": 0.1, "eps": 0.01, "betas": (0.8, 0.9)}),
    Case("Prodigy", {"d0": 0.01, "eps": 0.01, "weight_decay": 0.1}),
    Case("AdamWScheduleFree", {"lr": 0.1, "eps": 0.01, "weight_decay": 0.1, "warmup_steps": 3, "r": 0.5}),
    Case("AdEMAMix", {"lr": 0.1, "eps": 0.01, "betas": (0.8, 0.9, 0.95)}),
    Case("Adopt", {"lr": 0.1, "eps": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1, "decoupled": True}),
    Case("Adafactor", {"eps": (0.5, 1.0), "d": 1.2, "beta2_decay": -0.5, "maximize": True}),
    Case("Lamb", {"lr": 0.1, "max_grad_norm": None, "trust_clip": True, "caution": True, "grad_averaging": False}),
    Case("Lamb", {"max_grad_norm": None, "bias_correction": False, "decoupled_decay": True, "always_adapt": True}),
    Case("Lars", {"momentum": 0.5, "nesterov": True, "always_adapt": True, "trust_clip": True, "trust_coeff": 1.0}),
    Case("StableAdamW", {"lr": 0.1, "decouple_lr": True, "max_lr": 0.2, "weight_decay": 0.0009}),
    Case("Prodigy", {"d0": 0.1, "betas": (0, 0.9), "beta3": 0.5, "growth_rate": 1.1, "safeguard_warmup": True}),
    Case("Prodigy", {"d0": 0.1, "d_coef": 30.0, "use_bias_correction": True, "weight_decay": 0.1, "decouple": False}),
    Case("Adopt", {"lr": 0.1, "clip_exp": None, "eps": 0.1, "weight_decay": 0.1, "caution": True}),
]
PACKAGED_TYPICAL = PACKAGED[:8]
ADAFACTOR, LAMB, LARS, STABLE_ADAMW, PRODIGY, SCHEDULE_FREE, ADEMAMIX, ADOPT = PACKAGED_TYPICAL

PATHS = {"kernel": {}, "foreach": {"fused": False}, "loop": {"foreach": False}}
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

every_case = pytest.mark.parametrize("case", CASES, ids=str)
every_optimizer = pytest.mark.parametrize("case", TYPICAL, ids=lambda case: case.name)
# Enough where the rule does not matter: state from the gradient, state made early, and Adam's with and without decay.
some_optimizers = pytest.mark.parametrize("case", TYPICAL[:4], ids=lambda case: case.name)
every_path = pytest.mark.parametrize("path", PATHS)
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def parameters(*shapes, dtype=torch.float32):
    return randomise_grads([torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes])


def with_grad(grad):
    param = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device, requires_grad=True)
    param.grad = grad
    return param


def randomise_grads(params):
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def graph_of(optimizer):
    (entry, *_) = plan_step(optimizer._rule, optimizer.param_groups, optimizer.state, optimizer._step_options).entries()
    return entry.graph


def operands(count):
    return [Operand(Role.TENSOR, f"x{index}") for index in range(count)]


def plan_of(graph, lists, scalars=(), path=Path.KERNEL, **more):
    return plan_lists(signature_of(graph), lists, scalars, path, **more)


def forget_kernels():
    cpu.map_kernel_for.cache_clear()
    cpu._norm_kernel.cache_clear()
    cpu.sweeps.compile_for.cache_clear()


def started_scaler(kind=fusestep.GradScaler, scale=1024.0):
    scaler = kind(DEVICE, scale)
    scaler.scale(torch.ones(()))
    return scaler


def left_alone(warnings):
    """What the recorded warnings say that fusestep has not sped up."""
    return [found[1] for warning in warnings if (found := re.match("fusestep leaves (.*?) as", str(warning.message)))]


def off_kernels(route):
    """Where a parameter with a step count goes: beside GPU kernels, the count is on the device."""
    return "interpreter" if ON_GPU else route


def plain(tensor, dtype=None):
    """A dense, contiguous copy."""
    resolved = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return resolved.to(dtype or tensor.dtype).clone(memory_format=torch.contiguous_format)


def wide(tensor):
    return plain(tensor, torch.complex128 if tensor.is_complex() else torch.float64)


def bits(tensor):
    return plain(tensor).reshape(-1).view(torch.uint8).tolist()


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def snapshot(optimizer):
    """The bits of everything that a step may write, less state that has not started."""
    states = optimizer.__getstate__()["state"]
    return [
        (bits(param), {key: bits(value) for key, value in states.get(param, {}).items()})
        for param in params_of(optimizer)
    ]


def assert_accurate(triples):
    """Our largest error may be three times PyTorch's in the same dtype, plus a rounding of the largest value.

    Tensors are pooled, since on a single element PyTorch's error can be zero by luck.
    """
    assert all(ours.shape == exact.shape and ours.dtype == theirs.dtype for ours, theirs, exact in triples)
    dtype = triples[0][0].dtype
    ours, theirs, exact = (
        torch.cat([wide(t).cpu().flatten() for t in column]) for column in zip(*triples, strict=True)
    )
    if exact.numel():
        roundings = 16 if dtype == exact.dtype else 1  # in float64, PyTorch's own error cannot be seen
        slack = roundings * torch.finfo(dtype).eps * exact.abs().max()
        assert (ours - exact).abs().max() <= 3 * (theirs - exact).abs().max() + slack


@contextmanager
def scalar_state_in(dtype):
    """PyTorch makes scalar state in the default dtype. In float32, NAdam's and ASGD's would mar a float64 reference."""
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


class Trio:
    """Ours with PyTorch's rounding, beside PyTorch's loop on contiguous copies in the same dtype and in float64."""

    def __init__(self, case, params, groups=list, **options):
        self.params = list(params)
        self.copies = [[convert(param).requires_grad_() for param in params] for convert in (plain, wide)]
        self.ours = case.ours(groups(self.params), **{"precision": None} | options)
        self.peers = [case.theirs(groups(copies)) for copies in self.copies]
        self.has_scalars = case.name in ("NAdam", "ASGD")
        self.optimizers = [self.ours, *self.peers]

    def step(self):
        """Steps all three on our parameters' gradients, clipped alike, and compares weights and state."""
        has_wide = any(param.dtype.to_real() is torch.float64 for param in self.params)
        scalars = torch.float64 if has_wide and self.has_scalars else torch.float32
        for copies, peer in zip(self.copies, self.peers, strict=True):
            for param, twin in zip(self.params, copies, strict=True):
                twin.grad = None if param.grad is None else plain(param.grad, twin.dtype)
            if self.ours.max_grad_norm is not None:
                norm = torch.nn.utils.clip_grad_norm_(copies, self.ours.max_grad_norm, self.ours.norm_type)
            with scalar_state_in(torch.float64 if peer is self.peers[1] else scalars):
                peer.step()
        grads = [bits(param.grad) for param in self.params if param.grad is not None]
        with scalar_state_in(scalars):
            self.ours.step()
        assert grads == [bits(param.grad) for param in self.params if param.grad is not None]
        if self.ours.max_grad_norm is not None:
            eps = torch.finfo(self.ours.grad_norm.dtype).eps
            assert self.ours.grad_norm.item() == pytest.approx(norm.item(), rel=max(eps, 1e-13), abs=0)
        pools = defaultdict(list)
        for twins in zip(self.params, *self.copies, strict=True):
            pools["param", twins[0].dtype].append(twins)
            states = [optimizer.state.get(twin, {}) for optimizer, twin in zip(self.optimizers, twins, strict=True)]
            is_adapted = isinstance(self.peers[0], Adapter)  # which leaves out empty tensors, and some count in groups
            assert states[0].keys() == states[1].keys() or (is_adapted and states[0].keys() > states[1].keys())
            for key in states[1]:
                pools[key, twins[0].dtype].append([state[key] for state in states])
        for pool in pools.values():
            assert_accurate(pool)

    def train(self, steps=3):
        for _ in range(steps):
            randomise_grads(self.params)
            self.step()
