"""Time and memory of competing calls."""

import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate

from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]

TURN_SECONDS = 0.02
FEWEST_ROUNDS = 9


def median_seconds(calls: Mapping[str, Call], seconds: float) -> dict[str, float]:
    """The calls take short turns, so that a noisy machine slows them all alike."""
    for call in calls.values():
        call()
        call()
    rounds: list[dict[str, float]] = []
    stop = time.perf_counter() + seconds
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < stop:
        rounds.append({name: _turn(call) for name, call in calls.items()})
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def _turn(call: Call) -> float:
    count, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < TURN_SECONDS:
        call()
        count += 1
        elapsed = time.perf_counter() - start
    return elapsed / count


def peak_bytes(call: Call) -> int:
    """The most tensor memory that a warm call holds at once, beyond what was there before."""
    call()
    call()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
