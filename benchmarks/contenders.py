"""The calls that are timed, for either library."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from benchmarks import handwritten
from benchmarks.measuring import Call
from benchmarks.workloads import A_GROUP_EACH, Shapes, shapes_of

OPTIMIZERS: dict[str, dict[str, Any]] = {"SGD": {"momentum": 0.9}, "Adagrad": {}, "AdamW": {}}
UNFUSED = ("RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop", "Lion")  # in PyTorch
PYTORCH_PATHS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
OPERATIONS_PATHS = {"loop": {"foreach": False}, "foreach": {"fused": False}}


@cache
def _noise() -> torch.Tensor:
    return torch.randn(2**26, generator=torch.Generator().manual_seed(0))


def parameters(shapes: Shapes, dtype: torch.dtype, device: str = "cpu") -> list[torch.Tensor]:
    """The same values each time. Copying them is much faster than drawing them."""
    params = []
    for index, shape in enumerate(shapes):
        starts = (index * 2 + side for side in (0, 1))
        param, grad = (
            _noise()[start:][: math.prod(shape)].view(shape).to(device, dtype, copy=True) for start in starts
        )
        param.requires_grad_().grad = grad
        params.append(param)
    return params


def optimizer(
    optim: Any, name: str, workload: str, dtype: torch.dtype, device: str = "cpu", lr: float = 1e-3, **options: Any
) -> torch.optim.Optimizer:
    params: list[Any] = parameters(shapes_of(workload), dtype, device)
    if workload == A_GROUP_EACH:
        params = [{"params": [param], "lr": lr * 0.999**index} for index, param in enumerate(params)]
    return getattr(optim, name)(params, lr=lr, **OPTIMIZERS.get(name, {}), **options)


def peers_of(name: str) -> Any:
    """The module that has an optimizer without fusestep."""
    return torch.optim if hasattr(torch.optim, name) else handwritten


def params_of(opt: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in opt.param_groups for param in group["params"]]


def stepper(optim: Any, name: str, workload: str, dtype: torch.dtype, **options: Any) -> Call:
    return optimizer(optim, name, workload, dtype, **options).step


def in_turn(*calls: Call) -> Call:
    return lambda: [call() for call in calls]


def under_scaler(kind: type[torch.amp.GradScaler], opt: torch.optim.Optimizer, clip: Call | None = None) -> Call:
    # No backward() renews the gradients, so a real scale would soon divide them down to denormals. Any scale costs
    # both sides the same work.
    scaler = kind("cpu", init_scale=1.00001, growth_interval=2**30)
    scaler.scale(torch.ones(()))
    before = [lambda: scaler.unscale_(opt), clip] if clip else []
    return in_turn(*before, lambda: scaler.step(opt), scaler.update)


def clipper(clip: Callable[..., Any], params: list[torch.Tensor], **path: bool) -> Call:
    limit = 1.0

    def call() -> None:
        nonlocal limit
        limit *= 0.9999  # under a fixed limit, only the first call would have anything to clip
        clip(params, limit, **path)

    return call


def sparse_gradients(rows: int, touched: int, steps: int, dtype: torch.dtype) -> list[torch.Tensor]:
    table = torch.zeros(rows, 64, dtype=dtype, requires_grad=True)
    lookups = (torch.nn.functional.embedding(torch.randint(rows, (touched,)), table, sparse=True) for _ in range(steps))
    return [torch.autograd.grad(found, table, torch.randn_like(found))[0] for found in lookups]


def sparse_run(opt: torch.optim.Optimizer, grads: list[torch.Tensor]) -> Call:
    (param,) = opt.param_groups[0]["params"]

    def call() -> None:
        opt.state[param].pop("momentum_buffer", None)  # PyTorch's would otherwise grow for as long as this is timed
        for param.grad in grads:
            opt.step()

    return call
