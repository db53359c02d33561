"""Bounds on a graph's values, from bounds on its inputs. NaN is left out of account."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce

from fusestep._compiler.ir.graph import Graph
from fusestep._compiler.ir.ops import Op

Interval = tuple[float, float]

ANY: Interval = (-math.inf, math.inf)
NONNEGATIVE: Interval = (0.0, math.inf)


def intervals(graph: Graph, inputs: Mapping[str, Interval]) -> list[Interval]:
    """Returns each node's bounds. `inputs` has those of some operands and scalar arguments, by their names."""
    found: list[Interval] = []
    for index, node in enumerate(graph.nodes):
        if node.op is Op.CONSTANT:
            low, high = node.constant, node.constant
        elif not node.args:
            low, high = inputs.get(node.label, ANY)
        elif node.op is Op.MUL:  # `c * x * x` holds a square, though no node does
            powers = parts_of(graph, index, Op.MUL)
            low, high = reduce(_product, (found[arg] if power % 2 else NONNEGATIVE for arg, power in powers.items()))
            if max(powers.values()) > 1:  # of a power, only the sign was kept
                low, high = 0.0 if low >= 0 else -math.inf, 0.0 if high <= 0 else math.inf
        else:
            low, high = _apply(node.op, [found[arg] for arg in node.args])
        found.append((low, high) if low <= high else ANY)
    return found


def parts_of(graph: Graph, index: int, *ops: Op) -> Counter[int]:
    """Takes a product or a sum apart, at the operations `ops`. Returns how often each node occurs in it."""
    parts = Counter([index])
    for at in range(index, -1, -1):
        if at in parts and graph.nodes[at].op in ops:
            times = parts.pop(at)
            for arg in graph.nodes[at].args:
                parts[arg] += times
    return parts


def _apply(op: Op, args: Sequence[Interval]) -> Interval:
    lows, highs = zip(*args, strict=True)
    match op:
        case Op.ADD:
            return sum(lows), sum(highs)
        case Op.SUB:
            return lows[0] - highs[1], highs[0] - lows[1]
        case Op.NEG:
            return -highs[0], -lows[0]
        case Op.MAXIMUM:
            return max(lows), max(highs)
        case Op.MINIMUM:
            return min(lows), min(highs)
        case Op.WHERE:
            return min(lows[1:]), max(highs[1:])
        case Op.LERP if lows[2] >= 0 and highs[2] <= 1:
            return min(lows[:2]), max(highs[:2])
        case Op.DETACH:
            return args[0]
        case Op.LT | Op.LE | Op.EQ | Op.NE:
            return 0.0, 1.0
        case Op.ABS | Op.SQRT | Op.EXP:
            return NONNEGATIVE
        case Op.DIV | Op.SIGN if min(lows) >= 0:
            return NONNEGATIVE
        case Op.POW if lows[0] >= 0:
            return NONNEGATIVE
    return ANY


def _product(x: Interval, y: Interval) -> Interval:
    corners = [a * b if a and b else 0.0 for a in x for b in y]  # a bound of infinity is never reached
    return min(corners), max(corners)
