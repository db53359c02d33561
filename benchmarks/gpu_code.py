"""Counts what a step costs on a GPU from its compiled code, which needs Triton but no GPU."""

import argparse
import math
import multiprocessing
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.contenders import Kind, ours, parameters, stepping
from benchmarks.races import Rows
from benchmarks.stand_in import install_driver
from fusestep._backends.triton.emitter import TILE

CHIPS = "sm_90", "sm_89"
SHAPE = 512, 512
STEPS: dict[str, tuple[Kind, torch.dtype]] = {
    "SGD with momentum": (ours("SGD"), torch.float32),
    "AdamW": (ours("AdamW"), torch.float32),
    "AdamW, clipped": (ours("AdamW", max_grad_norm=1.0), torch.float32),
    "AdamW, bfloat16": (ours("AdamW"), torch.bfloat16),
    "8-bit AdamW": (ours("AdamW", state_bits=8), torch.float32),
    "8-bit AdamW, bfloat16": (ours("AdamW", state_bits=8), torch.bfloat16),
    "Lion": (ours("Lion"), torch.float32),
    "AdamWScheduleFree": (ours("AdamWScheduleFree"), torch.float32),
    "Lamb, clipped": (ours("Lamb"), torch.float32),
    "Prodigy": (ours("Prodigy"), torch.float32),
    "Adafactor": (ours("Adafactor"), torch.float32),
    "Muon, without its products": (ours("Muon"), torch.float32),
}

_SWEEPS = "fusestep_elements", "fusestep_reduce", "fusestep_norm_parts"  # the kernels that pass over all elements
_THREADS = 128  # in a program


class Sweep(NamedTuple):
    """What the main loop of one kernel costs."""

    instructions: float  # for each element
    bytes: float  # likewise
    registers: int
    widths: set[int]  # of its loads and stores, in bits


def gpu_code(args: argparse.Namespace) -> Rows:
    """Counts from the compiled code, and no timings. Where two figures stand, they are sm_90's and sm_89's."""
    with ProcessPoolExecutor(len(CHIPS), multiprocessing.get_context("spawn")) as pool:  # a process has one target
        tables = list(pool.map(counts_on, CHIPS, [list(STEPS)] * len(CHIPS)))
    for label in STEPS:
        rows = [table[label] for table in tables]
        yield {"step": label} | {key: [row[key] for row in rows] for key in rows[0]}


def counts_on(chip: str, labels: list[str]) -> dict[str, dict[str, Any]]:
    """Returns the counts of some steps on one chip. It needs FUSESTEP_BACKEND=triton, and a process of its own."""
    launched: list[tuple[Path, int]] = []
    install_driver(chip, launched)
    table = {}
    for label in labels:
        kind, dtype = STEPS[label]
        step = stepping(kind)(parameters([SHAPE], dtype)).step
        step()  # a first step can have other kernels
        launched.clear()
        step()
        sweeps = [_sweep_of(stem) for stem, _ in launched if stem.name in _SWEEPS]
        instructions, moved = sum(own.instructions for own in sweeps), sum(own.bytes for own in sweeps)
        table[label] = {
            "launches": len(launched),
            "passes": len(sweeps),
            "bytes an element": moved,
            "instructions an element": instructions,
            "instructions a byte": instructions / moved,
            "registers": max(own.registers for own in sweeps),
            "bits an access": ", ".join(map(str, sorted(set().union(*(own.widths for own in sweeps))))),
        }
    return table


def _sweep_of(stem: Path) -> Sweep:
    """Reads a kernel's files from Triton's cache. Its main loop is the first that loads whole tiles."""
    import triton

    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", stem.with_suffix(".cubin")]
    listing = subprocess.run(command, text=True, capture_output=True, check=True).stdout
    # Only the search in the table loads nothing but 64-bit words.
    loop = next(loop for loop in _innermost_loops(listing) if set(_widths(loop, "LDG")) - {64})
    tiles = _tiles_moved(stem.with_suffix(".ttir").read_text())
    moved = sum(count * size for count, size in tiles) / TILE
    # ptxas may have unrolled the loop, which then accesses a multiple of one tile's bytes.
    accessed = _THREADS * sum(width for width in _widths(loop, "LDG|STG") if width != 64) / 8
    unrolled = max(math.floor(accessed / (moved * TILE)), 1)
    registers = int(re.findall(r"REG:(\d+)", listing)[0])
    return Sweep(len(loop) * _THREADS / TILE / unrolled, moved, registers, set(_widths(loop, "LDG|STG")))


def _innermost_loops(listing: str) -> list[list[str]]:
    """Returns the instructions of each loop that holds no other, in order."""
    code = {int(at, 16): text for at, text in re.findall(r"^\s+/\*([0-9a-f]+)\*/\s+(.*?)\s*;", listing, re.MULTILINE)}
    jumps = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)$", text), at) for at, text in code.items()]
    spans = [(start, end) for jump, end in jumps if jump and (start := int(jump[1], 16)) < end]
    return [
        [text for at, text in code.items() if start <= at <= end]
        for start, end in spans
        if not any(start <= other[0] and other[1] < end for other in spans)
    ]


def _widths(loop: list[str], opcodes: str) -> list[int]:
    """Returns the bits that a thread moves in each of a loop's accesses to global memory."""
    accesses = filter(None, (re.search(rf"\b(?:{opcodes})\.E(?:\.[US]?(\d+))?", text) for text in loop))
    return [int(access[1] or 32) for access in accesses]


def _tiles_moved(ttir: str) -> list[tuple[int, int]]:
    """Returns the number and the size of the values in each load and store of the first loop that has any.

    The float64 sums of rows and columns are left out: they are few, and stay in the cache.
    """
    for loop in ttir.split("scf.while")[1:]:
        found = re.findall(r"tt\.(?:load|store) .*: tensor<([\dx]+)x!tt\.ptr<[a-z]+(8|16|32)>>", loop)
        if found:
            return [(math.prod(map(int, shape.split("x"))), int(bits) // 8) for shape, bits in found]
    raise ValueError("the kernel has no loop over tiles")
