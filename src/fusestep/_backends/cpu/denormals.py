"""A detour around denormal numbers, for processors that stall on them.

State whose gradient stays zero decays into denormals, and rounding keeps it there. They are normal numbers in float64,
which has enough digits that a product, quotient or root, rounded back, has the very bits that float32 would give.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from llvmlite import ir

from fusestep._backends.cpu.emitter import F32, F64, I32, Emitter, constant, like
from fusestep._expressions import Graph

_STALLING = {"mul", "div", "sqrt", "lerp"}
_WITH_DENORMALS = (torch.float32, torch.bfloat16)  # float16's are normal in float32
_TINY = (127 - 106) << 23  # the bits of 2**-106, a millionth of which is denormal


def may_decay(graph: Graph, dtypes: Sequence[torch.dtype]) -> list[int]:
    """The columns to watch. Each costs a few instructions, so the first output, usually a weight, is left out."""
    written = sorted(column for column, _ in graph.element_outputs)
    return [column for column in written[1:] if dtypes[column] in _WITH_DENORMALS]


def any_tiny(e: Emitter, values: Sequence[Any]) -> Any:
    """Whether some lane of these float32 values is denormal, or nearly."""
    words = [e.bitcast(value, like(value, I32)) for value in values]
    one = constant(words[0], 1)
    sizes = (e.sub(e.shl(word, one), one) for word in words)  # the sign drops out, and zero becomes the largest
    smallest = reduce(lambda x, y: e.select(e.icmp_unsigned("<", x, y), x, y), sizes)
    lanes = e.icmp_unsigned("<", smallest, constant(one, 2 * _TINY - 1))
    mask = e.bitcast(lanes, ir.IntType(getattr(lanes.type, "count", 1)))
    return e.icmp_unsigned("!=", mask, mask.type(0))


class Detour:
    """Emits float32 operations, in float64 where they depend on an input that proves tiny."""

    def __init__(self, emitter: Emitter, inputs: Iterable[Any]) -> None:
        self.emitter = emitter
        self.is_suspect = {value: any_tiny(emitter, [value]) for value in inputs}

    def apply(self, op: str, *args: Any) -> Any:
        e = self.emitter
        flags = [self.is_suspect[arg] for arg in args if arg in self.is_suspect]
        if not flags:
            return e.apply(op, *args)
        flag = reduce(e.or_, flags)
        if op in _STALLING:
            result = e.either(flag, partial(self._widened, op, *args), partial(e.apply, op, *args))
        else:
            result = e.apply(op, *args)
        self.is_suspect[result] = flag
        return result

    def _widened(self, op: str, *args: Any) -> Any:
        e = self.emitter
        if op == "lerp":  # its sums must still round to float32
            return e.lerp(*args, multiply=partial(self._widened, "mul"))
        return e.convert(e.apply(op, *(e.convert(arg, F64) for arg in args)), F32)
