"""Trains a small recommender on made-up clicks: with PyTorch's SparseAdam and AdamW, and with one lazy AdamW."""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

import fusestep


class Tables(nn.ModuleList):
    """An embedding table for each feature."""

    def __init__(self, count: int, rows: int, width: int) -> None:
        super().__init__(nn.Embedding(rows, width, sparse=True) for _ in range(count))
        for table in self:
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, ids: Tensor) -> Tensor:
        return torch.cat([table(own) for table, own in zip(self, ids, strict=True)], dim=1)


class Recommender(nn.Module):
    """Predicts a click from one id for each feature."""

    def __init__(self, tables: nn.Module, inputs: int) -> None:
        super().__init__()
        self.tables, self.mlp = tables, nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids: Tensor) -> Tensor:
        return self.mlp(self.tables(ids)).squeeze(1)


def clicks(features: int, rows: int, batch: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields ids and labels. An id's frequency goes as 1 / rank, and each id has a hidden effect on the odds."""
    generator = torch.Generator().manual_seed(0)
    effects = torch.randn(features, rows, generator=generator) * 3 / features**0.5
    id_of_rank = torch.randperm(rows, generator=generator)
    while True:
        ids = id_of_rank[(rows ** torch.rand(features, batch, generator=generator)).long() - 1]
        yield ids, torch.bernoulli(effects.gather(1, ids).sum(0).sigmoid(), generator=generator)


def with_pytorch(model: Recommender) -> list[torch.optim.Optimizer]:
    """The tables get no weight decay, and nothing is clipped: PyTorch refuses both for sparse gradients."""
    return [
        torch.optim.SparseAdam(model.tables.parameters(), lr=3e-3),
        torch.optim.AdamW(model.mlp.parameters(), lr=3e-3, fused=True),
    ]


def with_fusestep(model: Recommender) -> list[torch.optim.Optimizer]:
    return [fusestep.optim.AdamW(model.parameters(), lr=3e-3, lazy=True, max_grad_norm=1.0)]


def iterate(model: Recommender, optimizers: Sequence[torch.optim.Optimizer], ids: Tensor, labels: Tensor) -> float:
    loss = nn.functional.binary_cross_entropy_with_logits(model(ids), labels)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 300, "tables": 26, "rows": 100_000, "width": 32, "batch": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
        parser.error("every number must be at least 1")

    runs = {}
    for name, optimizers_for in {"PyTorch": with_pytorch, "fusestep": with_fusestep}.items():
        torch.manual_seed(0)
        model = Recommender(Tables(args.tables, args.rows, args.width), args.tables * args.width)
        runs[name] = model, optimizers_for(model)
    losses, seconds = {name: [] for name in runs}, {name: [] for name in runs}
    for _, batch in zip(range(args.steps), clicks(args.tables, args.rows, args.batch), strict=False):
        for name, run in runs.items():  # in turns, so that a noisy machine slows both alike
            start = time.perf_counter()
            losses[name].append(iterate(*run, *batch))
            seconds[name].append(time.perf_counter() - start)

    medians = {name: statistics.median(seconds[name]) for name in runs}
    print(f"{'':10}{'loss':>8}{'ms an iteration':>18}")
    for name in runs:
        print(f"{name:10}{statistics.fmean(losses[name][-20:]):8.4f}{medians[name] * 1e3:18.2f}")
    print(f"{medians['PyTorch'] / medians['fusestep']:.2f}x as fast")


if __name__ == "__main__":
    main()
