"""The calls that are timed, for either library."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.measuring import Call
from benchmarks.workloads import WORKLOADS, Shapes

OPTIMIZERS: dict[str, dict[str, Any]] = {"SGD": {"momentum": 0.9}, "Adagrad": {}, "AdamW": {}}
UNFUSED = ("RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop", "Lion")  # in PyTorch
PYTORCH_PATHS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
OPERATIONS_PATHS = {"loop": {"foreach": False}, "foreach": {"fused": False}}


def parameters(shapes: Shapes, dtype: torch.dtype, device: str = "cpu") -> list[torch.Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    params = []
    for shape in shapes:
        param = torch.randn(shape, dtype=dtype, device=device, generator=generator, requires_grad=True)
        param.grad = torch.randn(shape, dtype=dtype, device=device, generator=generator)
        params.append(param)
    return params


def optimizer(
    optim: Any, name: str, workload: str, dtype: torch.dtype, device: str = "cpu", **options: Any
) -> torch.optim.Optimizer:
    return getattr(optim, name)(
        parameters(WORKLOADS[workload], dtype, device), lr=1e-3, **OPTIMIZERS.get(name, {}), **options
    )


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
