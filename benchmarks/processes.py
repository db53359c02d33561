"""Tables in which each row has a new process."""

import argparse
from itertools import product

from benchmarks.measuring import Rows, duration
from benchmarks.probes import in_new_process


def scaling(args: argparse.Namespace) -> Rows:
    """Cost for each tensor of 4 elements under AdamW, each case in a new process. Linear growth keeps it level."""
    yield ["tensors", "groups", "construct", "first step", "step", "save and load", "memory"]
    for grouped, count in product([False, True], [10_000, 100_000]):
        *times, size = map(float, in_new_process("scaling", count, grouped))
        yield [f"{count:,}", f"{count if grouped else 1:,}", *map(duration, times), f"{size / 1e3:.1f} kB"]


def leaks(args: argparse.Namespace) -> Rows:
    """Growth of the process over 100,000 steps after a warm-up, with clipping, a sparse and a transposed gradient."""
    yield ["steps", "resident memory", "Python's blocks"]
    for kind in ("good", "skipped", "refused"):
        resident, blocks = map(int, in_new_process("leaks", kind))
        yield [kind, f"{resident / 1e3:.0f} kB", str(blocks)]


def first(args: argparse.Namespace) -> Rows:
    """The first two steps on mlp in a new process: making state, and all of the compiling."""
    yield ["optimizer", "time"]
    for name in args.optimizers:
        yield [name, duration(float(*in_new_process("first_steps", name, args.dtype)))]
