"""Trains the small GPT in float32 and in bfloat16, with the default `precision` and with PyTorch's, at a small rate."""

import argparse
import copy
import statistics
from pathlib import Path

import torch
from gpt import CONTEXT, GPT, TEXT, Float32Products, batches
from matplotlib.figure import Figure
from tqdm import trange

import fusestep

SMOOTHING = 50  # iterations that a reported loss is averaged over
RUNS = {
    "float32": (torch.float32, "auto"),
    "bfloat16, as in PyTorch": (torch.bfloat16, None),
    "bfloat16, by default": (torch.bfloat16, "auto"),
}


def train(steps: int, lr: float, seed: int) -> dict[str, list[float]]:
    """Each run's losses, from the same weights and on the same batches."""
    torch.manual_seed(seed)
    start, runs = GPT(CONTEXT).bfloat16(), {}
    for name, (dtype, precision) in RUNS.items():
        model = copy.deepcopy(start).to(dtype)
        runs[name] = model, fusestep.optim.AdamW(model.parameters(), lr, precision=precision), []
    for batch in batches(TEXT, trange(steps)):
        for model, optimizer, losses in runs.values():
            with Float32Products():
                loss = model(batch)
            with fusestep.step_in_backward(optimizer):
                loss.backward()
            losses.append(loss.item())
    return {name: losses for name, (_, _, losses) in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=3e-5, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", default="out/16-bit.png", help="default: %(default)s")
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for seed in range(args.seeds):
        for index, (name, losses) in enumerate(train(args.steps, args.lr, seed).items()):
            smooth = [statistics.fmean(losses[: end + 1][-SMOOTHING:]) for end in range(len(losses))]
            axes.plot(smooth, ("-", "-", "--")[index], color=f"C{index}", label=None if seed else name)
            print(f"seed {seed}  {name:26}{smooth[-1]:.4f}")
    axes.set(title=f"AdamW, lr={args.lr}", xlabel="iteration", ylabel="training loss, nats per byte")
    axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot)
    print(f"The plot is in {args.plot}")


if __name__ == "__main__":
    main()
