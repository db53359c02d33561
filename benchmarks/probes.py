"""Measurements that need a process of their own. Memory is read from Linux's /proc."""

import contextlib
import gc
import mmap
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.contenders import clipper, parameters, stepper
from benchmarks.measuring import Call, median_seconds
from fusestep import clip_grad_norm_, optim
from fusestep._backends.triton import jit


def in_new_process(probe: str, *args: object, **environment: str) -> list[str]:
    code = f"import torch; from benchmarks.probes import {probe}; print(*{probe}(*{args!r}))"
    return subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ | environment).split()


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def first_steps(name: str, dtype: torch.dtype) -> list[float]:
    step = stepper(optim, name, "mlp", dtype)
    return [seconds(step) + seconds(step)]


def host_times(count: int, duration: float) -> list[float]:
    jit.run = jit.prepare = lambda launches, device: None
    plain, clipped, alone = (parameters([(256,)] * count, torch.float32) for _ in range(3))
    calls = {
        "plain": optim.AdamW(plain).step,
        "clipped": optim.AdamW(clipped, max_grad_norm=1.0).step,
        "alone": clipper(clip_grad_norm_, alone),
    }
    return [time / count for time in median_seconds(calls, duration).values()]


def scaling(count: int, grouped: bool) -> list[float]:
    optim.AdamW(parameters([(4,)], torch.float32)).step()  # imports and compiles
    params = parameters([(4,)] * count, torch.float32)
    groups = [{"params": [param]} for param in params] if grouped else params
    before, made = resident_bytes(), []
    times = [seconds(lambda: made.append(optim.AdamW(groups)))]
    (opt,) = made
    times += [seconds(opt.step), sum(seconds(opt.step) for _ in range(10)) / 10]
    size = resident_bytes() - before
    times.append(seconds(lambda: opt.load_state_dict(opt.state_dict())))
    return [total / count for total in (*times, size)]


def leaks(kind: str) -> list[int]:
    params = parameters([(4, 4)] * 4, torch.float32)
    opt = optim.Adagrad(params, max_grad_norm=1.0, nonfinite="skip")
    params[0].grad, params[1].grad = params[0].grad.to_sparse(1), params[1].grad.T
    if kind == "skipped":
        params[3].grad.fill_(torch.nan)
    elif kind == "refused":
        params[3].grad.data = torch.ones(3)

    def sizes_after(steps: int) -> list[int]:
        for _ in range(steps):
            with contextlib.suppress(RuntimeError) if kind == "refused" else contextlib.nullcontext():
                opt.step()
        return [resident_bytes(), sys.getallocatedblocks()]

    return [after - before for before, after in zip(sizes_after(2000), sizes_after(100_000), strict=True)]
