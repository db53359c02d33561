"""Orthogonalizes matrices by a Newton-Schulz iteration (Jordan et al., 2024), with as few products as is accurate."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.dtypes import widest_dtype
from fusestep._compiler.ir.stacks import has_bfloat16, is_thin
from fusestep._torch_internals.tensors import narrows_float32_products
from fusestep.optim._value import Value, map_matrices

Triple = tuple[float, float, float]
Coefficients = Sequence[float] | Sequence[Sequence[float]] | str

COEFFICIENTS, STEPS, EPS = (3.4445, -4.775, 2.0315), 5, 1e-7
# Polar Express (Amsel et al., 2025), with a safety margin of 1%.
_POLAR_EXPRESS = (
    (8.237312490495555, -23.157747414558198, 16.680568411445915),
    (4.082441999064835, -2.893047735332586, 0.5252849256975648),
    (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
    (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
    (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
    (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
    (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
    (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
)

_LARGEST_ERROR = 0.125  # the Gram matrix is recomputed before its rounding error can grow past this
_MOST_STRIPS, _LEAST_STRIP_ROWS = 4, 128  # with fewer rows, a strip's product is inefficient
_CALL_OVERHEAD = 1 << 23  # the fixed cost of a matrix product on a CPU, in multiply-adds


def orthogonalize(
    update: Value,
    coefficients: Any = COEFFICIENTS,
    steps: Any = STEPS,
    eps: Any = EPS,
    *,
    flatten: bool = True,
    splits: int = 1,
    transposed: bool = False,
) -> Value:
    """Returns an update with the singular values of each of its matrices brought near 1, as in Muon.

    It divides each by its norm, or by `eps` if that is larger, and calls `newton_schulz`. The keywords say which
    matrices the update holds, as for `map_matrices`.
    """
    if splits != 1:  # a kernel cannot take the norm of a slice
        view: dict[str, Any] = {"flatten": flatten, "splits": splits, "transposed": transposed}
        return map_matrices(_normalize_and_iterate, update, coefficients, steps, eps, **view)
    # Transposing commutes with the iteration.
    norms = update.norm() if flatten else update.norm(dim=(-2, -1), keepdim=True)
    return map_matrices(newton_schulz, update / norms.clamp(min=eps), coefficients, steps, flatten=flatten)


def _normalize_and_iterate(stack: Tensor, coefficients: Coefficients, steps: float, eps: float) -> Tensor:
    norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True, dtype=widest_dtype(stack.device))
    return newton_schulz(stack.div_(norms.clamp_(min=eps).to(stack.dtype)), coefficients, steps)


def read_coefficients(coefficients: Any) -> Triple | tuple[Triple, ...] | str:
    """Returns any form of the coefficients in plain tuples of floats, or raises with what they must be."""
    if isinstance(coefficients, str) and coefficients == "polar_express":
        return coefficients
    for read in (_triple, lambda triples: tuple(map(_triple, triples))):
        try:
            if result := read(coefficients):
                return result
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
    raise ValueError('must hold 3 numbers that are finite, or 3 for each iteration, or be "polar_express"')


def _triple(numbers: Any) -> Triple:
    a, b, c = (math.ldexp(number, 0) for number in numbers)  # unlike `float`, it refuses strings
    if not math.isfinite(a + b + c):
        raise ValueError
    return a, b, c


def _triples(coefficients: Coefficients, steps: int) -> list[Triple]:
    """Returns a triple for each iteration. If too few are given, the last one repeats."""
    try:
        read: Any = read_coefficients(coefficients)
    except ValueError as error:
        raise ValueError(f"the coefficients {error}, but are {coefficients!r}") from None
    triples = _POLAR_EXPRESS if isinstance(read, str) else read if isinstance(read[0], tuple) else [read]
    return [triples[min(step, len(triples) - 1)] for step in range(steps)]


def newton_schulz(stack: Tensor, coefficients: Coefficients = COEFFICIENTS, steps: float = STEPS) -> Tensor:
    """Applies `x -> a x + b x^3 + c x^5` so many times to the singular values of each matrix, which must be at most 1.

    `coefficients` are `(a, b, c)`, or such a triple for each step, or "polar_express".

    A step multiplies X by a polynomial P of its Gram matrix A, and the next Gram matrix is P A P. So for an oblong X,
    several steps can work on the small A alone, and their factors are applied to X at once.
    """
    left, is_tall = _triples(coefficients, int(steps)), stack.size(1) > stack.size(2)
    x = stack.to(product_dtype(stack))
    is_oblong = 2 * max(x.shape[1:]) > 3 * min(x.shape[1:])
    while left:
        run = _longest_run(x, [a for a, _, _ in left]) if is_oblong else 1
        factor, constant = _factor(_symmetric(x.mT, x) if is_tall else _symmetric(x, x.mT), left[:run])
        x = torch.baddbmm(x, *((x, factor) if is_tall else (factor, x)), beta=constant)
        left = left[run:]
    return x


# Lets `state_bits=8` apply to the momentum. Training reaches the same loss: see docs/storage.md.
newton_schulz.bears_8_bits = _normalize_and_iterate.bears_8_bits = True  # type: ignore[attr-defined]


def _factor(gram: Tensor, triples: list[Triple]) -> tuple[Tensor, float]:
    """Returns the product of some steps' polynomials less its constant term, and that term. Their sum loses digits."""
    a, b, c = triples[0]
    factor = term = _symmetric(gram, gram, c, gram, b)
    constant = a
    for triple in triples[1:]:
        half = _symmetric(term, gram, 1, gram, a)
        gram = _symmetric(half, term, 1, half, a)
        a, b, c = triple
        term = _symmetric(gram, gram, c, gram, b)
        factor = _symmetric(term, factor, 1, factor, a).add_(term, alpha=constant)
        constant *= a
    return factor, constant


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


def _longest_run(x: Tensor, slopes: list[float]) -> int:
    """Returns how many steps may share a Gram matrix. Each multiplies its rounding errors by its slope squared."""
    is_narrowed = x.dtype is torch.float32 and x.is_cpu and narrows_float32_products()
    error, run = torch.finfo(torch.bfloat16 if is_narrowed else x.dtype).eps * slopes[0] ** 2, 1
    while run < min(len(slopes), STEPS) and (error := error * slopes[run] ** 2) < _LARGEST_ERROR:
        run += 1
    return run


def product_dtype(stack: Tensor) -> torch.dtype:
    """Returns bfloat16 for a float32 stack where that is faster, and else the stack's own dtype."""
    is_faster = stack.dtype is torch.float32 and has_bfloat16(stack.device) and not is_thin(stack)
    return torch.bfloat16 if is_faster else stack.dtype
