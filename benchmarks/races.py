"""Checks each contender's result, and times those that are right."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.measuring import Call, back_to_back, in_rounds

OURS = "fusestep"
MISSING, FAILED, WRONG, NOT_RUN = "missing", "failed", "wrong", "not run"  # what stands in place of a time
EXACT, ROUNDED = 0.05, 0.15  # tolerances. PyTorch's norm of a large gradient is itself inexact
SAMPLE = 2**16  # elements of each tensor that are compared

# The second gradient is larger and opposite. Without that, Adam's steps would show neither its clipping nor its betas.
FACTORS = 1.0, -4.0

Times = dict[str, float | str]
Rows = Iterator[dict[str, Any]]  # a table's records: labels, numbers, and Times under the key "seconds"


class Contender(NamedTuple):
    params: list[Tensor]
    step: Call


Makers = Mapping[str, Callable[[], Contender] | None]  # None is a contender that is not to be run
Trial = Callable[[Contender], Tensor]  # gives a contender some work, and returns a sample of the result


@cache
def _noise() -> Tensor:
    return torch.randn(2**20, generator=torch.Generator().manual_seed(0))


def fill_with_noise(tensor: Tensor, seed: int, scale: float) -> Tensor:
    """Fills a contiguous tensor with the same values for the same seed. Copying is much faster than drawing."""
    for number, chunk in enumerate(tensor.view(-1).split(2**19 - 1)):
        start = (seed * 104729 + number * 7919) % 2**19
        chunk.copy_(_noise()[start : start + len(chunk)]).mul_(scale)
    return tensor


def sample(tensors: list[Tensor]) -> Tensor:
    """Returns a copy of evenly spaced elements of each tensor."""
    return torch.cat([tensor.detach().flatten()[:: tensor.numel() // SAMPLE | 1].float().cpu() for tensor in tensors])


def changes(contender: Contender, set_gradients: Callable[[float], object], read: Any = sample) -> Tensor:
    """Takes two steps, and returns a sample of what each did to the weights."""
    weights = [read(contender.params)]
    for factor in FACTORS:
        set_gradients(factor)
        contender.step()
        weights.append(read(contender.params))
    return torch.stack(weights).diff(dim=0)


def on_noise(contender: Contender) -> Tensor:
    """The usual trial: two steps on random gradients."""

    def set_gradients(factor: float) -> None:
        for index, param in enumerate(contender.params):
            grad = torch.empty_like(param) if param.grad is None else param.grad
            param.grad = fill_with_noise(grad, 2 * index + 1, factor)

    return changes(contender, set_gradients)


def on_gradients(contender: Contender) -> Tensor:
    """The trial of a call that changes only gradients."""
    contender.step()
    return sample([param.grad for param in contender.params])


def agrees(found: Tensor, expected: Tensor, tolerance: float = EXACT) -> bool:
    """Nothing agrees with a reference that did nothing."""
    return found.shape == expected.shape and bool((found - expected).norm() < tolerance * expected.norm())


def checked(makers: Makers, trial: Trial = on_noise, tolerance: float = EXACT) -> dict[str, Call | str]:
    """Returns each contender's step, or why it does not count. The first peer that runs is the reference for all."""
    steps: dict[str, Call | str] = dict.fromkeys(makers, NOT_RUN)
    results = {}
    for label, make in makers.items():
        try:
            if make:
                contender = make()
                results[label], steps[label] = trial(contender), contender.step
        except ModuleNotFoundError:
            steps[label] = MISSING
        except Exception:
            traceback.print_exc()
            steps[label] = FAILED
    expected = next((result for label, result in results.items() if label != OURS), None)
    if expected is None:
        return steps
    return steps | {label: WRONG for label, result in results.items() if not agrees(result, expected, tolerance)}


def timed(steps: Mapping[str, Call | str], seconds: float, turn: Callable[[Call], float] = back_to_back) -> Times:
    """Replaces each step by its time."""
    timers = {label: partial(turn, step) for label, step in steps.items() if callable(step)}
    times = in_rounds(timers, seconds)
    return {label: times.get(label, step) for label, step in steps.items()}
