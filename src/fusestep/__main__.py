"""With no command: shows what is installed, and a short training run beside PyTorch on each device. On a GPU it
also checks the main optimizers and options, and times them. It exits with 1 if any result is wrong."""

import argparse
import platform
import statistics
import sys
from typing import Any

import llvmlite
import torch
from torch import Tensor, nn

import fusestep
from fusestep import _launcher
from fusestep._backends.llvm import jit
from fusestep._integrations import gpu_report

STEPS = 30
# Of the distance that the weights moved. Rounding alone stays far below it; a wrong rule does not.
TOLERANCE = 1e-3
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 0.05, "momentum": 0.9},
    "Adagrad": {"lr": 0.01, "eps": 1e-6},
    "Adam": {"eps": 1e-6},
    "AdamW": {"eps": 1e-6},
}


class Run:
    """A small network that trains with one library's optimizer and clipping."""

    def __init__(self, optim: Any, clip: Any, name: str, device: torch.device) -> None:
        torch.manual_seed(0)
        layers = nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 8)
        self.model = nn.Sequential(*layers).to(device)
        self.inputs, self.targets = torch.randn(32, 64).to(device), torch.randn(32, 8).to(device)
        self.params = list(self.model.parameters())
        self.start = self.weights()
        self.optimizer = getattr(optim, name)(self.params, **OPTIMIZERS[name])
        self.clip = clip
        self.times: list[float] = []  # after `backward()`

    def weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.params).detach()

    def iterate(self) -> None:
        nn.functional.mse_loss(self.model(self.inputs), self.targets).backward()
        began = gpu_report.now(self.inputs.device)
        self.clip(self.params, 0.25)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.times.append(gpu_report.now(self.inputs.device) - began)


def compare(name: str, device: torch.device) -> bool:
    """Prints one line, and returns whether the two libraries agree."""
    theirs = Run(torch.optim, nn.utils.clip_grad_norm_, name, device)
    ours = Run(fusestep.optim, fusestep.clip_grad_norm_, name, device)
    for _ in range(STEPS):  # in turns, so that a noisy machine slows both alike
        theirs.iterate()
        ours.iterate()
    difference = float((ours.weights() - theirs.weights()).norm() / (theirs.weights() - theirs.start).norm())
    agrees, text = gpu_report.verdict(difference, TOLERANCE)
    seconds, peer = statistics.median(ours.times), statistics.median(theirs.times)
    timing = f"{seconds * 1e6:5.0f} us, {peer / seconds:4.1f}x as fast"
    paths = fusestep.explain(ours.optimizer).splitlines()[0].partition(": ")[2]
    print(f"  {name:8}{text}  {timing}  {paths}")
    return agrees


def _devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    others = [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())] if accelerator else []
    return [torch.device("cpu"), *others]


def main() -> int:
    if sys.argv[1:2] == ["run"]:  # through a tool such as a profiler: Python's own `-m` does not get this far
        _launcher.launch(sys.argv[2:], [])
    parser = argparse.ArgumentParser(prog="python -m fusestep", description=__doc__)
    parser.add_argument("--version", action="version", version=f"fusestep {fusestep.__version__}")
    parser.add_subparsers().add_parser("run", help=_launcher.HELP)
    parser.parse_args()
    return self_check()


def self_check() -> int:
    devices = _devices()
    processor = platform.machine() if jit.load_error else f"{jit.host().cpu}, {jit.host().instruction_set}"
    print(f"fusestep {fusestep.__version__}, torch {torch.__version__}, llvmlite {llvmlite.__version__}, ", end="")
    print(f"Python {platform.python_version()}, {platform.platform()}")
    print(f"devices: {', '.join(map(str, devices))}")
    print(f"processor: {processor}, {torch.get_num_threads()} threads")
    all_agree = True
    for device in devices:
        print(f"\n{STEPS} iterations of a small network on {device}; clip, step and zero against PyTorch's defaults")
        for name in OPTIMIZERS:
            all_agree &= compare(name, device)
        if device.type != "cpu":
            all_agree &= gpu_report.report(device)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
