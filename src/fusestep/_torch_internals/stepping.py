"""Runs the step of one of PyTorch's optimizer classes, on tensors and state that are not its own."""

import inspect
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def step_as(
    kind: type[Optimizer], group: dict[str, Any], states: list[dict[str, Tensor]], scaling: dict[str, Tensor]
) -> None:
    """Steps one group of parameters that have these states, and runs no hook. `scaling` is what a scaler sets."""
    optimizer = object.__new__(kind)
    vars(optimizer).update(
        scaling,
        param_groups=[group],
        defaults=group,
        state=dict(zip(group["params"], states, strict=True)),
        # These would warn at each step of `capturable=True` outside a capture.
        _accelerator_graph_capture_health_check=bool,
        _cuda_graph_capture_health_check=bool,
    )
    with torch.no_grad():
        inspect.unwrap(kind.step)(optimizer)


@cache
def has_fused_step(kind: type[Optimizer], device_type: str) -> bool:
    """Returns whether the class has a fused operation for a type of device."""
    name = f"_fused_{kind.__name__.lower()}_"
    key = torch._C._dispatch_key_for_device(device_type)
    return hasattr(torch.ops.aten, name) and torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


@cache
def has_capturable_step(kind: type[Optimizer], device_type: str) -> bool:
    """Returns whether the class can keep its step counts and learning rate on a type of device."""
    supported = getattr(import_module(kind.__module__), "_get_capturable_supported_devices", None)
    return supported is not None and device_type in supported(supports_xla=False)
