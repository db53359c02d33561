"""Tables about steps on embedding tables."""

import argparse
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

import fusestep
from benchmarks.measuring import Call, Rows, against_ours, cells_against_first, duration, median_seconds
from examples.train_recommender import Recommender, Tables, clicks, iterate, with_fusestep, with_pytorch

ROWS, WIDTH = 10**6, 64
LOOKUPS = 256, 4096, 65536
CYCLE = 2**18  # lookups before a gradient comes again, by when its rare rows have left the cache
RECOMMENDER = 26, 100_000, 32, (512, 4096)  # its tables, their rows and width, and the sizes of batch

# Ours, and the optimizer of PyTorch's that it races.
RACES: dict[str, tuple[str, dict[str, Any], str]] = {
    "SparseAdam": ("SparseAdam", {}, "SparseAdam"),
    "AdamW, lazy": ("AdamW", {"lazy": True}, "SparseAdam"),
    "AdamW, lazy, clipped": ("AdamW", {"lazy": True, "max_grad_norm": 1.0}, "SparseAdam"),
    "Adagrad": ("Adagrad", {}, "Adagrad"),
    "RowWiseAdagrad": ("RowWiseAdagrad", {}, "Adagrad"),
    "SGD": ("SGD", {}, "SGD"),
}


def _gradients(lookups: int, rows: int, dtype: torch.dtype) -> list[Tensor]:
    """A row's frequency goes as 1 / rank, as a word's does."""
    generator = torch.Generator().manual_seed(0)
    row_of_rank = torch.randperm(ROWS, generator=generator)
    grads = []
    for _ in range(CYCLE // lookups):
        ranks = (ROWS ** torch.rand(1, lookups, generator=generator, dtype=torch.float64)).long() - 1
        values = torch.randn(lookups, WIDTH, generator=generator).to(dtype)
        grads.append(torch.sparse_coo_tensor(row_of_rank[ranks], values, (rows, WIDTH), check_invariants=True))
    return grads


def _cycling(table: Tensor, optimizer: torch.optim.Optimizer, grads: list[Tensor]) -> Call:
    following = cycle(grads)

    def call() -> None:
        table.grad = next(following)
        optimizer.step()

    return call


def _stepper(optim: Any, name: str, grads: list[Tensor], **options: Any) -> tuple[Tensor, Call]:
    """Returns a table that has taken one step, and the call that takes the next."""
    table = torch.ones(grads[0].shape, dtype=grads[0].dtype)
    call = _cycling(table, getattr(optim, name)([table], **options), grads)
    call()
    return table, call


def _race(sides: dict[str, tuple[Tensor, Call]], are_alike: bool, seconds: float) -> list[str]:
    (ours, _), (theirs, _) = sides.values()
    if are_alike:
        torch.testing.assert_close(ours[::7], theirs[::7])
    return against_ours({label: call for label, (_, call) in sides.items()}, seconds)


def embeddings(args: argparse.Namespace) -> Rows:
    """A step on a sparse gradient of a table of 1M rows of 64, against PyTorch's SparseAdam, Adagrad or SGD."""
    yield ["optimizer", *(f"{lookups:,} indices" for lookups in LOOKUPS)]
    gradients = [_gradients(lookups, ROWS, args.dtype) for lookups in LOOKUPS]
    for label, (name, options, peer) in RACES.items():
        row = [label]
        for grads in gradients:
            with torch.sparse.check_sparse_tensor_invariants(False):
                sides = {
                    "ours": _stepper(fusestep.optim, name, grads, **options),
                    "theirs": _stepper(torch.optim, peer, grads),
                }
                time, ratio = _race(sides, name == peer, args.seconds / 3)
            del sides
            row.append(f"{ratio} ({time})")
        yield row


def table_size(args: argparse.Namespace) -> Rows:
    """Lazy AdamW's step with the same indices, in tables of two sizes."""
    yield ["indices", f"{ROWS:,} rows", f"{10 * ROWS:,} rows"]
    tables = [torch.ones(rows, WIDTH, dtype=args.dtype) for rows in (ROWS, 10 * ROWS)]
    optimizers = [fusestep.optim.AdamW([table], lazy=True) for table in tables]
    for lookups in LOOKUPS:
        calls = {
            len(table): _cycling(table, optimizer, _gradients(lookups, len(table), args.dtype))
            for table, optimizer in zip(tables, optimizers, strict=True)
        }
        small, large = median_seconds(calls, args.seconds / 3).values()
        yield [f"{lookups:,}", duration(small), f"{large / small:.2f}× the time"]


def mostly_zero(args: argparse.Namespace) -> Rows:
    """A step on the same table's dense gradient, against PyTorch's `fused=True`."""
    yield ["optimizer", "gradient", "fusestep", "fused"]
    sparse = _gradients(LOOKUPS[1], ROWS, args.dtype)[0]
    for label, grad in {f"of {LOOKUPS[1]:,} indices": sparse.to_dense(), "no zeros": sparse.to_dense() + 8}.items():
        for name in ("Adagrad", "SGD"):
            sides = {
                "ours": _stepper(fusestep.optim, name, [grad]),
                "fused": _stepper(torch.optim, name, [grad], fused=True),
            }
            yield [name, label, *_race(sides, args.dtype.itemsize > 2, args.seconds / 2)]


class _FbgemmTables(nn.Module):
    """FBGEMM's batched tables, which take a step of row-wise Adagrad inside backward."""

    def __init__(self, count: int, rows: int, width: int) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        super().__init__()
        specs = [(rows, width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)] * count
        self.tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=0.01, eps=1e-10
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self.tables(ids.flatten(), torch.arange(ids.numel() + 1))


def recommender(args: argparse.Namespace) -> Rows:
    """A whole iteration of examples/train_recommender.py: 26 tables of 100,000 rows of 32, and an MLP."""
    count, rows, width, batches = RECOMMENDER
    yield ["tables", "MLP", *(f"batch of {batch:,}" for batch in batches)]
    sides: dict[tuple[str, str], tuple[Any, Any]] = {
        ("AdamW, lazy, clipped", "the same optimizer"): (Tables, with_fusestep),
        ("PyTorch's SparseAdam", "PyTorch's fused AdamW"): (Tables, with_pytorch),
        ("RowWiseAdagrad", "the same optimizer"): (Tables, lambda x: [fusestep.optim.RowWiseAdagrad(x.parameters())]),
    }
    if find_spec("fbgemm_gpu"):  # each of its releases suits one of PyTorch's, so it is not among the dependencies
        sides["FBGEMM's row-wise Adagrad", "PyTorch's fused Adagrad"] = (
            _FbgemmTables,
            lambda x: [torch.optim.Adagrad(x.mlp.parameters(), fused=True)],
        )
    runs = {}
    for label, (tables, optimizers_for) in sides.items():
        model = Recommender(tables(count, rows, width), count * width)
        runs[label] = model, optimizers_for(model)
    columns = []
    for batch in batches:
        data = list(islice(clicks(count, rows, batch), 32))
        calls = {label: partial(_iterate_on_next, run, cycle(data)) for label, run in runs.items()}
        columns.append(cells_against_first(median_seconds(calls, args.seconds)))
    for label, *cells in zip(runs, *columns, strict=True):
        yield [*label, *cells]


def _iterate_on_next(run: tuple[Any, Any], batches: Iterator[tuple[Tensor, Tensor]]) -> None:
    iterate(*run, *next(batches))
