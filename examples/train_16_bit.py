"""Trains the small GPT in float32 and in bfloat16 with each `precision`, at a rate too small for bfloat16."""

import argparse
import copy
import statistics
from pathlib import Path

import torch
from gpt import CONTEXT, GPT, TEXT, batches
from matplotlib.figure import Figure
from tqdm import trange

import fusestep

SMOOTHING = 50  # iterations that a reported loss is averaged over
RUNS = {
    "float32": (torch.float32, None),
    "bfloat16": (torch.bfloat16, None),
    'bfloat16, "full"': (torch.bfloat16, "full"),
    'bfloat16, "stochastic"': (torch.bfloat16, "stochastic"),
}


def train(steps: int, lr: float) -> dict[str, list[float]]:
    """Each run's losses, from the same weights and on the same batches."""
    torch.manual_seed(0)
    start, runs = GPT(CONTEXT).bfloat16(), {}
    for name, (dtype, precision) in RUNS.items():
        model = copy.deepcopy(start).to(dtype)
        runs[name] = model, fusestep.optim.AdamW(model.parameters(), lr, precision=precision), []
    for batch in batches(TEXT, trange(steps)):
        for model, optimizer, losses in runs.values():
            loss = model(batch)
            with fusestep.step_in_backward(optimizer):
                loss.backward()
            losses.append(loss.item())
    return {name: losses for name, (_, _, losses) in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=3e-5, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", default="out/16-bit.png", help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for (name, losses), style in zip(train(args.steps, args.lr).items(), ("-", "-", "--", ":"), strict=True):
        smooth = [statistics.fmean(losses[: end + 1][-SMOOTHING:]) for end in range(len(losses))]
        axes.plot(smooth, style, label=name)
        print(f"{name:24}{smooth[-1]:.4f}")
    axes.set(title=f"AdamW, lr={args.lr}", xlabel="iteration", ylabel="training loss, nats per byte")
    axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot)
    print(f"The plot is in {args.plot}")


if __name__ == "__main__":
    main()
