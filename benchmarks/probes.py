"""Measurements that need a process of their own. Memory is read from Linux's /proc."""

import contextlib
import gc
import mmap
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.contenders import clipper, in_turn, parameters, stepper
from benchmarks.measuring import Call, median_seconds
from benchmarks.stand_in import install_driver
from fusestep import clip_grad_norm_, optim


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


def host_times(counts: tuple[int, ...], duration: float) -> list[float]:
    """For each count: a step, a clipped step and clipping, each by fusestep and then by PyTorch on the CPU."""
    install_driver("sm_90")
    times = []
    for count in counts:
        plain, clipped, alone, *theirs = (parameters([(8,)] * count, torch.float32) for _ in range(6))
        fused, fused_clipped = (torch.optim.AdamW(params, fused=True).step for params in theirs[:2])
        clip, clip_alone = (clipper(torch.nn.utils.clip_grad_norm_, params, foreach=True) for params in theirs[1:])
        calls = [optim.AdamW(plain).step, fused, optim.AdamW(clipped, max_grad_norm=1.0).step]
        calls += [in_turn(clip, fused_clipped), partial(clip_grad_norm_, alone, 1.0), clip_alone]
        times += median_seconds(dict(enumerate(calls)), duration).values()
    return times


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
