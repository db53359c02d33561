"""Time and memory of competing calls."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from operator import truediv
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
Rows = Iterator[list[str]]

TURN_SECONDS = 0.02
FEWEST_ROUNDS = 9
SLOW_TURN, SLOW_ROUNDS = 0.3, 3  # a call that always takes so many seconds gets only so many turns


def _when_idle() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(
    calls: Mapping[Any, Call], seconds: float, now: Callable[[], float] = _when_idle
) -> dict[Any, float]:
    """The calls take short turns, so that a noisy machine slows them all alike."""
    for call in calls.values():
        call()
        call()
    return in_rounds({name: partial(_turn, call, now) for name, call in calls.items()}, seconds, now)


def in_rounds(
    timers: Mapping[Any, Callable[[], float]], seconds: float, now: Callable[[], float] = _when_idle
) -> dict[Any, float]:
    """The first timer's median, and for each other that times its median ratio to the first within a round.

    Two plain medians could come from a fast and a slow spell of the machine.
    """
    turns: dict[Any, list[float]] = {name: [] for name in timers}
    rounds, stop = 0, now() + seconds
    while rounds < FEWEST_ROUNDS or now() < stop:
        for name, timer in timers.items():
            if rounds < SLOW_ROUNDS or min(turns[name]) < SLOW_TURN:
                turns[name].append(timer())
        rounds += 1
    first = next(iter(turns.values()))
    ratios = {name: statistics.median(map(truediv, times, first)) for name, times in turns.items()}
    return {name: ratio * statistics.median(first) for name, ratio in ratios.items()}


def _turn(call: Call, now: Callable[[], float]) -> float:
    """Calls come in growing bursts: a GPU is waited for between those only, and never falls far behind."""
    count, elapsed, start = 0, 0.0, now()
    while elapsed < TURN_SECONDS:
        for _ in range(burst := count // 2 + 1):
            call()
        count += burst
        elapsed = now() - start
    return elapsed / count


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def against_ours(calls: dict[str, Call], seconds: float) -> list[str]:
    return cells_against_first(median_seconds(calls, seconds))


def cells_against_first(times: Mapping[Any, float]) -> list[str]:
    ours, *peers = times.values()
    return [duration(ours), *(f"{peer / ours:.2f}×" for peer in peers)]


def peak_bytes(call: Call) -> int:
    """The most tensor memory that a warm call holds at once, beyond what was there before."""
    call()
    call()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
