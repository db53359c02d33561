"""Streams of gradients on which small state goes wrong, and how far Adam strays on them from float32."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

ELEMENTS, STEPS, LATE = 8192, 2000, 100  # the last so many steps count as late
DRIFT = 0.3
STREAMS = ("equal", "log-normal", "outliers", "rare outliers", "tiny", "idle")

Maker = Callable[[list[Tensor]], torch.optim.Optimizer]


class Errors(NamedTuple):
    """An optimizer's updates against the reference's."""

    largest_step: float  # a ratio, of the largest change of any element in any step
    late_size: float  # a ratio, of the root mean squares of the late updates
    distance: float  # the relative error of the whole distance moved, in the 2-norm


def gradients(stream: str, drift: float = DRIFT, steps: int = STEPS) -> Iterator[Tensor]:
    """Each element's gradient is its scale times the sum of fresh noise and a fixed mean, whose size is `drift`.

    equal: all scales are 1. log-normal: their logarithms have a deviation of 2. outliers: one in 16 is 1,000. rare
    outliers: those elements are 1,000 times the rest in one step of 100. tiny: all are 1e-7. idle: every other element
    has no gradient for the middle half of the steps.
    """
    generator = torch.Generator().manual_seed(0)
    mean, spread = torch.randn(2, ELEMENTS, generator=generator)
    for step in range(steps):
        grad = drift * mean + torch.randn(ELEMENTS, generator=generator)
        if stream == "log-normal":
            grad *= (2 * spread).exp()
        elif stream == "outliers":
            grad[::16] *= 1000
        elif stream == "rare outliers":
            grad[::16] *= 1 + 999 * (torch.rand(ELEMENTS // 16, generator=generator) < 0.01)
        elif stream == "tiny":
            grad *= 1e-7
        elif stream == "idle" and steps <= 4 * step < 3 * steps:
            grad[::2] = 0
        yield grad


def errors(reference: Maker, makers: Mapping[str, Maker], grads: Iterator[Tensor]) -> dict[str, Errors]:
    """Gives all optimizers the same gradients. Updates start from weights of zero, and so keep their digits."""
    params = torch.zeros(1 + len(makers), ELEMENTS)
    own = [torch.nn.Parameter(row) for row in params]
    optimizers = [make([param]) for make, param in zip([reference, *makers.values()], own, strict=True)]
    moved, largest, squares = torch.zeros_like(params), torch.zeros(len(params)), []
    for grad in grads:
        for param, optimizer in zip(own, optimizers, strict=True):
            param.grad = grad.clone()
            optimizer.step()
        moved += params
        largest = largest.maximum(params.abs().amax(1))
        squares.append(params.square().sum(1))
        params.zero_()
    late = torch.stack(squares[-LATE:]).sum(0).sqrt()
    found = torch.stack([largest / largest[0], late / late[0], (moved - moved[0]).norm(dim=1) / moved[0].norm()], 1)
    return {name: Errors(*row) for name, row in zip(makers, found[1:].tolist(), strict=True)}
