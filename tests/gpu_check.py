"""`make gpu-check`: all that only a GPU can show, the most telling first.

Each stage has a process and a time limit of its own, so that a crash or a hang hides nothing after it. Output is
written as it comes. TRITON_INTERPRET=1 FUSESTEP_BACKEND=triton rehearses the stages that need no hardware.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SECONDS = 570  # for all stages together
ON_HARDWARE = os.environ.get("FUSESTEP_BACKEND") != "triton"

# The tests of kernels that do more than map dense elements. They have a stage of their own.
BEYOND_MAPS = ["compiler/test_reductions.py", "ops/test_norms.py", "optim/test_muon.py", "compiler/test_block_codes.py"]
BEYOND_MAPS += ["optim/test_packaged.py", "runtime/test_lazy.py", "runtime/test_small_state.py"]


class Stage(NamedTuple):
    title: str
    seconds: float
    arguments: list[str]  # for Python


def tests(*files: str, workers: int = 0) -> list[str]:
    """Most of their time is Triton's compiling, which the workers share."""
    output = ["-q", "--tb=short", "--no-summary", "-p", "tests.gpu_check"]
    options = ["--maxfail=20", "-n", str(workers), *["--gpu"] * ON_HARDWARE]
    return ["-m", "pytest", *output, *options, *(f"tests/{file}" for file in files)]


def pytest_runtest_logreport(report) -> None:
    """Prints a failure at once. pytest would keep it for an end that a stage may not reach."""
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_collectreport(report) -> None:
    pytest_runtest_logreport(report)


def timings(*tables: str) -> list[str]:
    workloads = "--workloads", "mlp", "1000x256", "lora", "gpt2"
    return ["-m", "benchmarks", "--tables", *tables, *workloads, "--optimizers", "AdamW", "--seconds", "1"]


def stages(workers: int) -> list[Stage]:
    """A new optimizer or option needs nothing here: it is a line in gpu_report.CASES, and in the tests' own cases."""
    marked = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in path.read_text("utf-8")]
    contract = [file for path in marked if (file := path.relative_to(ROOT / "tests").as_posix()) not in BEYOND_MAPS]
    first = [f"backends/triton/test_{name}.py" for name in ("training", "hardware", "offloading")]
    kernels = [f"backends/triton/{path.name}" for path in sorted(ROOT.glob("tests/backends/triton/test_*.py"))]
    return [
        Stage("The device, and the contract in brief", 150, ["-m", "fusestep"]),
        Stage("A step, and its share of the bandwidth", 50, timings("gpu_step")),
        Stage("Training, a captured scaler, and FSDP2 on NCCL", 70, tests(first[0], workers=min(workers, 3))),
        Stage("A step in a loop; clipping; offload", 70, timings("gpu_loop", "gpu_clip", "gpu_offload")),
        Stage("Reductions, Muon, small state and sparse rows", 120, tests(*BEYOND_MAPS, workers=workers)),
        Stage("Streams, graphs and offload", 60, tests(*first[1:], workers=workers)),
        Stage(
            "Kernels, their checks and launches", 120, tests(*(f for f in kernels if f not in first), workers=workers)
        ),
        Stage("The rest of the contract", SECONDS, tests(*contract, workers=workers)),
    ]


def kill_with_workers(process: subprocess.Popen) -> None:
    if os.name == "nt":
        subprocess.run(["taskkill", "/f", "/t", "/pid", str(process.pid)], capture_output=True)
        process.kill()
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run(stage: Stage, seconds: float, write) -> str:
    """Returns how a stage ended."""
    if seconds <= 0:
        return "not run, for lack of time"
    process = subprocess.Popen(
        [sys.executable, "-u", *stage.arguments],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # so that its workers can be ended with it
    )
    is_late = threading.Event()
    timer = threading.Timer(seconds, lambda: (is_late.set(), kill_with_workers(process)))
    timer.start()
    try:
        for line in process.stdout:
            write(line)
        status = process.wait()
    finally:
        timer.cancel()
        kill_with_workers(process)
    return "ran out of time" if is_late.is_set() else f"FAILED with status {status}" if status else "passed"


def run_all(chosen: list[Stage], report: Path, seconds: float = SECONDS) -> bool:
    report.parent.mkdir(parents=True, exist_ok=True)
    deadline, endings = time.monotonic() + seconds, []
    with report.open("w", encoding="utf-8") as file:

        def write(text: str) -> None:
            for stream in (file, sys.stdout):
                print(text, end="", file=stream, flush=True)

        for stage in chosen:
            write(f"## {stage.title}\n\n```text\n")
            began = time.monotonic()
            endings.append(run(stage, min(stage.seconds, deadline - began), write))
            write(f"\n```\n\n{endings[-1]}, after {time.monotonic() - began:.0f} s\n\n")
        write("## Summary\n\n" + "".join(f"- {one.title}: {end}\n" for one, end in zip(chosen, endings, strict=True)))
    return set(endings) == {"passed"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default="out/gpu-check.md")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--stages", type=int, nargs="+", help="their numbers, from 1 (default: all)")
    args = parser.parse_args()
    if ON_HARDWARE and subprocess.call([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]):
        parser.error("PyTorch finds no CUDA or ROCm device")
    chosen = [stage for number, stage in enumerate(stages(args.workers), 1) if number in (args.stages or [number])]
    return 0 if run_all(chosen, args.report) else 1


if __name__ == "__main__":
    sys.exit(main())
