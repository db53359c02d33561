"""Tables about steps on embedding tables."""

import argparse
from collections.abc import Callable
from functools import cache, partial
from itertools import cycle, product
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks import models
from benchmarks.contenders import Kind, in_turn, ours, state_bytes, theirs
from benchmarks.measuring import Call, each_after
from benchmarks.races import EXACT, OURS, ROUNDED, Contender, Rows, changes, checked, fill_with_noise, timed
from examples.train_recommender import Tables, with_fusestep, with_pytorch
from fusestep import optim
from fusestep._backends import llvm
from fusestep._backends.llvm import program

ROWS, WIDTH = 10**6, 64
LOOKUPS = 256, 4096, 65536
CYCLE = 2**18  # lookups before a gradient comes again, by when its rare rows have left the cache
BATCHES = 512, 4096  # of the recommender

# Ours, and the optimizer of PyTorch's that it races.
RACES: dict[str, tuple[Kind, Kind]] = {
    "SparseAdam": (optim.SparseAdam, torch.optim.SparseAdam),
    "AdamW, lazy": (ours("AdamW", lazy=True), torch.optim.SparseAdam),
    "AdamW, lazy, 8-bit": (ours("AdamW", lazy=True, state_bits=8), torch.optim.SparseAdam),
    "Adagrad": (optim.Adagrad, torch.optim.Adagrad),
    "SGD": (optim.SGD, torch.optim.SGD),
}


def _gradients(lookups: int, rows: int) -> list[Tensor]:
    """Returns sparse gradients in which a row's frequency goes as 1 / rank, as a word's does."""
    generator = torch.Generator().manual_seed(0)
    row_of_rank = torch.randperm(ROWS, generator=generator)
    grads = []
    for _ in range(CYCLE // lookups):
        ranks = (ROWS ** torch.rand(1, lookups, generator=generator, dtype=torch.float64)).long() - 1
        values = torch.randn(lookups, WIDTH, generator=generator)
        grads.append(torch.sparse_coo_tensor(row_of_rank[ranks], values, (rows, WIDTH), check_invariants=True))
    return grads


def _cycling(kind: Kind, grads: list[Tensor]) -> Contender:
    """Returns a contender whose every step takes the next gradient."""
    table = torch.full(grads[0].shape, 0.01)
    return Contender([table], _on_each(kind([table]), grads))


def _on_each(optimizer: torch.optim.Optimizer, grads: list[Tensor]) -> Call:
    (table,), following = optimizer.param_groups[0]["params"], cycle(grads)

    def step() -> None:
        table.grad = next(following)
        optimizer.step()

    return step


def _in_rows_of(grad: Tensor) -> Callable[[Contender], Tensor]:
    """Returns the trial of a contender that sets its own gradients. It looks at the rows that this one names."""
    rows = grad.coalesce().indices()[0]
    return partial(changes, set_gradients=lambda factor: None, read=lambda params: params[0][rows])


def embeddings(args: argparse.Namespace) -> Rows:
    """A step on a sparse gradient of a table of 1M rows of 64, against PyTorch's SparseAdam, Adagrad or SGD."""
    for lookups in LOOKUPS:
        grads = _gradients(lookups, ROWS)
        for label, (kind, peer) in RACES.items():
            makers = {OURS: partial(_cycling, kind, grads), "PyTorch": partial(_cycling, peer, grads)}
            with torch.sparse.check_sparse_tensor_invariants(False):
                times = timed(
                    checked(makers, _in_rows_of(grads[0]), ROUNDED if "8-bit" in label else EXACT), args.seconds
                )
            yield {"optimizer": label, "indices": f"{lookups:,} indices", "seconds": times}


def table_size(args: argparse.Namespace) -> Rows:
    """Lazy AdamW's time in a table with ten times the rows, as a multiple of its time in the usual one."""
    optimizers = {rows: optim.AdamW([torch.ones(rows, WIDTH)], lazy=True) for rows in (ROWS, 10 * ROWS)}
    for lookups in LOOKUPS:
        steps = {str(rows): _on_each(optimizer, _gradients(lookups, rows)) for rows, optimizer in optimizers.items()}
        in_turn(*steps.values())()
        small, large = timed(steps, args.seconds).values()
        yield {"indices": f"{lookups:,}", "time with ten times the rows": large / small}


def mostly_zero(args: argparse.Namespace) -> Rows:
    """A step on the same table's dense gradient, against fused=True and against kernels that do not look for zeros."""
    sparse = _gradients(LOOKUPS[1], ROWS)[0]
    gradients = {f"of {LOOKUPS[1]:,} indices": sparse.to_dense(), "no zeros": sparse.to_dense() + 8}
    for (label, grad), name in product(gradients.items(), ("Adagrad", "SGD")):
        own = partial(_cycling, getattr(optim, name), [grad])
        makers = {OURS: own, "fused": partial(_cycling, partial(getattr(torch.optim, name), fused=True), [grad])}
        makers["fusestep without skipping"] = partial(_without_skipping, own)
        times = timed(checked(makers, _in_rows_of(sparse)), 2 * args.seconds)
        yield {"optimizer": name, "gradient": label, "seconds": times}


def _without_skipping(make: Callable[[], Contender]) -> Contender:
    @cache
    def kernel_for(*key: Any) -> Any:
        with mock.patch.object(llvm.map_kernel, "can_skip_zeros", lambda graph: False):
            return llvm.map_kernel_for.__wrapped__(*key)

    @cache
    def stages(*key: Any) -> tuple[Any, ...]:
        return tuple(tuple(kernel_for if x is llvm.map_kernel_for else x for x in stage) for stage in usual(*key))

    def step() -> None:
        program._stages = stages
        try:
            contender.step()
        finally:
            program._stages = usual

    usual, contender = program._stages, make()
    return contender._replace(step=step)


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

    def weights(self) -> list[Tensor]:
        return self.tables.split_embedding_weights()


class _Training:
    """Trains a recommender. Every one starts from the same weights, and sees the same batches."""

    def __init__(self, optimizers_for: Callable[[Any], list[Any]], batch: int, tables: Any = Tables) -> None:
        model, self.loss = models.recommender(batch, tables)
        own = model.tables.weights() if tables is _FbgemmTables else model.tables.parameters()
        self.params = [*own, *model.mlp.parameters()]
        for index, param in enumerate(self.params):
            fill_with_noise(param.detach(), index, 0.02)
        self.optimizers = optimizers_for(model)

    def backward(self) -> None:
        self.loss().backward()

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def iterate(self) -> None:
        self.backward()
        self.step()


def _checked_trainings(makers: dict[str, Callable[[], _Training]]) -> dict[str, Any]:
    """Returns each training, or why it does not count."""

    def trial(training: _Training) -> Tensor:
        # The Adams put eps in different places, which large gradients hide. Clipping would shrink them again.
        limits = [getattr(optimizer, "max_grad_norm", None) for optimizer in training.optimizers]
        for optimizer in training.optimizers:
            optimizer.max_grad_norm = None
        found = changes(training, lambda factor: (1e4 * training.loss()).backward())
        for optimizer, limit in zip(training.optimizers, limits, strict=True):
            optimizer.max_grad_norm = limit
        return found

    return {label: getattr(step, "__self__", step) for label, step in checked(makers, trial).items()}


def after_sparse_backward(seconds: float) -> dict[str, Any]:
    """Returns the recommender's row among the times after backward(). PyTorch cannot clip there, and fusestep does."""
    makers = {OURS: with_fusestep, "SparseAdam": with_pytorch}
    trainings = _checked_trainings({label: partial(_Training, make, BATCHES[0]) for label, make in makers.items()})
    turns = {
        label: each if isinstance(each, str) else partial(each_after, each.backward, each.step)
        for label, each in trainings.items()
    }
    row = {"model": "recommender", "optimizer": "AdamW, lazy", "seconds": timed(turns, 2 * seconds, lambda x: x())}
    return row | ({"bytes a parameter": 4 + state_bytes(*trainings[OURS].optimizers)} if callable(turns[OURS]) else {})


def recommender(args: argparse.Namespace) -> Rows:
    """A whole iteration of examples/train_recommender.py: 26 tables of 100,000 rows of 32, and an MLP."""

    def row_wise(model: Any) -> list[Any]:
        return [optim.RowWiseAdagrad(model.tables.parameters()), optim.Adagrad(model.mlp.parameters())]

    def beside_fbgemm(model: Any) -> list[Any]:
        return [theirs("Adagrad", fused=True)(model.mlp.parameters())]

    for batch in BATCHES:
        races = {
            "lazy AdamW, against PyTorch": {
                OURS: partial(_Training, with_fusestep, batch),
                "PyTorch": partial(_Training, with_pytorch, batch),
            },
            "row-wise Adagrad, against FBGEMM": {
                OURS: partial(_Training, row_wise, batch),
                "FBGEMM": partial(_Training, beside_fbgemm, batch, _FbgemmTables),
            },
        }
        for label, makers in races.items():
            steps = {name: getattr(each, "iterate", each) for name, each in _checked_trainings(makers).items()}
            yield {"optimizer": label, "batch": f"batch of {batch:,}", "seconds": timed(steps, 2 * args.seconds)}
            del steps
