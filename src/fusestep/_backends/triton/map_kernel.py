"""Lowers a graph to two kernels. The scalar stage has a lane for each entry, and leaves its results in `uniforms`."""

from collections.abc import Callable, Mapping, Sequence

import torch

from fusestep._backends.dtypes import working_dtype
from fusestep._backends.triton.blocks import Blocks
from fusestep._backends.triton.emitter import TILE, TYPES, Emitter, Place
from fusestep._backends.triton.table import KINDS
from fusestep._compiler.ir import Domain, DType, Graph, Node, Op
from fusestep._compiler.ir.properties import guard_of
from fusestep._native import Word

ENTRIES_A_PROGRAM = 64


def scalar_stage(graph: Graph) -> str:
    """Returns the source of the kernel that runs once for each tensor, in float64."""
    e = Emitter("fusestep_scalars", "table", "entries", "stride", "scalars", "uniforms")
    e.write(
        f"index = tl.program_id(0).to(tl.int64) * {ENTRIES_A_PROGRAM} + tl.arange(0, {ENTRIES_A_PROGRAM})",
        "is_entry = index < entries",
        "entry = table + tl.minimum(index, entries - 1) * stride",
        f"wide_operands = tl.load(entry + {Word.DTYPE})",
        f"own_scalars = scalars + tl.load(entry + {Word.SCALARS})",
    )

    def state(position: int) -> list[Place]:
        address, is_wide = e.let(f"tl.load(entry + {Word.POINTERS + position})"), f"(wide_operands >> {position} & 1)"
        return _either_width(e, address, *(e.let(f"is_entry & ({is_wide} == {bit})") for bit in (0, 1)))

    values: dict[int, str] = {}
    for index, node in graph.nodes_in(Domain.TENSOR):
        if node.op is Op.CONSTANT:
            constant = e.integer if node.dtype is DType.INT else e.constant
            values[index] = constant(node.constant, [ENTRIES_A_PROGRAM])
        elif node.op is Op.LOAD:
            values[index] = _load_either(e, state(graph.positions[node.label]))
        elif node.op is Op.SCALAR:
            first = 2 * graph.scalars.index(node.label)
            kind, payload = (e.let(f"tl.load(own_scalars + {first + word})") for word in (0, 1))
            held = _load_either(e, _either_width(e, payload, *(e.let(f"{kind} == {k}") for k in KINDS.values())))
            values[index] = e.let(f"tl.where({kind} == 0, {payload}.to(tl.float64, bitcast=True), {held})")
        else:
            values[index] = e.node(node, torch.float64, *(values[arg] for arg in node.args))
    for slot, index in enumerate(graph.uniforms):
        e.write(
            f"tl.store(uniforms + index * {len(graph.uniforms)} + {slot}, {values[index]}.to(tl.float64), is_entry)"
        )
    for position, index in graph.scalar_outputs:
        for place in state(position):
            e.store(place, values[index])
    return str(e)


def element_stage(
    graph: Graph, dtypes: Sequence[torch.dtype], gathered: Mapping[int, Callable[..., Place]] | None = None
) -> str:
    """Returns the source of the kernel that has a program for each block of elements.

    For operands that do not lie beside the first, `gathered[position](emitter, tile=...)` gives a tile's place.
    """
    e = Emitter("fusestep_elements", "table", "entries", "stride", "blocks", "uniforms")
    e.find_block()
    gathered, guard = gathered or {}, guard_of(graph)
    positions = [position for position in graph.operands_in(Domain.ELEMENT) if position not in gathered]
    working = working_dtype(dtypes[position] for position in positions)
    uniforms = load_uniforms(e, graph, working)
    if guard is not None:
        e.write(f"end = tl.where({uniforms[guard]} != 0, begin, end)")

    def body(tiles: list[Place]) -> None:
        places = dict(zip(positions, tiles, strict=True))
        places |= {position: gather(e, tile=tiles[0]) for position, gather in gathered.items()}
        blocks = Blocks(e, tiles[0], graph.block_size) if graph.has_blocks else None
        if blocks:
            places |= {position: blocks.place(address, dtypes[position]) for position, address in per_block.items()}
        indices = f"at.to(tl.int32) + {tiles[0].lanes}"
        values = compute(e, graph, working, uniforms, places.__getitem__, indices, guard, blocks)
        if blocks:
            e.write("tl.debug_barrier()")  # many threads read a block's value, and one of them overwrites it
        for operand, index in graph.outputs:
            if operand.domain is not Domain.TENSOR:
                e.store(places[graph.positions[operand.name]], values[index])

    per_block = {at: e.let(f"tl.load(entry + {Word.POINTERS + at})") for at in graph.operands_in(Domain.BLOCK)}
    tensors = [(e.let(f"tl.load(entry + {Word.POINTERS + position})"), dtypes[position]) for position in positions]
    # Were the loops of one width, Triton would lay out both for 128 bits, and the second's loads would scatter.
    e.sweep(tensors, body, TILE // 2)
    return str(e)


def load_uniforms(e: Emitter, graph: Graph, working: torch.dtype) -> dict[int, str]:
    """Emits loads of what the scalar stage has left for the entry `index`. Returns their names by their nodes."""
    uniforms = {}
    for slot, index in enumerate(graph.uniforms):
        node, stored = graph.nodes[index], f"tl.load(uniforms + index * {len(graph.uniforms)} + {slot})"
        if node.dtype is DType.FLOAT:
            uniforms[index] = e.let(f"{stored}.to({TYPES[working]})")
        else:
            uniforms[index] = e.integer(node.constant) if node.op is Op.CONSTANT else e.let(f"{stored}.to(tl.int32)")
    return uniforms


def compute(
    e: Emitter,
    graph: Graph,
    working: torch.dtype,
    uniforms: dict[int, str],
    place_of: Callable[[int], Place],
    indices: str,
    guard: int | None = None,
    blocks: Blocks | None = None,
) -> dict[int, str]:
    """Emits a graph's arithmetic on one tile. Returns each node's name. The uniform `guard` is known to be zero.

    Without `blocks`, each element has its own copy of its block's values.
    """
    values = dict(uniforms)

    def argument(node: Node, arg: int) -> str:
        if blocks and node.domain is Domain.BLOCK and node.op is Op.ADD and graph.nodes[arg].op in (Op.LT, Op.LE):
            return blocks.count_of(values[arg])
        is_spread = graph.nodes[arg].domain is Domain.BLOCK is not node.domain
        return blocks.for_each_element(values[arg]) if blocks and is_spread else values[arg]

    for index, node in enumerate(graph.nodes):
        if node.domain is Domain.TENSOR:
            continue
        if node.op is Op.LOAD:
            values[index] = e.load(place_of(graph.positions[node.label]), working)
        elif blocks and node.op is Op.BLOCK_MAXIMUM:
            values[index] = blocks.maxima(values[node.args[0]])
        elif node.op is Op.INDEX:
            values[index] = e.let(indices)
        elif node.op is Op.WHERE and node.args[0] == guard:
            values[index] = argument(node, node.args[2])
        else:
            values[index] = e.node(node, working, *(argument(node, arg) for arg in node.args))
    return values


def _either_width(e: Emitter, address: str, *masks: str) -> list[Place]:
    """Returns a scalar's place as float32 and as float64. Its dtype is read at run time, to keep kernels few."""
    pairs = zip(KINDS, masks, strict=True)
    return [Place(e.let(f"{address}.to(tl.pointer_type({TYPES[dtype]}))"), dtype, mask) for dtype, mask in pairs]


def _load_either(e: Emitter, places: list[Place]) -> str:
    narrow, wide = (e.load(place, torch.float64) for place in places)
    return e.let(f"tl.where({places[0].mask}, {narrow}, {wide})")
