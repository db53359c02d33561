"""Lowers a sweep to kernels: one for its scalars, one for each domain that it writes, and one that joins partial sums.

A graph without reductions is one sweep that has no temporaries, and `ndim` is then 0.
"""

from collections.abc import Callable, Iterator, Sequence

import torch

from fusestep._backends.dtypes import working_dtype
from fusestep._backends.triton.axes import Axes
from fusestep._backends.triton.blocks import Blocks
from fusestep._backends.triton.emitter import TILE, TYPES, Emitter, Place
from fusestep._backends.triton.reductions import Accumulator, Tiling
from fusestep._backends.triton.table import BLOCK, KINDS
from fusestep._compiler.ir import REDUCTIONS, Domain, DType, Graph, Node, Op
from fusestep._compiler.ir.properties import fits_bfloat16, guard_of
from fusestep._compiler.schedule import Sweep
from fusestep._native import Word

ENTRIES_A_PROGRAM = 64


def prologue(sweep: Sweep, ndim: int) -> str:
    """Returns the source of the kernel that has a lane for each entry. It leaves float64 results in `uniforms`."""
    graph, (e, axes) = sweep.graph, _begin("scalars", sweep, ndim)
    e.write(
        f"lane = tl.program_id(0).to(tl.int64) * {ENTRIES_A_PROGRAM} + tl.arange(0, {ENTRIES_A_PROGRAM})",
        "is_entry = lane < entries",
        "index = tl.minimum(lane, entries - 1)",
        "entry = table + index * stride",
        f"wide_operands = tl.load(entry + {Word.DTYPE}) | {-1 << len(graph.operands) - len(sweep.temporaries)}",
        f"arguments = scalars + tl.load(entry + {Word.SCALARS})",
    )

    def places(address: str, kind: str) -> list[Place]:
        """Returns a scalar's place as float32 and as float64. Its dtype is read at run time, to keep kernels few."""
        return [Place.at(address, dtype, "0", e.let(f"is_entry & ({kind} == {code})")) for dtype, code in KINDS.items()]

    def state(position: int) -> list[Place]:
        return places(axes.address(position), f"(wide_operands >> {position} & 1) + 1")

    def load(narrow: Place, wide: Place) -> str:
        return f"tl.where({narrow.mask}, {e.load(narrow, torch.float64)}, {e.load(wide, torch.float64)})"

    def leaf(node: Node) -> str:
        if node.op is Op.LOAD:
            return e.let(load(*state(graph.positions[node.label])))
        kind, payload = (e.let(f"tl.load(arguments + {2 * graph.scalars.index(node.label) + word})") for word in (0, 1))
        return e.let(f"tl.where({kind} == 0, {payload}.to(tl.float64, bitcast=True), {load(*places(payload, kind))})")

    values = compute_scalars(e, graph, [ENTRIES_A_PROGRAM], leaf)
    for slot, index in enumerate(graph.uniforms):
        e.store(Place(f"uniforms + index * {len(graph.uniforms)} + {slot}", torch.float64, "is_entry"), values[index])
    for position, index in graph.scalar_outputs:
        for place in state(position):
            e.store(place, values[index])
    return str(e)


def element_loops(sweep: Sweep, dtypes: Sequence[torch.dtype], ndim: int) -> Iterator[str]:
    """Yields the sources of the other kernels. Each has a program for each block of an entry's elements."""
    domains = {position: temporary.domain for position, temporary, _ in sweep.accesses()}
    for domain in dict.fromkeys(domains.get(position, sweep.domain) for position, _ in sweep.graph.element_outputs):
        outputs = {at: node for at, node in sweep.graph.element_outputs if domains.get(at, sweep.domain) is domain}
        yield _element_loop(sweep, dtypes, ndim, domain, outputs)
    if any(is_written and temporary.op in REDUCTIONS for _, temporary, is_written in sweep.accesses()):
        yield _join(sweep, ndim)


def _begin(name: str, sweep: Sweep, ndim: int) -> tuple[Emitter, Axes]:
    parameters = "table", "entries", "stride", "blocks", "scalars", "uniforms"
    e = Emitter(f"fusestep_{name}", *parameters, *(("layout", "workspace", "totals") if ndim else ()))
    return e, Axes(e, sweep, ndim)


def _element_loop(
    sweep: Sweep, dtypes: Sequence[torch.dtype], ndim: int, domain: Domain, outputs: dict[int, int]
) -> str:
    """Returns the source of the kernel that gives the outputs of one domain, or partial results of them.

    It follows the elements through memory if it can, with 128-bit accesses. Else it goes from result to result.
    """
    name = "rows" if sweep.domain.is_partial else "elements" if domain is Domain.ELEMENT else "reduce"
    graph, (e, axes) = sweep.graph, _begin(name, sweep, ndim)
    e.find_block()
    temporaries = {at: temporary for at, temporary, _ in sweep.accesses() if at in graph.operands_in(Domain.ELEMENT)}
    positions = [position for position in graph.operands_in(Domain.ELEMENT) if position not in temporaries]
    working = torch.float64 if temporaries and name == "rows" else working_dtype(dtypes[at] for at in positions)
    addresses = list(map(axes.address, range(len(graph.operands))))
    uniforms, guard = _load_uniforms(e, graph, working), guard_of(graph)
    reduced = {} if domain is sweep.domain else {at: (temporaries[at].op, addresses[at]) for at in outputs}

    if sweep.domain is Domain.ELEMENT and not domain.is_partial:
        totals = {at: Accumulator(e, op, [TILE], working) for at, (op, _) in reduced.items()}
        gathered = {at: temporary.domain for at, temporary in temporaries.items() if at not in graph.written}
        walk = axes.walk(axes.in_memory() if gathered else [])
        if guard is not None:
            e.write(f"end = tl.where({uniforms[guard]} != 0, begin, end)")

        def in_memory(tiles: list[Place]) -> None:
            places, mask = dict(zip(positions, tiles, strict=True)), tiles[0].mask
            bits = 64 if mask else 32
            offsets = walk(e.let(f"at.to(tl.int{bits}) + {tiles[0].lanes}"), bits)
            places |= {at: Place.at(addresses[at], torch.float64, offsets[gathered[at]], mask) for at in gathered}
            if blocks := Blocks(e, tiles[0], graph.block_size) if graph.has_blocks else None:
                places |= {at: blocks.place(addresses[at], dtypes[at]) for at in graph.operands_in(Domain.BLOCK)}
            values = compute(e, graph, working, uniforms, places, f"at.to(tl.int32) + {tiles[0].lanes}", guard, blocks)
            for position, total in totals.items():
                total.add(values[outputs[position]], mask)
            if blocks and not totals:
                e.write("tl.debug_barrier()")  # many threads read a block's value, and one of them overwrites it
            for operand, index in () if totals else graph.outputs:
                if operand.domain is not Domain.TENSOR:
                    e.store(places[graph.positions[operand.name]], values[index], fits_bfloat16(graph, index))

        # Loops of one width give the same sums, whatever the alignment. But Triton then lays out both for 128 bits,
        # and the second's loads scatter.
        tensors = [(addresses[position], dtypes[position]) for position in positions]
        e.sweep(tensors, in_memory, TILE if totals else TILE // 2, needs_short_offsets=bool(gathered))
        for position, total in totals.items():
            e.store(Place.at(addresses[position], torch.float64, f"begin // {BLOCK}"), total.result())
        return str(e)

    dropped = sweep.domain.without(domain)
    across, along = axes.walk(axes.of(domain)), axes.walk(axes.of(dropped))

    def by_results(results: str, terms: str, mask: str) -> dict[int, str]:
        starts, steps = across(results, 64), along(terms, 64)
        offsets = {key: e.let(f"({starts[key]}) + ({steps[key]})") for key in starts}
        offset = offsets[sweep.domain]
        places = {at: Place.at(addresses[at], dtypes[at], offset, mask) for at in positions}
        for at in graph.operands_in(Domain.BLOCK):
            places[at] = Place.at(addresses[at], dtypes[at], f"{offset} // {graph.block_size}", mask)
        for at in temporaries.keys() - reduced.keys():
            places[at] = Place.at(addresses[at], torch.float64, offsets.get(temporaries[at].domain, "0"), mask)
        values = compute(e, graph, working, uniforms, places, f"{offset}.to(tl.int32)")
        for position in outputs.keys() - reduced.keys():
            e.store(places[position], values[outputs[position]])
        return {position: values[index] for position, index in outputs.items()}

    Tiling.of(sweep.domain, domain).reduce(e, axes.count(domain), axes.count(dropped), reduced, working, by_results)
    return str(e)


def _join(sweep: Sweep, ndim: int) -> str:
    """Returns the source of the kernel that reduces each reduction's partial results into the first of them."""
    e, axes = _begin("join", sweep, ndim)
    e.find_block()

    def join(address: str, op: Op, domain: Domain) -> None:
        tiling, count = Tiling.of(sweep.domain, domain), axes.count(domain)
        parts = e.let(tiling.parts(axes.count(sweep.domain.without(domain))))

        def load(results: str, terms: str, mask: str) -> dict[int, str]:
            return {0: e.load(Place.at(address, torch.float64, f"{terms} * {count} + {results}", mask), torch.float64)}

        unfinished = e.let(f"tl.where({parts} > 1, {count}, 0)")
        tiling._replace(span=1 << 40).reduce(e, unfinished, parts, {0: (op, address)}, torch.float64, load)

    for position, temporary, is_written in sweep.accesses():
        if is_written and temporary.op in REDUCTIONS:
            join(axes.address(position), Op.AMAX if temporary.op is Op.AMAX else Op.SUM, temporary.domain)
    return str(e)


def _load_uniforms(e: Emitter, graph: Graph, working: torch.dtype) -> dict[int, str]:
    """Emits loads of what the prologue has left for the entry `index`. Returns their names by their nodes."""
    uniforms = {}
    for slot, index in enumerate(graph.uniforms):
        node, stored = graph.nodes[index], f"tl.load(uniforms + index * {len(graph.uniforms)} + {slot})"
        if node.dtype is DType.FLOAT:
            uniforms[index] = e.let(f"{stored}.to({TYPES[working]})")
        else:
            uniforms[index] = e.integer(node.constant) if node.op is Op.CONSTANT else e.let(f"{stored}.to(tl.int32)")
    return uniforms


def compute_scalars(e: Emitter, graph: Graph, shape: Sequence[int], leaf: Callable[[Node], str]) -> dict[int, str]:
    """Emits a graph's scalar arithmetic, in float64. `leaf` emits a load or an argument. Returns each node's name."""
    values: dict[int, str] = {}
    for index, node in graph.nodes_in(Domain.TENSOR):
        if node.op is Op.CONSTANT:
            values[index] = (e.integer if node.dtype is DType.INT else e.constant)(node.constant, shape)
        else:
            values[index] = (
                e.node(node, torch.float64, *(values[arg] for arg in node.args)) if node.args else leaf(node)
            )
    return values


def compute(
    e: Emitter,
    graph: Graph,
    working: torch.dtype,
    uniforms: dict[int, str],
    places: dict[int, Place],
    indices: str = "",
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
            values[index] = e.load(places[graph.positions[node.label]], working)
        elif blocks and node.op is Op.BLOCK_MAXIMUM:
            values[index] = blocks.maxima(values[node.args[0]])
        elif node.op is Op.INDEX:
            values[index] = e.let(indices)
        elif node.op is Op.WHERE and node.args[0] == guard:
            values[index] = argument(node, node.args[2])
        else:
            values[index] = e.node(node, working, *(argument(node, arg) for arg in node.args))
    return values
