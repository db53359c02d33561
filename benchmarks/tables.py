"""The list of tables. Each has a function that yields its records, whose docstring is the caption, and a layout."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import (
    embeddings,
    gpu,
    gpu_code,
    muon_variants,
    offload,
    recorded,
    sharded,
    small_state,
    steps,
    trainer,
    training,
)
from benchmarks.layouts import Layout, across, each_peer, fastest_first, side_by_side, spread_over
from benchmarks.races import Rows


class Table(NamedTuple):
    measure: Callable[[argparse.Namespace], Rows]
    layout: Layout = each_peer
    environment: tuple[tuple[str, str], ...] = ()
    is_timed: bool = True  # or other work on the machine cannot change it


_EMULATED = (("FUSESTEP_BACKEND", "triton"),)
_UNCACHED = (("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "1"),)  # or an earlier run would shorten the time to compile


# The manual's tables, the most important first.
_PUBLISHED = [
    Table(training.after_backward, fastest_first),
    Table(recorded.recorded, spread_over("workload")),
    Table(recorded.recorded_compiled, environment=_UNCACHED),
    Table(recorded.recorded_products, across("workload")),
    Table(steps.reductions, across("workload")),
    Table(small_state.state_bits, across("workload")),
    Table(steps.muon),
    Table(embeddings.embeddings, across("indices")),
    Table(trainer.around_step),
    Table(gpu_code.gpu_code, side_by_side, _EMULATED, is_timed=False),
    Table(embeddings.recommender, across("batch")),
    Table(training.iteration),
    Table(small_state.state_memory),
    Table(small_state.precision),
    Table(steps.step, across("workload")),
    Table(steps.unfused, across("workload")),
    Table(small_state.backward),
    Table(offload.offload_host),
    Table(steps.clip),
    Table(steps.first_steps),
    Table(sharded.sharded),
]
_ON_REQUEST = [
    Table(muon_variants.muon_variants, fastest_first),
    Table(gpu.gpu_host, across("tensors"), _EMULATED),
    Table(embeddings.mostly_zero),
    Table(embeddings.table_size),
    Table(training.late),
    Table(steps.operations, across("workload")),
    Table(gpu.gpu_step),
    Table(gpu.gpu_loop),
    Table(gpu.gpu_clip),
    Table(gpu.gpu_checks),
    Table(offload.gpu_offload),
    Table(small_state.state_errors),
]

TABLES = {table.measure.__name__: table for table in _PUBLISHED + _ON_REQUEST}
PUBLISHED = [table.measure.__name__ for table in _PUBLISHED]
