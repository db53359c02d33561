"""Takes each parameter's share out of a recording, in a form that is equal wherever the arithmetic is."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._compiler.frontend.recording.expressions import Expression, Extra, Unrecordable, constant
from fusestep._compiler.frontend.recording.recorder import Recorder, Restart
from fusestep._compiler.frontend.recording.symbols import Stack, Symbol, axes_of, broadcast, varying_axes
from fusestep._compiler.ir import GRAD, PARAM, REDUCTIONS, Op
from fusestep._native import Limit

STATE = "state."  # begins the names of the state's operands


class Term(NamedTuple):
    """An expression, with its arguments as positions among a formula's terms. A `SCALAR`'s label counts the scalars."""

    op: Op | Extra
    args: tuple[int, ...]
    label: Any


class StateKind(NamedTuple):
    """What one state tensor is like, as its optimizer's class sees it."""

    key: str
    dtype: torch.dtype
    lacks: int | None  # a bit for each of the parameter's dimensions that it lacks, or None if it is one number
    ndim: int
    is_new: bool  # whether this step makes it


class Formula(NamedTuple):
    """What a step does to one parameter's tensors. It begins with the sums over all parameters."""

    terms: tuple[Term, ...]
    outputs: tuple[tuple[str, int], ...]  # an operand's name, and the term that is stored in it
    state: tuple[StateKind, ...]
    ndim: int  # of the parameter, or 0 if that makes no difference


class Subject(NamedTuple):
    """A parameter that a recording was told of."""

    param: Tensor
    loaded: dict[str, Symbol]  # its tensors' symbols as the step found them, by their operands' names
    state: dict[Any, Any]  # the dict that the step got, and has changed


def formulas_of(recorder: Recorder, subjects: Sequence[Subject]) -> list[tuple[Formula, list[int]]]:
    """Returns each parameter's formula, and the positions of its scalars on the tape."""
    results = [_results_of(recorder, subject) for subject in subjects]
    totals: dict[Expression, dict[int | None, list[Expression]]] = {}
    while True:
        known = len(totals)
        found = [_Writer(owner, totals).formula(subjects[owner], stored) for owner, stored in enumerate(results)]
        if len(totals) == known:
            return found


def _results_of(recorder: Recorder, subject: Subject) -> dict[str, Symbol]:
    """Returns the symbols that a parameter has after the step, by their operands' names."""
    found: dict[str, Any] = {PARAM.name: recorder.symbols[id(subject.param)]}
    if grad := recorder.gradients[id(subject.param)]:
        found[GRAD.name] = grad
    for key, value in subject.state.items():
        if isinstance(value, Tensor) and id(value) not in recorder.host_values:
            symbol = recorder.symbols.get(id(value))
            if symbol is None or isinstance(symbol, Stack) or not isinstance(key, str):
                raise Unrecordable(f"its state {key!r} is a tensor that kernels cannot keep")
            if symbol.count == 1 and symbol.device.type == "cpu" and key not in recorder.varying:
                recorder.varying.add(key)
                raise Restart
            found[STATE + key] = symbol
    if gone := subject.loaded.keys() - found.keys():
        raise Unrecordable(f"it takes away the tensor in {min(gone)}")
    cells: dict[int, str] = {}
    for name, symbol in found.items():
        if cells.setdefault(id(symbol.cell), name) != name:
            raise Unrecordable(f"it makes {name} share memory with {cells[id(symbol.cell)]}")
        old = subject.loaded.get(name, symbol)
        if (old.shape, old.dtype, old.device) != (symbol.shape, symbol.dtype, symbol.device):
            raise Unrecordable(f"it changes the shape, dtype or device of {name}")
        broadcast([old, symbol])  # which raises if they are ordered differently
    return found


class _Writer:
    """Numbers the expressions that one parameter needs. It adds to `totals` those that it is the first to meet."""

    def __init__(self, owner: int, totals: dict[Expression, dict[int | None, list[Expression]]]) -> None:
        self.owner, self.totals = owner, totals
        self.terms: dict[Term, int] = {}
        self.scalars: dict[int, int] = {}
        self._positions: dict[Expression, int] = {}
        self._is_in_total = False

    def formula(self, subject: Subject, results: Mapping[str, Symbol]) -> tuple[Formula, list[int]]:
        written = {
            name: symbol.expression
            for name, symbol in results.items()
            if (symbol.expression.op, symbol.expression.label, symbol.expression.owner) != (Op.LOAD, name, self.owner)
        }
        if GRAD.name not in results:
            if written or any(self.owner in terms for terms in self.totals.values()):
                raise Unrecordable("it uses a parameter that has no gradient")
            return Formula((), (), (), 0), []
        for total in list(self.totals):
            self._position(total)
        outputs = tuple((name, self._position(expression)) for name, expression in written.items())
        used = {term.label for term in self.terms if term.op is Op.LOAD} | written.keys()
        state = tuple(
            _kind_of(name, subject.loaded.get(name, symbol), subject.param, name not in subject.loaded)
            for name, symbol in results.items()
            if name.startswith(STATE) and name in used
        )
        has_axes = any(kind.lacks for kind in state) or any(t.op in REDUCTIONS and t.label[0] for t in self.terms)
        ndim = subject.param.dim() if has_axes else 0
        terms = tuple(self.terms) if has_axes else tuple(_for_any_ndim(term, subject.param) for term in self.terms)
        terms = tuple(_checked_product(term, subject.param) if term.op is Extra.PRODUCT else term for term in terms)
        return Formula(terms, outputs, state, ndim), list(self.scalars)

    def _position(self, expression: Expression) -> int:
        if expression not in self._positions:
            op, label = expression.op, expression.label
            if expression.owner not in (None, self.owner):
                raise Unrecordable("it updates one parameter from the tensors of another")
            args: tuple[int, ...]
            if op is Op.TOTAL:
                args, label = (self._share_of(expression),), list(self.totals).index(expression)
            else:
                args = tuple([self._position(arg) for arg in expression.args])
            if op is Op.SCALAR:
                label = self.scalars.setdefault(label, len(self.scalars))
            self._positions[expression] = self.terms.setdefault(Term(op, args, label), len(self.terms))
        if self._is_in_total and self._reads_total(self._positions[expression]):
            raise Unrecordable("one of its sums over all parameters depends on another")
        return self._positions[expression]

    def _reads_total(self, position: int) -> bool:
        terms, needed = list(self.terms), {position}
        if not any(term.op is Op.TOTAL for term in terms):
            return False
        for at in range(position, -1, -1):
            needed.update(terms[at].args if at in needed else ())
        return any(terms[at].op is Op.TOTAL for at in needed)

    def _share_of(self, total: Expression) -> int:
        """Returns the position of this parameter's term of a total."""
        if total not in self.totals:
            if len(self.totals) == Limit.MAX_TOTALS:
                raise Unrecordable(f"it takes more than {Limit.MAX_TOTALS} sums over all parameters")
            self.totals[total] = _terms_by_owner(total)
        self._is_in_total = True
        position = self._position(reduce(add, self.totals[total].get(self.owner) or [constant(0)]))
        self._is_in_total = False
        return position


def _terms_by_owner(total: Expression) -> dict[int | None, list[Expression]]:
    terms: dict[int | None, list[Expression]] = {}
    pending = [total]
    while pending:  # a running sum is nested too deeply for recursion
        if (term := pending.pop()).op is Op.TOTAL:
            pending += term.args
        else:
            terms.setdefault(term.owner, []).append(term)
    return terms


def _checked_product(term: Term, param: Tensor) -> Term:
    rows, *columns = axes_of(param.shape)
    if not term.label.sides <= {rows.bit, sum(axis.bit for axis in columns if axis.size > 1)}:
        raise Unrecordable("it multiplies matrices whose rows are not their parameter's first dimension")
    return term._replace(label=term.label._replace(sides=frozenset()))


def _for_any_ndim(term: Term, param: Tensor) -> Term:
    """Names all of a parameter's axes as -1, so that parameters of any shape share a kernel."""
    every = (1 << param.dim()) - 1

    def named(axes: int) -> int:
        return -1 if axes and all(axes & axis.bit or axis.size == 1 for axis in axes_of(param.shape)) else axes & every

    if term.op is Op.SIZE:
        return term._replace(label=named(term.label))
    return term._replace(label=(0, named(term.label[1]))) if term.op in REDUCTIONS else term


def _kind_of(name: str, symbol: Symbol, param: Tensor, is_new: bool) -> StateKind:
    key, shape, axes = name.removeprefix(STATE), symbol.shape, axes_of(param.shape)
    if not symbol.dtype.is_floating_point:
        raise Unrecordable(f"its state {key!r} is {symbol.dtype}")
    if shape != param.shape and symbol.count == 1:
        if symbol.dtype.itemsize < 4:
            raise Unrecordable(f"its state {key!r} is one number in 16 bits")
        return StateKind(key, symbol.dtype, None, len(shape), is_new)
    found = varying_axes(symbol.dims)
    if shape == param.shape and found == tuple(axis for axis in axes if axis in found):
        return StateKind(key, symbol.dtype, 0, 0, is_new)
    # Each of its dimensions is the next of the parameter's that has its size, and its axis if it varies.
    kept, left = [], iter(axes)
    for dim, size in enumerate(shape):
        choices = [axes[dim]] if len(shape) == len(axes) else left
        match = next((axis for axis in choices if axis.size == size and (size == 1 or axis in found)), None)
        if (match is None and (size > 1 or len(shape) != len(axes))) or (
            size > 1 and varying_axes([symbol.dims[dim]]) != (match,)
        ):
            raise Unrecordable(f"its state {key!r} of shape {shape} does not follow the parameter's dimensions")
        kept += [match.bit] if match else []
    return StateKind(key, symbol.dtype, (1 << len(axes)) - 1 & ~reduce(or_, kept, 0), len(shape), is_new)
