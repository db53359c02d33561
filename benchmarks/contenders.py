"""Builds the contenders: fusestep's optimizers and their peers, on given parameters."""

import math
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import fusestep
from benchmarks import handwritten
from benchmarks.measuring import Call, seconds_of
from benchmarks.races import Contender, Makers, fill_with_noise
from benchmarks.references import in_training, reference
from benchmarks.workloads import Shapes
from fusestep.optim._newton_schulz import has_bfloat16

Kind = Callable[..., Any]  # takes parameters, and returns an optimizer
Builder = Callable[[list[Tensor]], Contender]

# Arguments other than the defaults, for both sides.
ARGUMENTS: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "Lars": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "StableAdamW": {"lr": 1e-3},
    "Prodigy": {"growth_rate": 1.002},  # on one gradient again and again, its rate would otherwise overflow
    "Muon": {"lr": 0.02, "weight_decay": 0.1, "nesterov": True, "adjust_lr_fn": "original"},
}
FUSED_IN_PYTORCH = "SGD", "Adagrad", "Adam", "AdamW"
LONGEST_EMULATED = 5.0  # seconds that a peer's step may spend on bfloat16 products without instructions for them


def parameters(shapes: Shapes, dtype: torch.dtype = torch.float32, device: str = "cpu") -> list[Tensor]:
    """Returns the same weights and gradients each time."""
    params = []
    for index, shape in enumerate(shapes):
        param = fill_with_noise(torch.empty(shape, dtype=dtype, device=device), 2 * index, 0.02)
        param.requires_grad_().grad = fill_with_noise(torch.empty_like(param), 2 * index + 1, 1.0)
        params.append(param)
    return params


def on_shapes(shapes: Shapes, builders: dict[str, Builder | None], device: str = "cpu") -> Makers:
    """Gives each contender parameters of its own, since some peers overwrite gradients."""

    def make(build: Builder) -> Contender:
        return build(parameters(shapes, device=device))

    return {label: build and partial(make, build) for label, build in builders.items()}


def stepping(kind: Kind) -> Builder:
    return lambda params: Contender(params, in_training(kind(params)).step)


def clipping_first(kind: Kind, **path: bool) -> Builder:
    """Clips as PyTorch's users do, and then steps."""
    return lambda params: Contender(params, in_turn(clip_of(params, **path), kind(params).step))


def clip_of(params: list[Tensor], **path: bool) -> Call:
    return partial(torch.nn.utils.clip_grad_norm_, params, 1.0, **path)


def clipping_alone(clip: Callable[..., Any], **path: bool) -> Builder:
    def build(params: list[Tensor]) -> Contender:
        limit = 1.0

        def call() -> None:
            nonlocal limit
            limit *= 0.9999  # under a fixed limit, only the first call would have anything to clip
            clip(params, limit, **path)

        return Contender(params, call)

    return build


def in_turn(*calls: Call) -> Call:
    return lambda: [call() for call in calls]


def ours(name: str, **options: Any) -> Kind:
    return partial(getattr(fusestep.optim, name), **ARGUMENTS.get(name, {}), **options)


def theirs(name: str, **options: Any) -> Kind:
    """Returns PyTorch's optimizer of a name, or else that of the package which fusestep's follows."""

    def make(params: Any) -> Any:
        kind = getattr(torch.optim, name, None) or getattr(handwritten, name, None) or reference(name)
        return kind(params, **ARGUMENTS.get(name, {}), **options)

    return make


def paths_of(name: str) -> dict[str, Kind]:
    """Returns a peer on each path that it has."""
    if name in ("Prodigy", "AdEMAMix"):
        return {"loop": theirs(name)}
    paths = {"loop": theirs(name, foreach=False), "foreach": theirs(name, foreach=True)}
    return paths | ({"fused": theirs(name, fused=True)} if name in FUSED_IN_PYTORCH else {})


def deepspeed_adamw(params: list[Tensor]) -> Any:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(params, weight_decay=0.01)


def bitsandbytes_optimizer(name: str, params: list[Tensor]) -> Any:
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # or it would look for kernels to download
    import bitsandbytes

    return getattr(bitsandbytes.optim, name)(params)


def torchao_optimizer(name: str, params: list[Tensor]) -> Any:
    import torchao.optim

    return getattr(torchao.optim, name)(params)


class _MuonInFloat32(torch.optim.Muon):
    """PyTorch's Muon without its cast to bfloat16, which is most of its time on a processor that emulates that."""

    def step(self) -> None:
        bfloat16, torch.bfloat16 = torch.bfloat16, torch.float32  # newer versions cast with to(torch.bfloat16)
        torch.Tensor.bfloat16 = torch.Tensor.float
        try:
            super().step()
        finally:
            torch.bfloat16 = bfloat16
            del torch.Tensor.bfloat16


def muon_peers(shapes: Shapes) -> dict[str, Kind | None]:
    """Returns the other Muons. Those that would take too long on these matrices are None."""

    def timm(params: list[Tensor]) -> Any:
        groups = [{"params": params, "use_muon": True}]
        return reference("Muon")(groups, ns_coefficients="original", **ARGUMENTS["Muon"])

    operations = sum(5 * min(shape) ** 2 * (4 * max(shape) + 2 * min(shape)) for shape in shapes)
    is_bearable = has_bfloat16(torch.device("cpu")) or operations / _bfloat16_rate() < LONGEST_EMULATED
    in_bfloat16 = {"PyTorch": theirs("Muon"), "timm": timm}
    in_float32 = {"PyTorch in float32": partial(_MuonInFloat32, **ARGUMENTS["Muon"])}
    return in_float32 | (in_bfloat16 if is_bearable else dict.fromkeys(in_bfloat16))


@cache
def _bfloat16_rate() -> float:
    """Returns the operations a second in a product of bfloat16 matrices."""
    matrix = torch.ones(384, 384, dtype=torch.bfloat16)
    return 2 * math.pow(len(matrix), 3) / min(seconds_of(lambda: matrix @ matrix) for _ in range(5))


def state_bytes(opt: torch.optim.Optimizer) -> float:
    """Returns the size of an optimizer's state, for each element of its parameters."""
    held = sum(value.nbytes for state in opt.state.values() for value in state.values() if torch.is_tensor(value))
    return held / sum(param.numel() for group in opt.param_groups for param in group["params"])
