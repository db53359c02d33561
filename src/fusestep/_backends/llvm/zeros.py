"""Skips the stretches in which the gradient is zero, for a graph that changes nothing there.

The dense gradient of an embedding table is nearly all such stretches, and then only the gradient is read.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from llvmlite import ir

from fusestep._backends.llvm.emitter import I64, Emitter
from fusestep._backends.llvm.streams import Stream
from fusestep._compiler.ir import PARAM, Domain, Graph, Op

_SHORTEST, _LONGEST = 4, 512  # vectors that are stepped between two looks at the gradient


def is_harmless(e: Emitter, graph: Graph, uniforms: Mapping[int, Any], working: Any) -> Any:
    """Emits whether a zero gradient changes no bit under this step's uniforms.

    The graph is tried where it is most fragile: on state of 0, by which an `eps` of 0 would divide, and on a weight of
    -0, whose sign `maximize` would flip. A clipping factor of NaN shows there too.
    """

    def start_of(name: str) -> Any:
        return working(-0.0 if name == PARAM.name else 0.0)

    values, word = dict(uniforms), ir.IntType(64 if isinstance(working, ir.DoubleType) else 32)
    for index, node in graph.nodes_in(Domain.ELEMENT):
        args = [values[arg] for arg in node.args]
        values[index] = start_of(node.label) if node.op is Op.LOAD else e.apply(node.op, *args)
    pairs = [(values[index], start_of(graph.operands[place].name)) for place, index in graph.element_outputs]
    return reduce(e.and_, (e.icmp_unsigned("==", *(e.bitcast(x, word) for x in pair)) for pair in pairs))


def loop(
    e: Emitter, begin: Any, end: Any, lanes: int, gradient: Stream, may_skip: Any, run: Callable[[Any, Any], Any]
) -> Any:
    """Emits `run(first, last)` for stretches of whole vectors, less some of +0 gradient. Returns the next index.

    Stretches double in length while no zeros turn up, so an ordinary gradient is hardly looked at.
    """
    last = e.sub(end, e.urem(e.sub(end, begin), I64(lanes)))
    shortest, longest, size = I64(_SHORTEST * lanes), I64(_LONGEST * lanes), lanes * gradient.itemsize

    def stretch(at: Any, length: Any) -> tuple[Any, Any]:
        words = e.load(e.at(gradient.base, gradient.stored, at), typ=ir.VectorType(I64, size // 8), align=1)
        nonzero = e.bitcast(e.icmp_unsigned("!=", words, words.type(None)), ir.IntType(size // 8))
        skips = e.and_(may_skip, e.icmp_unsigned("==", nonzero, nonzero.type(0)))
        following = e.either(
            skips, lambda: e.add(at, I64(lanes)), lambda: run(at, e.intrinsic("smin", e.add(at, length), last))
        )
        return following, e.select(skips, shortest, e.intrinsic("smin", e.add(length, length), longest))

    return e.repeat(lambda at, _: e.icmp_signed("<", at, last), stretch, begin, shortest)[0]
