"""Turns a graph's element loop into few PyTorch operations with few temporaries.

A scaled term joins its sum (`add` with `alpha`, `addcmul`, `addcdiv`), and an operation overwrites its first
operand where nothing else needs it.
"""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from fusestep._compiler.ir import CACHE_SIZE, Domain, DType, Graph, Node, Op

# The multi-tensor operations. Unlike `maximum`, a clamp takes a number or a tensor, and exists in place.
_NAMES = {op: str(op) for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.ABS, Op.SIGN, Op.SQRT, Op.LERP)}
_NAMES |= {Op.MAXIMUM: "clamp_min", Op.MINIMUM: "clamp_max", Op.DETACH: "clone"}
_COMMUTATIVE = (Op.ADD, Op.MUL, Op.MAXIMUM, Op.MINIMUM)


class Instruction(NamedTuple):
    """`values[result] = name(*values[operands])`, where the values are at first a graph's nodes."""

    name: str
    result: int
    operands: tuple[int, ...]
    keyword: str = ""  # is given `sign * values[factor]`
    sign: float = 1.0
    factor: int | None = None
    in_place: bool = False
    frees: tuple[int, ...] = ()
    node: Node | None = None  # where no multi-tensor operation does it, this is evaluated for each tensor


class Lowered(NamedTuple):
    """A graph's element loop, as calls to PyTorch."""

    loads: tuple[tuple[int, int], ...]  # an operand's position, and the value that stands for it
    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]  # the outputs that are not already in their operands
    needs_bits: bool  # whether it works on the bits of float32 values
    indices: int | None  # the value that stands for the elements' indices


@lru_cache(CACHE_SIZE)
def lower(graph: Graph) -> Lowered:
    """Chooses the calls, and which of them work in place."""
    nodes = graph.nodes_in(Domain.ELEMENT)
    loaded = {index: graph.positions[node.label] for index, node in nodes if node.op is Op.LOAD}
    # An operand's old value that is stored elsewhere must be copied before that operand is written.
    saved = [index for _, index in graph.element_outputs if loaded.get(index) in graph.written]
    outputs = [(position, ~index if index in saved else index) for position, index in graph.element_outputs]
    steps = [Instruction("clone", ~i, (i,)) for i in sorted(set(saved))] + _Selection(graph).instructions()

    last_use = {operand: at for at, step in enumerate(steps) for operand in step.operands}
    last_use.update((index, len(steps)) for _, index in outputs)
    # An operand's memory may hold only the values that lead, first operand by first operand, to its output.
    leads_to = {index: position for position, index in outputs}
    for step in reversed(steps):
        if step.result in leads_to:
            leads_to.setdefault(step.operands[0], leads_to[step.result])

    lives_in = dict(loaded)
    for at, step in enumerate(steps):
        first = step.operands[0]
        may_overwrite = first not in lives_in or lives_in[first] == leads_to.get(step.result)
        in_place = last_use[first] == at and may_overwrite and not step.node and step.name not in ("clone", "full_like")
        if in_place and first in lives_in:
            lives_in[step.result] = lives_in[first]
        frees = tuple(operand for operand in step.operands if last_use[operand] == at and operand not in graph.uniforms)
        steps[at] = step._replace(in_place=in_place, frees=frees)
    stores = tuple((position, index) for position, index in outputs if lives_in.get(index) != position)
    loads = tuple((position, index) for index, position in loaded.items())
    index = next((index for index, node in nodes if node.op is Op.INDEX), None)
    return Lowered(loads, tuple(steps), stores, any(node.dtype is DType.INT for _, node in nodes), index)


@lru_cache(CACHE_SIZE)
def can_lower(graph: Graph, are_tensors: tuple[bool, ...]) -> bool:
    """Returns whether the calls can take these scalar arguments. A tensor can only be a multiplier or a divisor."""
    is_tensor: dict[int, bool] = {}
    for index, node in graph.nodes_in(Domain.TENSOR):
        is_argument = node.op is Op.SCALAR
        is_tensor[index] = (
            are_tensors[graph.scalars.index(node.label)] if is_argument else any(map(is_tensor.get, node.args))
        )
    instructions = lower(graph).instructions
    others = {index for step in instructions if step.name not in ("mul", "div") for index in step.operands}
    others |= {step.factor for step in instructions if step.factor is not None}
    return not any(is_tensor[index] for index in others.intersection(graph.uniforms))


class _Selection:
    """Chooses an operation for each node, last node first, so that a sum can absorb its term."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self.uses = Counter(arg for node in graph.nodes for arg in node.args)
        self.uses.update(index for _, index in graph.outputs)
        self.absorbed: set[int] = set()
        self.spare = len(graph.nodes)  # the next index for a value that is no node

    def instructions(self) -> list[Instruction]:
        backwards: list[Instruction] = []
        for index, node in reversed(list(enumerate(self.nodes))):
            if self._is_tensor(index) and node.args and index not in self.absorbed:
                backwards += reversed(self._select(index))
        return backwards[::-1]

    def _select(self, index: int) -> list[Instruction]:
        op, args = self.nodes[index].op, list(self.nodes[index].args)
        if op not in _NAMES or self.nodes[index].dtype is DType.INT:
            return [Instruction(f"each {op}", index, tuple(args), node=self.nodes[index])]
        if op in _COMMUTATIVE and not self._is_tensor(args[0]):
            args.reverse()
        if op in (Op.ADD, Op.SUB) and all(map(self._is_tensor, args)):
            return [self._sum(index, args[0], args[1], 1.0 if op is Op.ADD else -1.0)]
        steps = []
        sample = next(filter(self._is_tensor, args))
        for place in range(2 if op is Op.LERP else 1):  # the operands that must be tensors
            if not self._is_tensor(args[place]):
                steps.append(Instruction("full_like", self.spare, (sample, args[place])))
                args[place] = self.spare
                self.spare += 1
        return [*steps, Instruction(_NAMES[op], index, tuple(args))]

    def _sum(self, index: int, total: int, term: int, sign: float) -> Instruction:
        factor, term = self._unscaled(term)
        node = self.nodes[term]
        if node.op in (Op.MUL, Op.DIV) and self.uses[term] == 1 and all(map(self._is_tensor, node.args)):
            self.absorbed.add(term)
            left, right = node.args
            if factor is None:
                factor, left = self._unscaled(left)
            return Instruction(f"addc{node.op}", index, (total, left, right), "value", sign, factor)
        return Instruction("add", index, (total, term), "alpha", sign, factor)

    def _unscaled(self, index: int) -> tuple[int | None, int]:
        """Takes `scalar * tensor` apart, unless the product is needed elsewhere."""
        node = self.nodes[index]
        if node.op is not Op.MUL or self.uses[index] != 1 or all(map(self._is_tensor, node.args)):
            return None, index
        self.absorbed.add(index)
        scalar, tensor = sorted(node.args, key=self._is_tensor)
        return scalar, tensor

    def _is_tensor(self, index: int) -> bool:
        return self.nodes[index].domain is not Domain.TENSOR
