"""Time and memory of competing calls."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from operator import truediv

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]
Timer = Callable[[], float]  # takes a turn, and returns the seconds of one call

TURN_SECONDS = 0.02
FEWEST_ROUNDS = 7
SLOW_TURN, SLOW_ROUNDS = 0.3, 3  # a call that always takes so many seconds gets only so many turns


def when_idle() -> float:
    """Returns the time, once a GPU has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(call: Call) -> float:
    start = when_idle()
    call()
    return when_idle() - start


def in_rounds(timers: Mapping[str, Timer], seconds: float, now: Timer = when_idle) -> dict[str, float]:
    """Returns the first timer's median, and for each other, that times its median ratio to the first within a round.

    Two plain medians could come from a fast and a slow spell of the machine.
    """
    turns: dict[str, list[float]] = {name: [] for name in timers}
    rounds, stop = 0, now() + seconds
    while rounds < FEWEST_ROUNDS or now() < stop:
        for name, timer in timers.items():
            if rounds < SLOW_ROUNDS or min(turns[name]) < SLOW_TURN:
                turns[name].append(timer())
        rounds += 1
    first = next(iter(turns.values()), [])
    return {name: statistics.median(map(truediv, own, first)) * statistics.median(first) for name, own in turns.items()}


def back_to_back(call: Call, now: Timer = when_idle) -> float:
    """Takes a turn of calls in growing bursts: a GPU is waited for between those only, and never falls far behind."""
    count, elapsed, start = 0, 0.0, now()
    while elapsed < TURN_SECONDS:
        for _ in range(burst := count // 2 + 1):
            call()
        count += burst
        elapsed = now() - start
    return elapsed / count


def each_after(prepare: Call, call: Call) -> float:
    """Takes a turn in which each call follows work that is not timed."""
    times, stop = [], when_idle() + TURN_SECONDS
    while not times or when_idle() < stop:
        prepare()
        times.append(seconds_of(call))
    return statistics.median(times)


def peak_bytes(call: Call) -> int:
    """Returns the most tensor memory that a warm call holds at once, beyond what was there before."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would otherwise talk over the tables
    call()
    call()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
