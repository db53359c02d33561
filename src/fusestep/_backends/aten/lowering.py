"""Turns a graph's element stage into few PyTorch operations with few temporaries.

A scaled term joins its sum (`add` with `alpha`, `addcmul`, `addcdiv`), and an operation overwrites its first
operand where nothing else needs it.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

from fusestep._compiler import Graph
from fusestep._compiler.ir import bits

# Unlike `maximum`, a clamp takes a number or a tensor, and exists in place.
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max", "detach": "clone"}
# No multi-tensor operation does these. They take any mix of operands, and make a new tensor.
ONE_BY_ONE = ("where", "lt", "le", "eq", "ne", *bits.OPERATIONS)
_OUT_OF_PLACE = ("clone", "full_like", *ONE_BY_ONE)
_COMMUTATIVE = ("add", "mul", "maximum", "minimum")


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
    place: int = 0  # for an operation of `bits`


class Program(NamedTuple):
    loads: tuple[tuple[int, int], ...]  # a column, and the value that stands for it
    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]  # the outputs that are not already in their columns
    needs_bits: bool


@cache
def lower(graph: Graph) -> Program:
    columns = {i: node.place for i, node in enumerate(graph.nodes) if node.op == "column" and node.per_element}
    # A column's old value that is stored elsewhere must be copied before that column is written.
    saved = [i for _, i in graph.element_outputs if i in columns and graph.written >> columns[i] & 1]
    outputs = [(column, ~i if i in saved else i) for column, i in graph.element_outputs]
    steps = [Instruction("clone", ~i, (i,)) for i in sorted(set(saved))] + _Selection(graph).instructions()

    last_use = {operand: at for at, step in enumerate(steps) for operand in step.operands}
    last_use.update((index, len(steps)) for _, index in outputs)
    # A column's memory may hold only the values that lead, first operand by first operand, to its output.
    leads_to = {index: column for column, index in outputs}
    for step in reversed(steps):
        if step.result in leads_to:
            leads_to.setdefault(step.operands[0], leads_to[step.result])

    lives_in = dict(columns)
    for at, step in enumerate(steps):
        first = step.operands[0]
        may_overwrite = first not in lives_in or lives_in[first] == leads_to.get(step.result)
        in_place = last_use[first] == at and may_overwrite and step.name not in _OUT_OF_PLACE
        if in_place and first in lives_in:
            lives_in[step.result] = lives_in[first]
        frees = tuple(operand for operand in step.operands if last_use[operand] == at and operand not in graph.bridge)
        steps[at] = step._replace(in_place=in_place, frees=frees)
    stores = tuple((column, index) for column, index in outputs if lives_in.get(index) != column)
    loads = tuple((column, index) for index, column in columns.items())
    return Program(loads, tuple(steps), stores, any(step.name in bits.OPERATIONS for step in steps))


@cache
def can_lower(graph: Graph, tensor_numbers: tuple[bool, ...]) -> bool:
    """Multi-tensor operations take a scalar that is a tensor only as multiplier or divisor."""
    is_tensor: list[bool] = []
    for node in graph.nodes:
        from_args = not node.per_element and any(is_tensor[arg] for arg in node.args)
        is_tensor.append(tensor_numbers[node.place] if node.op == "number" else from_args)
    instructions = lower(graph).instructions
    others = {index for step in instructions if step.name not in ("mul", "div") for index in step.operands}
    others |= {step.factor for step in instructions if step.factor is not None}
    return not any(is_tensor[index] for index in others.intersection(graph.bridge))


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
            if node.per_element and node.args and index not in self.absorbed:
                backwards += reversed(self._select(index))
        return backwards[::-1]

    def _select(self, index: int) -> list[Instruction]:
        op, args = self.nodes[index].op, list(self.nodes[index].args)
        if op in ONE_BY_ONE:
            return [Instruction(op, index, tuple(args), place=self.nodes[index].place)]
        if op in _COMMUTATIVE and not self._is_tensor(args[0]):
            args.reverse()
        if op in ("add", "sub") and all(map(self._is_tensor, args)):
            return [self._sum(index, args[0], args[1], 1.0 if op == "add" else -1.0)]
        steps = []
        sample = next(filter(self._is_tensor, args))
        for place in range(2 if op == "lerp" else 1):  # the operands that must be tensors
            if not self._is_tensor(args[place]):
                steps.append(Instruction("full_like", self.spare, (sample, args[place])))
                args[place] = self.spare
                self.spare += 1
        return [*steps, Instruction(_RENAMED.get(op, op), index, tuple(args))]

    def _sum(self, index: int, total: int, term: int, sign: float) -> Instruction:
        factor, term = self._unscaled(term)
        node = self.nodes[term]
        if node.op in ("mul", "div") and self.uses[term] == 1 and all(map(self._is_tensor, node.args)):
            self.absorbed.add(term)
            left, right = node.args
            if factor is None:
                factor, left = self._unscaled(left)
            return Instruction(f"addc{node.op}", index, (total, left, right), "value", sign, factor)
        return Instruction("add", index, (total, term), "alpha", sign, factor)

    def _unscaled(self, index: int) -> tuple[int | None, int]:
        """Takes `scalar * tensor` apart, unless the product is needed elsewhere."""
        node = self.nodes[index]
        if node.op != "mul" or self.uses[index] != 1 or all(map(self._is_tensor, node.args)):
            return None, index
        self.absorbed.add(index)
        scalar, tensor = sorted(node.args, key=self._is_tensor)
        return scalar, tensor

    def _is_tensor(self, index: int) -> bool:
        return self.nodes[index].per_element
