"""Lowers a graph to the two functions that C calls: its prologue and its element loop."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from llvmlite import ir

from fusestep._backends.dtypes import working_dtype
from fusestep._backends.llvm import denormals, zeros
from fusestep._backends.llvm.blocks import Blocks, uses_blocks
from fusestep._backends.llvm.emitter import F32, F64, I32, I64, POINTER, Emitter, like
from fusestep._backends.llvm.jit import Target
from fusestep._backends.llvm.loops import Loops, Nest, loops_of
from fusestep._backends.llvm.streams import STORED, PairedStream, Stream, float16_conversions
from fusestep._compiler.ir import GRAD, Domain, DType, Graph, Node, Op
from fusestep._compiler.ir.properties import can_skip_zeros, fits_bfloat16
from fusestep._compiler.schedule import schedule

VECTOR_BYTES = 64  # LLVM splits a vector that is wider than the processor's


def result_count(graph: Graph, on_rows: bool = False) -> int:
    """Returns how many float64 results the prologue has: each scalar output, and then each uniform."""
    if on_rows and graph.needs_schedule:
        return sum(result_count(sweep.graph) for sweep in schedule(graph).sweeps)
    return len(graph.scalar_outputs) + len(graph.uniforms)


def build(
    graph: Graph, dtypes: Sequence[torch.dtype], target: Target, on_rows: bool = False, loops: Loops | None = None
) -> ir.Module:
    """Returns the module for operands of these dtypes. With `on_rows`, it is for one row at a time.

    With `loops`, the graph is a sweep's, whose temporaries have no `dtypes`.
    """
    module = ir.Module()
    scalar = Emitter(module, "prologue", ir.VoidType(), [POINTER] * 3)
    e = Emitter(module, "element_loop", ir.VoidType(), [POINTER, POINTER, I64, I64, I64])
    pointers = [e.item(e.function.args[0], POINTER, place) for place in range(len(graph.operands) + bool(loops))]
    if on_rows and graph.needs_schedule:
        _sweeps_of_a_row(scalar, e, graph, dtypes, target, pointers)
    else:
        _prologue(scalar, graph, target, 0, len(graph.operands))
        _element_loop(e, graph, dtypes, target, 0, pointers, on_rows, loops)
    scalar.ret_void()
    e.ret_void()
    return module


def _sweeps_of_a_row(
    scalar: Emitter, e: Emitter, graph: Graph, dtypes: Sequence[torch.dtype], target: Target, pointers: list[Any]
) -> None:
    """Emits all sweeps of a graph whose reductions stay within a row. For one row, each temporary is one variable."""
    variables: dict[int, Any] = {}
    first_result = result_count(graph, True)
    for sweep in schedule(graph).sweeps:
        first_result -= result_count(sweep.graph)  # the last sweep has the scalar outputs, which have to come first
        for _, temporary, is_written in sweep.accesses():
            if is_written:
                variables[temporary.node] = e.variable(F64)
                e.store(F64(-math.inf if temporary.op is Op.AMAX else 0.0), variables[temporary.node])
        loops, _ = loops_of(sweep, [1], 0) if sweep.domain is Domain.ELEMENT else loops_of(sweep, [0], 1)
        temporaries = [variables.get(temporary.node) for temporary in sweep.temporaries]
        _prologue(scalar, sweep.graph, target, first_result, len(graph.operands))
        _element_loop(e, sweep.graph, dtypes, target, first_result, [*pointers, *temporaries, None], True, loops)


def _prologue(e: Emitter, graph: Graph, target: Target, first_result: int, last_state: int) -> None:
    """Operands beyond `last_state` read that one. They are a row's width, which follows the entry's state."""
    scalars, state, results = e.function.args
    values: dict[int, Any] = {}
    for index, node in graph.nodes_in(Domain.TENSOR):
        if node.op is Op.CONSTANT:
            values[index] = (I32 if node.dtype is DType.INT else F64)(node.constant)
        elif node.op is Op.SCALAR:
            values[index] = e.item(scalars, F64, graph.scalars.index(node.label))
        elif node.op is Op.LOAD:
            values[index] = e.item(state, F64, min(graph.positions[node.label], last_state))
        else:
            values[index] = _apply(e, e.apply, node, [values[arg] for arg in node.args], F64, target)
    for slot, index in enumerate([*(index for _, index in graph.scalar_outputs), *graph.uniforms], first_result):
        value = e.sitofp(values[index], F64) if graph.nodes[index].dtype is DType.INT else values[index]
        e.store(value, e.at(results, F64, slot))


def _element_loop(
    e: Emitter,
    graph: Graph,
    dtypes: Sequence[torch.dtype],
    target: Target,
    first_result: int,
    pointers: list[Any],
    on_rows: bool,
    loops: Loops | None,
) -> None:
    _, results, position, end, first_index = e.function.args
    per_element = {
        place: dtype
        for place, dtype in enumerate(dtypes)
        if graph.operands[place].domain in (Domain.ELEMENT, Domain.BLOCK)
    }
    working = torch.float64 if loops and loops.is_wide else working_dtype(per_element.values())
    widest, in_blocks = VECTOR_BYTES // working.itemsize, uses_blocks(graph)
    if loops and loops.depth == 1 and len(graph.nodes) <= 2 and not on_rows:  # a plain sum waits for its additions
        widest *= 2
    has_short_runs = on_rows or (loops and loops.depth > 1 and not in_blocks)
    widths = (widest, widest // 4, 1) if has_short_runs else (widest, 1)
    is_paired = set(per_element.values()) == {torch.bfloat16} and target.instruction_set == "AVX2"
    is_paired &= not (loops or in_blocks)  # reductions and 8-bit blocks need a vector's elements in order
    kind = PairedStream if is_paired else Stream
    streams: dict[int, Any] = {
        place: kind(e, pointers[place], dtype, target, not on_rows) for place, dtype in per_element.items()
    }
    nest = Nest(e, graph, loops, pointers, widths) if loops else None
    streams |= nest.streams if nest else {}
    nodes = graph.nodes_in(Domain.ELEMENT)
    loads = {index: streams[graph.positions[node.label]] for index, node in nodes if node.op is Op.LOAD}

    def uniform(slot: int, node: Node) -> Any:
        if node.dtype is DType.FLOAT:
            return e.convert(e.item(results, F64, slot), STORED[working])
        # As immediates, integer constants need no registers, and shifts by them are cheaper.
        return I32(node.constant) if node.op is Op.CONSTANT else e.fptosi(e.item(results, F64, slot), I32)

    def load(lanes: int, at: Any) -> dict[int, Any]:
        return {index: stream.load(at, lanes, STORED[working]) for index, stream in loads.items()}

    def evaluate(index: int, args: list[Any], at: Any, lanes: int, apply: Callable[..., Any] = e.apply) -> Any:
        node = graph.nodes[index]
        if node.op is Op.LOAD:
            return streams[graph.positions[node.label]].load(at, lanes, STORED[working])
        if node.op is Op.INDEX:
            order = PairedStream.ORDER if is_paired and lanes == PairedStream.LANES else range(lanes)
            first = e.splat(e.trunc(e.add(first_index, at), I32), lanes)
            return e.add(first, first.type(list(order))) if lanes > 1 else first
        if node.op in (Op.MAXIMUM, Op.MINIMUM) and _is_ordinary_float(graph.nodes[node.args[1]]):  # one instruction
            return e.select(e.fcmp_ordered("<" if node.op is Op.MAXIMUM else ">", *args), *args[::-1])
        return _apply(e, apply, node, args, STORED[working], target)

    def store(place: int, index: int, at: Any, value: Any) -> None:
        streams[place].store(at, value, fits_bfloat16(graph, index))

    def body(lanes: int, splats: dict[int, Any], at: Any, inputs: dict[int, Any], apply: Callable[..., Any]) -> None:
        values = splats | inputs
        for index, node in nodes:
            if index not in inputs:
                values[index] = evaluate(index, [values[arg] for arg in node.args], at, lanes, apply)
        for place, index in graph.element_outputs:
            store(place, index, at, values[index])

    slots = enumerate(graph.uniforms, first_result + len(graph.scalar_outputs))
    uniforms = {index: uniform(slot, graph.nodes[index]) for slot, index in slots}
    may_stall = (
        target.stalls_on_denormals and working is torch.float32 and denormals.may_meet(graph, per_element.values())
    )

    def splats_of(lanes: int) -> dict[int, Any]:
        splats = {index: e.splat(value, lanes) for index, value in uniforms.items()}
        for index in {node.args[2] for _, node in nodes if node.op is Op.LERP} & splats.keys():
            e.prepare_lerp(splats[index])
        return splats

    def body_for(lanes: int) -> Callable[..., None]:
        return partial(body, lanes, splats_of(lanes))

    def run(position: Any, end: Any) -> None:
        # One body serves whole vectors and the tail, so an element's result does not depend on its place.
        for lanes in widths:
            loop = denormals.loop if may_stall and lanes == widest else _loop
            vectors = partial(loop, e, lanes=lanes, load=partial(load, lanes), body=body_for(lanes))
            if lanes == widest and not on_rows and can_skip_zeros(graph):
                may_skip = zeros.is_harmless(e, graph, uniforms, STORED[working])
                position = zeros.loop(e, position, end, lanes, streams[graph.positions[GRAD.name]], may_skip, vectors)
            else:
                position = vectors(position, end)

    over = (
        partial(Blocks(e, graph, splats_of, STORED[working], evaluate, store).loop, lanes=widest) if in_blocks else run
    )
    if nest:
        nest.emit(position, end, over, lambda lanes, at: body_for(lanes)(at, load(lanes, at), e.apply))
    else:
        over(position, end)


def _apply(e: Emitter, apply: Callable[..., Any], node: Node, args: list[Any], working: Any, target: Target) -> Any:
    """Emits one node. A float result has the element type `working`."""
    if node.op is Op.ROUND_TO_FLOAT16:
        widen, narrow = float16_conversions(target)
        return e.convert(widen(e, narrow(e, e.convert(args[0], F32))), working)
    if node.op is Op.FROM_BITS:
        return e.convert(e.bitcast(args[0], like(args[0], F32)), working)
    return apply(node.op, *args)


def _is_ordinary_float(node: Node) -> bool:
    """Returns whether a node is a constant that is neither a NaN, nor in float32 a zero, whose sign could differ."""
    return node.op is Op.CONSTANT and node.dtype is DType.FLOAT and abs(node.constant) > 2.0**-126


def _loop(e: Emitter, begin: Any, end: Any, lanes: int, load: Callable[[Any], Any], body: Callable[..., None]) -> Any:
    return e.loop(begin, end, lanes, lambda at: body(at, load(at), e.apply))[0]
