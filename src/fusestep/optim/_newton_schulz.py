"""Orthogonalizes matrices by a Newton-Schulz iteration (Jordan et al., 2024), with as few products as is accurate."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusestep._torch_internals.tensors import narrows_float32_products
from fusestep.optim._value import Value, map_matrices

COEFFICIENTS, STEPS, EPS = (3.4445, -4.775, 2.0315), 5, 1e-7

_LARGEST_ERROR = 0.05  # the Gram matrix is recomputed before its rounding error can grow past this
_MOST_STRIPS, _LEAST_STRIP_ROWS = 4, 128  # with fewer rows, a strip's product is inefficient
_CALL_OVERHEAD = 1 << 23  # the fixed cost of a matrix product on a CPU, in multiply-adds
# A matrix is thin if its shorter side is at most this. On a CPU, float32 is then faster than bfloat16: its products
# have less overhead, and more steps can share a Gram matrix.
_LARGEST_THIN_SIDE = 64


def orthogonalize(update: Value, coefficients: Any = COEFFICIENTS, steps: Any = STEPS, eps: Any = EPS) -> Value:
    """Returns an update with its singular values brought near 1, as in Muon. It is the rule's use of `map_matrices`."""
    return map_matrices(newton_schulz, update / update.norm().clamp(min=eps), coefficients, steps)


def newton_schulz(stack: Tensor, coefficients: Sequence[float] = COEFFICIENTS, steps: float = STEPS) -> Tensor:
    """Applies `x -> a x + b x^3 + c x^5` so many times to the singular values of each matrix, which must be at most 1.

    A step multiplies X by a polynomial P of its Gram matrix A, and the next Gram matrix is P A P. So for an oblong X,
    several steps can work on the small A alone, and their factors are applied to X at once. It overwrites the stack.
    """
    (a, b, c), left = map(float, coefficients), int(steps)
    is_tall = stack.size(1) > stack.size(2)
    x = stack.to(product_dtype(stack))
    longest = _longest_run(x, a) if 2 * max(x.shape[1:]) > 3 * min(x.shape[1:]) else 1
    while left:
        run = min(left, longest)
        factor = _factor(_symmetric(x.mT, x) if is_tall else _symmetric(x, x.mT), a, b, c, run)
        x = torch.baddbmm(x, *((x, factor) if is_tall else (factor, x)), beta=a**run)
        left -= run
    return x


def _factor(gram: Tensor, a: float, b: float, c: float, steps: int) -> Tensor:
    """Returns the product of some steps' polynomials, less its constant term, beside which it would lose digits."""
    factor = term = _symmetric(gram, gram, c, gram, b)
    for done in range(1, steps):
        half = _symmetric(term, gram, 1, gram, a)
        gram = _symmetric(half, term, 1, half, a)
        term = _symmetric(gram, gram, c, gram, b)
        factor = _symmetric(term, factor, 1, factor, a).add_(term, alpha=a**done)
    return factor


def _symmetric(left: Tensor, right: Tensor, alpha: float = 1, added: Tensor | None = None, beta: float = 0) -> Tensor:
    """Returns `alpha * left @ right + beta * added`, which must be symmetric, as all polynomials of a Gram matrix are.

    A CPU computes a large one in strips that end at the diagonal, and mirrors them.
    """
    count, size, depth = left.shape
    # With n strips, the cost is size**2 * depth * (1 + 1 / n) / 2 + n * _CALL_OVERHEAD. The square root minimizes it.
    strips = min(round(size * math.sqrt(depth / _CALL_OVERHEAD / 2)), size // _LEAST_STRIP_ROWS, _MOST_STRIPS)
    if not left.is_cpu or strips < 2:
        return left @ right if added is None else torch.baddbmm(added, left, right, beta=beta, alpha=alpha)
    results = left.new_empty(count, size, size) if added is None else added.clone()
    height = 16 * math.ceil(size / strips / 16)
    for index, result in enumerate(results):  # one by one, since a batched product copies slices of bfloat16
        for top in range(0, size, height):
            rows, columns = slice(top, top + height), slice(top + height)
            result[rows, columns].addmm_(left[index, rows], right[index, :, columns], beta=beta, alpha=alpha)
            result[:top, rows] = result[rows, :top].T
    return results


def _longest_run(x: Tensor, slope: float) -> int:
    """Returns how many steps may share a Gram matrix. Each multiplies its rounding errors by the slope squared."""
    is_narrowed = x.dtype is torch.float32 and x.is_cpu and narrows_float32_products()
    error, run = torch.finfo(torch.bfloat16 if is_narrowed else x.dtype).eps * slope**4, 1
    while error < _LARGEST_ERROR and run < STEPS:
        error, run = error * slope**2, run + 1
    return run


def product_dtype(stack: Tensor) -> torch.dtype:
    """Returns bfloat16 for a float32 stack where that is faster, and else the stack's own dtype."""
    is_thin = stack.is_cpu and min(stack.shape[1:]) <= _LARGEST_THIN_SIDE
    is_faster = stack.dtype is torch.float32 and has_bfloat16(stack.device) and not is_thin
    return torch.bfloat16 if is_faster else stack.dtype


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Returns whether a device multiplies bfloat16 matrices in hardware. An unknown one is taken to."""
    if device.type == "cpu":
        features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        return torch.backends.mkldnn.is_available() and any(map(features.get, ("avx512_bf16", "amx_bf16", "bf16")))
    if device.type == "cuda" and not torch.version.hip:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return True
