"""Makes a formula a rule, so that it is specialized, stored and run as any other is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, lru_cache
from inspect import Parameter
from typing import Annotated, Any

import torch

from fusestep._compiler.frontend.hyperparameters import REAL, Hyperparameter, Range
from fusestep._compiler.frontend.integers import bits_of
from fusestep._compiler.frontend.recording.expressions import Extra, Unrecordable
from fusestep._compiler.frontend.recording.formulas import STATE, Formula, StateKind, Term
from fusestep._compiler.frontend.recording.matrix_programs import Region, region_of
from fusestep._compiler.frontend.rule import Rule, Trace
from fusestep._compiler.frontend.shapes import TensorKind
from fusestep._compiler.frontend.slots import FROM_PARAM, PerElement, Reduced, Scalar, Slot, operand_of
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.frontend.values import Value
from fusestep._compiler.ir import CACHE_SIZE, GRAD, PARAM, REDUCTIONS, Domain, Node, Op
from fusestep._compiler.ir.graph import MatrixCall, ScalarName
from fusestep._native import Limit

_NEGATIVE = Range("negative", -math.inf, 0.0)
_WEIGHT = Range("from 0 to 1", 0.0, 1.0)
_LARGE = Range("more than 1", 1.0, math.inf)
_CODECS_OPERANDS = 2  # a weight's remainder, and a counter
_STEPS_SCALARS = 6  # for clipping, loss scaling and skipping


class Rounding(Enum):
    """Which of a 16-bit step's roundings a rule keeps. Kahan summation, for one, relies on them."""

    ALL = auto()
    WEIGHTS = auto()  # codecs round the state
    NONE = auto()


@dataclass(frozen=True)
class Along(Reduced):
    """State that lacks any of its parameter's dimensions."""

    lacks: int = field(kw_only=True)  # a bit for each

    @property
    def _domain(self) -> Domain:  # type: ignore[override]
        return Domain.ELEMENT.without(self.lacks)

    def shape_for(self, shape: Sequence[int]) -> tuple[int, ...]:
        sizes = [(size, self.lacks >> len(shape) - 1 - dim & 1) for dim, size in enumerate(shape)]
        return tuple(1 if is_lacking else size for size, is_lacking in sizes if self.keepdim or not is_lacking)


def range_of(number: float) -> Range:
    """Returns what a proof of the state's sign may assume of a scalar."""
    return _NEGATIVE if number < 0 else _WEIGHT if number <= 1 else _LARGE


class RecordedRule(Rule):
    """A rule with one graph, whose scalars are the numbers that the recorded step passed to PyTorch."""

    def __init__(
        self, formula: Formula, rounding: Rounding, ranges: tuple[Range, ...] | None, negative: frozenset[str]
    ) -> None:
        """`ranges` are the scalars'. `negative` has the keys of state that is known to hold negative values."""
        written = {name for name, _ in formula.outputs}
        slots = {kind.key: _slot_of(kind, formula, STATE + kind.key in written, negative) for kind in formula.state}
        super().__init__(_no_function, slots, lambda group: "a recorded step needs dense gradients")
        count = sum(term.op is Op.SCALAR for term in formula.terms)
        if count > Limit.MAX_SCALARS - _STEPS_SCALARS:
            raise Unrecordable(f"it passes {count} numbers for one parameter, which is more than a kernel takes")
        if 2 * len(slots) + 2 + _CODECS_OPERANDS > Limit.MAX_OPERANDS:
            raise Unrecordable(f"it keeps {len(slots)} tensors for one parameter, which is more than a kernel takes")
        self.scalars = [f"number{index}" for index in range(count)]
        self.inputs = [
            Hyperparameter(name, Annotated[Any, limits], Parameter.empty)
            for name, limits in zip(self.scalars, ranges or [REAL] * count, strict=True)
        ]
        self._trace = _Lowering(formula, rounding, slots, self.scalars).trace()

    def slots_for(self, ndim: int) -> dict[str, Slot]:
        return dict(self.slots)

    def trace(self, signs: Sequence[int], is_first: bool, kind: TensorKind | None = None) -> Trace:
        return self._trace


rule_of = lru_cache(CACHE_SIZE)(RecordedRule)


def _no_function(param: Any, grad: Any, state: Any) -> Any:
    raise NotImplementedError


def _slot_of(kind: StateKind, formula: Formula, is_written: bool, negative: frozenset[str]) -> Slot:
    if kind.lacks is None:
        return Scalar()
    if kind.lacks:
        return Along(lacks=kind.lacks, keepdim=kind.ndim == formula.ndim)
    # Nothing shows where state came from that is only read. Most often it is the first weights, which need all bits.
    if not is_written or _follows_weights(kind, formula):
        return PerElement(FROM_PARAM)
    return PerElement(-1.0 if kind.key in negative else 0.0)


def _follows_weights(kind: StateKind, formula: Formula) -> bool:
    """Returns whether state starts as the weights, or is interpolated with them, as in a schedule-free optimizer."""

    def origin(position: int) -> Any:
        """Returns the operand that has been changed in place to give a term, or None."""
        while (term := formula.terms[position]).op in (
            Op.ADD,
            Op.SUB,
            Op.MUL,
            Op.LERP,
            Extra.ROUND,
            Extra.ROUND_WEIGHT,
        ):
            position = term.args[0]
        return term.label if term.op is Op.LOAD else None

    name = STATE + kind.key
    if kind.is_new:
        return bool(origin(dict(formula.outputs)[name]) == PARAM.name)
    return any(op is Op.LERP and [*map(origin, args[:2])] == [PARAM.name, name] for op, args, _ in formula.terms)


class _Lowering:
    """Records a formula's terms in a tracer."""

    def __init__(self, formula: Formula, rounding: Rounding, slots: dict[str, Slot], scalars: list[str]) -> None:
        self.formula, self.rounding, self.slots, self.scalars = formula, rounding, slots, scalars
        self.tracer = Tracer()
        self.operands = {operand.name: operand for operand in (PARAM, GRAD, *map(operand_of, slots, slots.values()))}

    def trace(self) -> Trace:
        terms, region = self.formula.terms, region_of(self.formula)

        @cache
        def value_at(position: int) -> Any:
            if region and position in region.inside:
                return self._result_of(region, position, list(map(value_at, region.stacks)))
            return self._value(terms[position], list(map(value_at, terms[position].args)))

        for position, term in enumerate(terms):
            if term.op is Op.TOTAL:  # which every parameter adds to, whether or not it reads it
                value_at(position)
        outputs = {
            self.operands[name]: self._within(value_at(position), self.operands[name].domain)
            for name, position in self.formula.outputs
        }
        graph = self.tracer.graph(list(self.operands.values()), self.scalars, outputs)
        if graph.totals and graph.matrix_calls:
            raise Unrecordable("it both multiplies matrices and takes a sum over all parameters")
        return Trace(graph, self.slots, Tracer().graph([PARAM], self.scalars, {}))

    def _value(self, term: Term, args: list[Value]) -> Any:
        tracer, (op, _, label) = self.tracer, term
        if op is Op.LOAD:
            if label not in self.operands:
                raise Unrecordable(f"it reads {label} of a parameter that has no gradient")
            return tracer.load(self.operands[label])
        if op is Op.SCALAR:
            return tracer.scalar(self.scalars[label])
        if op is Op.CONSTANT:
            return tracer.value(float(label))
        if op is Op.SIZE:
            return tracer.size(label & Domain.ELEMENT)
        if op is Op.TOTAL:
            return tracer.record(Node(Op.TOTAL, label=str(label)), [self._within(args[0], Domain.TENSOR)])
        if op in REDUCTIONS:
            return self._reduced(op, args[0], *label)
        if isinstance(op, Extra):
            kept = (Rounding.ALL, Rounding.WEIGHTS) if op is Extra.ROUND_WEIGHT else (Rounding.ALL,)
            return _rounded(args[0], label) if self.rounding in kept else args[0]
        return tracer.apply(op, *args)

    def _result_of(self, region: Region, position: int, stacks: list[Value]) -> Any:
        numbers = [self.formula.terms[at] for at in region.numbers]
        arguments = [ScalarName(self.scalars[label]) if op is Op.SCALAR else float(label) for op, _, label in numbers]
        call = MatrixCall(region.program, tuple(arguments), len(region.results))
        label = str(region.results.index(position))
        return self.tracer.record(Node(Op.MATRIX_CALL, (), Domain.ELEMENT, label=label, call=call), stacks)

    def _reduced(self, op: Any, value: Value, kept: int, gone: int) -> Any:
        tracer = self.tracer
        domain = Domain.ELEMENT.without((1 << self.formula.ndim) - 1 & ~kept) if kept else Domain.TENSOR
        result = Value(tracer, tracer.reduce(op, value.node, domain))
        # A value such as `ones_like(x)` has dimensions along which its node does not vary.
        repeats = gone & Domain.ELEMENT.without(tracer.nodes[value.node].domain)
        return tracer.apply(Op.MUL, result, tracer.size(int(repeats))) if repeats and op is not Op.AMAX else result

    def _within(self, value: Value, domain: Domain) -> Value:
        """Returns a value without the axes that a domain lacks, all of which have size 1."""
        return Value(self.tracer, self.tracer.reduce(Op.SUM, value.node, domain))


def _rounded(value: Value, dtype: torch.dtype) -> Any:
    """Rounds to the nearest 16-bit number, and a tie to the even one."""
    if dtype is torch.float16:
        return value.tracer.apply(Op.ROUND_TO_FLOAT16, value)
    bits = bits_of(value)
    is_number = value.tracer.apply(Op.EQ, value, value)  # the addition could carry a NaN into a zero
    return ((bits + (bits >> 16 & 1) + 0x7FFF).where(is_number, -1) & 0xFFFF0000).as_float32()
