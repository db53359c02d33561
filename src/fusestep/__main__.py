"""`python -m fusestep`: what is installed, and a short training run beside PyTorch on each device."""

import argparse
import platform
import statistics
import sys
import time
from typing import Any, NamedTuple

import llvmlite
import torch
from torch import Tensor, nn

import fusestep
from fusestep._backends.cpu import jit

STEPS = 30
# Of the distance that the weights moved. Rounding alone stays far below it; a wrong rule does not.
TOLERANCE = 1e-3
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 0.05, "momentum": 0.9},
    "Adagrad": {"lr": 0.01, "eps": 1e-6},
    "Adam": {"eps": 1e-6},
    "AdamW": {"eps": 1e-6},
}


class Run(NamedTuple):
    movement: Tensor  # of all weights
    seconds: float  # after `backward()`, in a typical iteration
    paths: str


def train(optim: Any, clip: Any, name: str, device: torch.device) -> Run:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 8)).to(device)
    inputs, targets = torch.randn(32, 64).to(device), torch.randn(32, 8).to(device)
    params = list(model.parameters())
    start = nn.utils.parameters_to_vector(params).detach()
    optimizer = getattr(optim, name)(params, **OPTIMIZERS[name])
    times = []
    for _ in range(STEPS):
        nn.functional.mse_loss(model(inputs), targets).backward()
        began = _now(device)
        clip(params, 0.25)
        optimizer.step()
        optimizer.zero_grad()
        times.append(_now(device) - began)
    movement = nn.utils.parameters_to_vector(params).detach() - start
    return Run(movement, statistics.median(times), fusestep.explain(optimizer).splitlines()[0].partition(": ")[2])


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    others = [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())] if accelerator else []
    return [torch.device("cpu"), *others]


def main() -> int:
    argparse.ArgumentParser(prog="python -m fusestep", description=__doc__).parse_args()
    target, devices = jit.host(), _devices()
    print(f"fusestep {fusestep.__version__}, torch {torch.__version__}, llvmlite {llvmlite.__version__}, ", end="")
    print(f"Python {platform.python_version()}")
    print(f"devices: {', '.join(map(str, devices))}")
    print(f"processor: {target.cpu}, {target.instruction_set}, {torch.get_num_threads()} threads")
    all_agree = True
    for device in devices:
        print(f"\n{STEPS} iterations of a small network on {device}; clip, step and zero against PyTorch's defaults")
        for name in OPTIMIZERS:
            theirs = train(torch.optim, nn.utils.clip_grad_norm_, name, device)
            ours = train(fusestep.optim, fusestep.clip_grad_norm_, name, device)
            difference = float((ours.movement - theirs.movement).norm() / theirs.movement.norm())
            agrees = difference < TOLERANCE
            all_agree &= agrees
            print(
                f"  {name:8}{'agrees' if agrees else 'DIFFERS'} ({difference:.0e})  "
                f"{ours.seconds * 1e6:5.0f} us, {theirs.seconds / ours.seconds:4.1f}x as fast  {ours.paths}"
            )
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
