"""A detour around denormal numbers, for processors that stall on them.

State whose gradient stays zero decays into denormals, and rounding keeps it there. They are normal numbers in float64,
which has enough digits that a product, quotient or root, rounded back, has the very bits that float32 would give.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial, reduce
from typing import Any

import torch
from llvmlite import ir

from fusestep._backends.llvm.emitter import F32, F64, I32, I64, Emitter, constant, is_integer, like
from fusestep._compiler.ir import Domain, DType, Graph, Op

Inputs = dict[int, Any]  # the vectors that a graph's operands hold at one place

_STALLING = {Op.MUL, Op.DIV, Op.SQRT, Op.LERP}
_SMALLEST_NORMAL = 1 << 23  # as bits
_SAMPLED = 17  # one vector in so many; a prime, so that samples fall on every column of a matrix


def may_meet(graph: Graph, dtypes: Collection[torch.dtype]) -> bool:
    """Returns whether a kernel in float32 could stall. The denormals of float16 are normal there."""
    has_denormals = torch.float32 in dtypes or torch.bfloat16 in dtypes
    nodes = graph.nodes_in(Domain.ELEMENT)
    return has_denormals and any(node.op in _STALLING and node.dtype is DType.FLOAT for _, node in nodes)


def loop(e: Emitter, begin: Any, end: Any, lanes: int, load: Callable[[Any], Inputs], body: Callable[..., None]) -> Any:
    """Emits `body(at, inputs, apply)` for each whole vector of float32, and returns the next index.

    Looking at every vector would slow healthy tensors, so that begins only once a sample has shown a denormal.
    """
    done = e.append_basic_block()

    def usual(at: Any, next_sample: Any) -> Any:
        inputs, is_sample = load(at), e.icmp_signed("==", at, next_sample)
        with e.if_then(is_sample, likely=False), e.if_then(_any_denormal(e, inputs.values()), likely=False):
            e.loop(at, end, lanes, wary)
            e.branch(done)
        body(at, inputs, e.apply)
        return [e.select(is_sample, e.add(at, I64(_SAMPLED * lanes)), next_sample)]

    def wary(at: Any) -> None:
        inputs = load(at)
        with e.if_else(_any_denormal(e, inputs.values())) as (found, none):
            with found:
                body(at, inputs, _Detour(e, inputs.values()).apply)
            with none:
                body(at, inputs, e.apply)

    e.loop(begin, end, lanes, usual, begin)
    e.branch(done)
    e.position_at_end(done)
    return e.sub(end, e.urem(e.sub(end, begin), I64(lanes)))


def _any_denormal(e: Emitter, vectors: Iterable[Any]) -> Any:
    words = [e.bitcast(vector, like(vector, I32)) for vector in vectors if not is_integer(vector)]
    if not words:
        return ir.IntType(1)(0)
    one = constant(words[0], 1)
    sizes = (e.sub(e.shl(word, one), one) for word in words)  # the sign drops out, and zero becomes the largest
    smallest = reduce(lambda x, y: e.select(e.icmp_unsigned("<", x, y), x, y), sizes)
    lanes = e.icmp_unsigned("<", smallest, constant(one, 2 * _SMALLEST_NORMAL - 1))
    mask = e.bitcast(lanes, ir.IntType(lanes.type.count))
    return e.icmp_unsigned("!=", mask, mask.type(0))


class _Detour:
    """Emits float32 operations, in float64 where they depend on an input that holds a denormal."""

    def __init__(self, emitter: Emitter, inputs: Iterable[Any]) -> None:
        self.emitter = emitter
        self.is_suspect = {vector: _any_denormal(emitter, [vector]) for vector in inputs if not is_integer(vector)}

    def apply(self, op: Op, *args: Any) -> Any:
        e = self.emitter
        flags = [self.is_suspect[arg] for arg in args if arg in self.is_suspect]
        if not flags:
            return e.apply(op, *args)
        flag = reduce(e.or_, flags)
        if op in _STALLING and not is_integer(args[0]):
            result = e.either(flag, partial(self._widened, op, *args), partial(e.apply, op, *args))
        else:
            result = e.apply(op, *args)
        self.is_suspect[result] = flag
        return result

    def _widened(self, op: Op, *args: Any) -> Any:
        e = self.emitter
        if op is Op.LERP:  # its sums must still round to float32
            return e.lerp(*args, multiply=partial(self._widened, Op.MUL))
        return e.convert(e.apply(op, *(e.convert(arg, F64) for arg in args)), F32)
