"""Trains the same small GPT in two ways, on the same batches: with PyTorch and fusestep, or with AdamW and Muon."""

import argparse
import copy
import statistics
import time
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path

import torch
from gpt import CONTEXT, GPT, TEXT, Float32Products, batches
from matplotlib.figure import Figure
from tqdm import trange

import fusestep

OPTIONS = {"betas": (0.9, 0.95), "weight_decay": 0.1}
LR, MAX_GRAD_NORM = 1e-3, 1.0
SMOOTHING = 50  # iterations that a reported loss is averaged over


class Trainer:
    def __init__(
        self, model: GPT, steps: int, with_fusestep: bool, lr: float = LR, muon_lr: float | None = None
    ) -> None:
        self.model = model
        self.params = list(model.parameters())
        self.with_fusestep = with_fusestep
        self.products = Float32Products() if self.params[0].dtype is torch.bfloat16 else nullcontext()
        if muon_lr is not None:
            self.optimizer = fusestep.optim.MuonAdamW(
                model, lr, **OPTIONS, muon_lr=muon_lr, max_grad_norm=MAX_GRAD_NORM
            )
        elif with_fusestep:
            self.optimizer = fusestep.optim.AdamW(self.params, lr, **OPTIONS, max_grad_norm=MAX_GRAD_NORM)
        else:
            self.optimizer = torch.optim.AdamW(self.params, lr, **OPTIONS)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)
        self.losses: list[float] = []
        self.seconds: dict[str, list[float]] = {"after backward()": [], "whole iteration": []}

    def iterate(self, batch: torch.Tensor) -> None:
        start = time.perf_counter()
        with self.products:
            loss = self.model(batch)
        loss.backward()
        backward_done = time.perf_counter()
        if not self.with_fusestep:
            torch.nn.utils.clip_grad_norm_(self.params, MAX_GRAD_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        end = time.perf_counter()
        self.losses.append(loss.item())
        self.seconds["after backward()"].append(end - backward_done)
        self.seconds["whole iteration"].append(end - start)

    def recent_loss(self, end: int | None = None) -> float:
        return statistics.fmean(self.losses[:end][-SMOOTHING:])

    def milliseconds(self) -> dict[str, float]:
        return {part: 1e3 * statistics.median(times) for part, times in self.seconds.items()}


def report(trainers: dict[str, Trainer]) -> None:
    (first, theirs), (second, ours) = trainers.items()
    print(f"\n{'':18}{first:>10}{second:>12}")
    print(f"{'loss':18}{theirs.recent_loss():10.4f}{ours.recent_loss():12.4f}")
    for (part, slow), fast in zip(theirs.milliseconds().items(), ours.milliseconds().values(), strict=True):
        print(f"{part:18}{slow:7.2f} ms{fast:9.2f} ms{slow / fast:8.2f}x as fast")


def plot(trainers: dict[str, Trainer], path: Path, by_time: bool) -> None:
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    curves, *panels = figure.subplots(1, 3, width_ratios=(3, 1, 1))
    for (name, trainer), style in zip(trainers.items(), ("-", "--"), strict=True):
        steps = range(len(trainer.losses))
        places = list(accumulate(trainer.seconds["whole iteration"])) if by_time else steps
        curves.plot(places, [trainer.recent_loss(step + 1) for step in steps], style, label=name)
        for panel, (part, duration) in zip(panels, trainer.milliseconds().items(), strict=True):
            panel.bar_label(panel.bar(name, duration), fmt="%.2f")
            panel.set(title=part, ylabel="median ms", ymargin=0.15)
    curves.set(title="training loss", xlabel="seconds" if by_time else "iteration", ylabel="nats per byte")
    curves.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"\nThe plot is in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: the documentation that ships with Python")
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw", help="default: %(default)s")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the weights")
    parser.add_argument("--lr", type=float, default=LR, help="AdamW's. Default: %(default)s")
    parser.add_argument("--muon-lr", type=float, default=0.02, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", default="out/demo.png", help="default: %(default)s")
    args = parser.parse_args()
    try:
        raw = args.text.read_bytes() if args.text else TEXT
    except OSError as error:
        parser.error(f"--text: cannot read {args.text}: {error.strerror}")
    if len(raw) <= CONTEXT:
        parser.error(f"--text: {args.text} has {len(raw)} bytes, and training needs more than {CONTEXT}")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not (args.lr > 0 and args.muon_lr > 0):
        parser.error("--lr and --muon-lr must be positive")

    torch.manual_seed(0)
    model = GPT(CONTEXT).to(getattr(torch, args.dtype))
    ways = {"PyTorch": (False, args.lr), "fusestep": (True, args.lr)}
    if args.optimizer == "muon":
        ways = {"AdamW": (True, args.lr), "MuonAdamW": (True, args.lr, args.muon_lr)}
    trainers = {name: Trainer(copy.deepcopy(model), args.steps, *way) for name, way in ways.items()}
    print(f"{sum(p.numel() for p in model.parameters()):,} weights, {len(raw):,} bytes of text")
    print(fusestep.explain([*trainers.values()][-1].optimizer).partition("\n")[0])
    progress = trange(args.steps)
    for batch in batches(raw, progress):
        for trainer in trainers.values():  # in turns, so that a noisy machine slows both alike
            trainer.iterate(batch)
        progress.set_postfix({name: f"{t.recent_loss():.3f}" for name, t in trainers.items()}, refresh=False)
    report(trainers)
    plot(trainers, args.plot, by_time=args.optimizer == "muon")


if __name__ == "__main__":
    main()
