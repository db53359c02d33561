"""Measures a table in a process of its own, and notes what it was measured on."""

import argparse
import contextlib
import gc
import multiprocessing
import os
import platform
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import fusestep
from benchmarks.tables import TABLES
from fusestep.optim._newton_schulz import has_bfloat16

Result = dict[str, Any]  # a table's records under "rows", and what they were measured on

PACKAGES = "torch llvmlite triton transformers peft deepspeed bitsandbytes torchao timm torch-optimi prodigyopt"
PACKAGES += " pytorch_optimizer schedulefree fbgemm-gpu-cpu"


def measure(name: str, args: argparse.Namespace) -> Result:
    """Returns a table's result. The new process keeps a crash, and a peer's imports, from the other tables."""
    # Inductor's pool of workers would otherwise start up beside the timed calls.
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **dict(TABLES[name].environment)}
    start, others = time.perf_counter(), _cpu_seconds_of_others()
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        rows = pool.submit(_rows, name, args).result()
    took = time.perf_counter() - start
    busy = None if others is None or not TABLES[name].is_timed else max(_cpu_seconds_of_others() - others, 0) / took
    return {"setup": setup(), "cores busy with other work": busy, "seconds to measure": took, "rows": rows}


def _rows(name: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    rows = []
    for row in TABLES[name].measure(args):
        rows.append(row)
        print(f"{name}:", ", ".join(filter(None, TABLES[name].layout([row])[1])), file=sys.stderr, flush=True)
        gc.collect()  # optimizers are in cycles, and hold gigabytes
    return rows


def _cpu_seconds_of_others() -> float | None:
    """Returns the processor time that all but this process and its children have used. Only Linux tells."""
    if sys.platform != "linux":
        return None
    user, nice, system, _, _, *interrupts_and_stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + sum(interrupts_and_stolen)) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def setup() -> dict[str, Any]:
    processor, versions = platform.processor() or platform.machine(), {"fusestep": fusestep.__version__}
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for package in PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "processor": re.sub(r"\((R|TM)\)", "", processor),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "bfloat16 instructions": has_bfloat16(torch.device("cpu")),
        "threads": torch.get_num_threads(),
        "OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY"),
        "versions": {"Python": platform.python_version(), **versions},
    }
