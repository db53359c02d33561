"""Lowers a graph to two kernels. The scalar stage has a lane for each row, and leaves its results in `bridge`."""

from collections.abc import Sequence

import torch

from fusestep._backends.precision import working_dtype
from fusestep._backends.triton.emitter import TILE, TYPES, Emitter, Place
from fusestep._backends.triton.table import FORMATS, KINDS, NUMBERS, POINTERS
from fusestep._backends.triton.words import Words
from fusestep._compiler import Graph
from fusestep._compiler.ir import bits
from fusestep._compiler.ir.properties import guard_of

ROWS_A_PROGRAM = 64


def scalar_stage(graph: Graph) -> str:
    e = Emitter("fusestep_scalars", "table", "rows", "stride", "numbers", "bridge")
    e.write(
        f"index = tl.program_id(0).to(tl.int64) * {ROWS_A_PROGRAM} + tl.arange(0, {ROWS_A_PROGRAM})",
        "is_row = index < rows",
        "row = table + tl.minimum(index, rows - 1) * stride",
        f"formats = tl.load(row + {FORMATS})",
        f"own_numbers = numbers + tl.load(row + {NUMBERS})",
    )

    def state(column: int) -> list[Place]:
        address, is_wide = e.let(f"tl.load(row + {POINTERS + column})"), f"(formats >> {4 * column} & 1)"
        return _either_width(e, address, e.let(f"is_row & ({is_wide} == 0)"), e.let(f"is_row & ({is_wide} == 1)"))

    values: dict[int, str] = {}
    for index, node in enumerate(graph.nodes):
        if node.per_element:
            continue
        if node.op == "constant":
            values[index] = e.constant(node.constant, [ROWS_A_PROGRAM])
        elif node.op == "column":
            values[index] = _load_either(e, state(node.place))
        elif node.op == "number":
            kind, payload = (e.let(f"tl.load(own_numbers + {2 * node.place + word})") for word in (0, 1))
            held = _load_either(e, _either_width(e, payload, *(e.let(f"{kind} == {k}") for k in KINDS.values())))
            values[index] = e.let(f"tl.where({kind} == 0, {payload}.to(tl.float64, bitcast=True), {held})")
        else:
            values[index] = e.apply(node.op, torch.float64, *(values[arg] for arg in node.args))
    for slot, index in enumerate(graph.bridge):
        e.write(f"tl.store(bridge + index * {len(graph.bridge)} + {slot}, {values[index]}, is_row)")
    for column, index in graph.scalar_outputs:
        for place in state(column):
            e.store(place, values[index])
    return str(e)


def element_stage(graph: Graph, dtypes: Sequence[torch.dtype]) -> str:
    e = Emitter("fusestep_elements", "table", "rows", "stride", "blocks", "bridge")
    e.find_block()
    working, guard = working_dtype(dtypes), guard_of(graph)
    scalars = {
        index: e.let(f"tl.load(bridge + index * {len(graph.bridge)} + {slot}).to({TYPES[working]})")
        for slot, index in enumerate(graph.bridge)
    }
    if guard is not None:
        e.write(f"end = tl.where({scalars[guard]} != 0, begin, end)")

    def body(places: list[Place]) -> None:
        values = dict(scalars)
        for index, node in enumerate(graph.nodes):
            if node.per_element and node.op == "column":
                values[index] = e.load(places[node.place], working)
            elif node.per_element and node.op == "where" and node.args[0] == guard:
                values[index] = values[node.args[2]]
            elif node.op in bits.OPERATIONS:
                words = Words(e, places[0].lanes, working)
                values[index] = bits.OPERATIONS[node.op](words, node.place, *(values[arg] for arg in node.args))
            elif node.per_element:
                values[index] = e.apply(node.op, working, *(values[arg] for arg in node.args))
        for column, index in graph.element_outputs:
            e.store(places[column], values[index])

    tensors = [(e.let(f"tl.load(row + {POINTERS + column})"), dtype) for column, dtype in enumerate(dtypes)]
    # Were the loops of one width, Triton would lay out both for 128 bits, and the second's loads would scatter.
    e.sweep(tensors, body, TILE // 2)
    return str(e)


def _either_width(e: Emitter, address: str, *masks: str) -> list[Place]:
    """A scalar's dtype is known only at run time, so that it does not multiply the kernels."""
    pairs = zip(KINDS, masks, strict=True)
    return [Place(e.let(f"{address}.to(tl.pointer_type({TYPES[dtype]}))"), dtype, mask) for dtype, mask in pairs]


def _load_either(e: Emitter, places: list[Place]) -> str:
    narrow, wide = (e.load(place, torch.float64) for place in places)
    return e.let(f"tl.where({places[0].mask}, {narrow}, {wide})")
