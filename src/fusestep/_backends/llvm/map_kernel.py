"""Lowers a graph to the two functions that launch.c calls: its scalar stage and its element stage."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from llvmlite import ir

from fusestep._backends.llvm import denormals
from fusestep._backends.llvm.emitter import F64, I64, POINTER, Emitter
from fusestep._backends.llvm.jit import Target
from fusestep._backends.llvm.storage import STORED, Stream
from fusestep._backends.llvm.words import Words
from fusestep._backends.precision import working_dtype
from fusestep._compiler import Graph
from fusestep._compiler.ir import bits

VECTOR_BYTES = 64  # LLVM splits a vector that is wider than the processor's


def result_count(graph: Graph) -> int:
    """The scalar stage gives a value for each scalar column, then the bridge."""
    return graph.width - graph.elements + len(graph.bridge)


def build(graph: Graph, dtypes: Sequence[torch.dtype], target: Target) -> ir.Module:
    module = ir.Module()
    _scalar_stage(module, graph)
    _element_stage(module, graph, dtypes, target)
    return module


def _scalar_stage(module: ir.Module, graph: Graph) -> None:
    e = Emitter(module, "scalar_stage", ir.VoidType(), [POINTER] * 3)
    numbers, state, results = e.function.args
    values: dict[int, Any] = {}
    for index, node in enumerate(graph.nodes):
        if node.per_element:
            continue
        if node.op == "constant":
            values[index] = F64(node.constant)
        elif node.op in ("number", "column"):
            values[index] = e.item(numbers if node.op == "number" else state, F64, node.place)
        else:
            values[index] = e.apply(node.op, *(values[arg] for arg in node.args))
    for column, index in graph.scalar_outputs:
        e.store(values[index], e.at(results, F64, column - graph.elements))
    for slot, index in enumerate(graph.bridge, graph.width - graph.elements):
        e.store(values[index], e.at(results, F64, slot))
    e.ret_void()


def _element_stage(module: ir.Module, graph: Graph, dtypes: Sequence[torch.dtype], target: Target) -> None:
    e = Emitter(module, "element_stage", ir.VoidType(), [POINTER, POINTER, I64, I64])
    data, results, position, end = e.function.args
    working = working_dtype(dtypes)
    streams = [Stream(e, e.item(data, POINTER, column), dtype, target) for column, dtype in enumerate(dtypes)]
    scalars = {
        index: e.convert(e.item(results, F64, slot), STORED[working])
        for slot, index in enumerate(graph.bridge, graph.width - graph.elements)
    }
    loaded = {index: node.place for index, node in enumerate(graph.nodes) if node.per_element and node.op == "column"}

    def load(lanes: int, at: Any) -> dict[int, Any]:
        return {index: streams[column].load(at, lanes, STORED[working]) for index, column in loaded.items()}

    def body(lanes: int, splats: dict[int, Any], at: Any, inputs: dict[int, Any], apply: Callable[..., Any]) -> None:
        values = splats | inputs
        for index, node in enumerate(graph.nodes):
            if node.op in bits.OPERATIONS:
                words = Words(e, at, lanes, STORED[working], target)
                values[index] = bits.OPERATIONS[node.op](words, node.place, *(values[arg] for arg in node.args))
            elif node.per_element and index not in inputs:
                values[index] = apply(node.op, *(values[arg] for arg in node.args))
        for column, index in graph.element_outputs:
            streams[column].store(at, values[index], is_bfloat16=graph.nodes[index].op in bits.GIVE_BFLOAT16)

    may_stall = target.stalls_on_denormals and working is torch.float32 and denormals.may_meet(graph, dtypes)

    # One body serves whole vectors and the tail, so an element's result does not depend on its place.
    for lanes in (VECTOR_BYTES // working.itemsize, 1):
        splats = {index: e.splat(scalar, lanes) for index, scalar in scalars.items()}
        loop = denormals.loop if may_stall and lanes > 1 else _loop
        position = loop(e, position, end, lanes, partial(load, lanes), partial(body, lanes, splats))
    e.ret_void()


def _loop(e: Emitter, begin: Any, end: Any, lanes: int, load: Callable[[Any], Any], body: Callable[..., None]) -> Any:
    return e.loop(begin, end, lanes, lambda at, _: body(at, load(at), e.apply))[0]
