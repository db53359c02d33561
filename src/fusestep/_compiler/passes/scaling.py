"""The passes that unscale and clip the gradient, and that skip a step."""

import math
import sys
from collections.abc import Collection
from functools import lru_cache
from typing import Any, Final, NamedTuple

import torch

from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import CACHE_SIZE, GRAD, Graph, Op, Operand, Role

NORM_EPSILON = 1e-6  # PyTorch's, so that both clip alike
TINY = 2.0**-100  # a smaller factor could vanish in float32


class Pass:
    """Bits that choose the passes for one step."""

    UNSCALE: Final = 1  # divides the gradient by the loss scale,
    STORE_UNSCALED: Final = 2  # and writes it back so
    CLIP: Final = 4  # multiplies it by the clipping factor,
    SPLIT_FACTOR: Final = 8  # in two parts, in case the factor is tiny
    SKIP: Final = 16  # keeps every old value if the statistics say to skip


class Statistics(NamedTuple):
    """What a step knows of its gradients. These are a step's first scalar arguments.

    Each is a float, a 0-dim tensor on the step's device, or a traced value. The methods serve all three.
    """

    scale: Any = 1.0  # of the loss
    found_inf: Any = 0.0  # the step is skipped if this is not zero,
    probe: Any = 0.0  # or if this is not finite
    max_norm: Any = math.inf
    norm: Any = 0.0  # C fills it in, at `Limit.NORM_PLACE`
    norm_scale: Any = 1.0  # what the norm has yet to be divided by

    def unscaled_norm(self) -> Any:
        """Returns the norm that the gradients have once they are unscaled."""
        is_unscaled = isinstance(self.norm_scale, float) and self.norm_scale == 1
        return self.norm if is_unscaled else self.norm * reciprocal(self.norm_scale)

    def skips(self) -> Any:
        """Returns whether the step is to be skipped."""
        return self.probe - self.probe + self.found_inf != 0  # NaN is not zero


def reciprocal(scale: Any) -> Any:
    """Returns `1 / scale`. A scale that has backed off to 0 is no error, as in PyTorch."""
    return math.inf if isinstance(scale, float) and not scale else 1 / scale


def clip_factor(max_norm: Any, norm: Any) -> Any:
    """Returns the factor that clips: at most 1, or NaN for a NaN norm. It takes floats, tensors and traced values."""
    factor = max_norm / (norm + NORM_EPSILON)
    if isinstance(factor, float):
        return 1.0 if factor > 1 else factor
    return factor.clamp(max=1.0)


def largest_norm_for_one_factor(max_norm: float, scale: float) -> float:
    """Returns the scaled norm up to which the clipping factor is surely not tiny. It is always finite."""
    return min(max_norm * scale / (2 * TINY) - scale, sys.float_info.max)


def multiply_in_two_parts(element: Value, factor: Value) -> Value:
    """Returns `element * factor`, for a factor that may be too small for float32."""
    first: Value = factor.tracer.apply(Op.WHERE, factor < TINY, TINY, 1.0)
    return element * first * (factor / first)


def needs_scaling(order: float, dtypes: Collection[torch.dtype]) -> bool:
    """Returns whether a norm's sum of powers could leave float64's range."""
    return order != math.inf and (order not in (1, 2) or torch.float64 in dtypes)


@lru_cache(CACHE_SIZE)
def norm_graph(order: float, is_scaled: bool) -> Graph:
    """Returns a graph whose first term is a tensor's norm. If scaled, its second is the largest magnitude."""
    tracer, operand = Tracer(), Operand(Role.TENSOR)
    x = tracer.load(operand)
    if is_scaled:
        largest = x.norm(math.inf)
        scale = largest.where((largest > 0) & (largest < math.inf), 1.0)
        tracer.total((x / scale).norm(order) * scale)
    tracer.total(largest if is_scaled else x.norm(order))
    return tracer.graph([operand], (), {})


_NAMES = tuple(f"step.{name}" for name in Statistics._fields)


@lru_cache(CACHE_SIZE)
def with_passes(graph: Graph, passes: int) -> Graph:
    """Returns the graph with the chosen passes around it. If there are any, it takes the `Statistics` first."""
    if not passes:
        return graph
    tracer = Tracer()
    statistics = Statistics(*map(tracer.scalar, _NAMES))
    grad = unscaled = tracer.load(GRAD)
    if passes & Pass.UNSCALE:
        grad = unscaled = grad * reciprocal(statistics.scale)
    if passes & Pass.CLIP:
        norm = statistics.unscaled_norm() if passes & Pass.UNSCALE else statistics.norm
        factor = clip_factor(statistics.max_norm, norm)
        grad = multiply_in_two_parts(grad, factor) if passes & Pass.SPLIT_FACTOR else grad * factor
    outputs = tracer.inline(graph, {GRAD: grad})
    if passes & Pass.STORE_UNSCALED:
        outputs[GRAD] = unscaled
    if passes & Pass.SKIP:
        outputs = {operand: tracer.load(operand).where(statistics.skips(), new) for operand, new in outputs.items()}
    return tracer.graph(graph.operands, _NAMES + graph.scalars, outputs)
