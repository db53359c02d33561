"""Gathers a formula's matrix products, and the arithmetic between them, into one function of stacked matrices."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._compiler.frontend.recording.expressions import Extra, Unrecordable
from fusestep._compiler.frontend.recording.formulas import Formula, Term
from fusestep._compiler.ir import Op
from fusestep._compiler.ir.stacks import has_bfloat16, is_thin

_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.NEG: operator.neg,
}


@dataclass(frozen=True)
class MatrixProgram:
    """A function for `map_matrices`. Its terms' values follow its arguments, which are stacks and then numbers."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]

    def __call__(self, *arguments: Any) -> tuple[Tensor, ...]:
        first, values = arguments[0], list(arguments)
        # Where 16 bits would be slower, the products keep the stack's digits.
        narrows = has_bfloat16(first.device) and not is_thin(first)
        last_uses = {arg: at for at, term in enumerate(self.terms) for arg in term.args if arg not in self.results}
        for at, (op, args, label) in enumerate(self.terms):
            if op is Extra.PRODUCT:
                for arg in args[:3]:  # each is converted only once
                    values[arg] = values[arg].to(label.dtype if narrows else first.dtype)
                values.append(_product(label.transposed, *[values[arg] for arg in args]))
            elif op is Extra.ROUND:
                values.append(values[args[0]].to(label) if narrows else values[args[0]])
            else:
                values.append(_ARITHMETIC[op](*[values[arg] for arg in args]))
            for arg in args:
                values[arg] = None if last_uses.get(arg) == at else values[arg]
        return tuple(values[at] for at in self.results)


def _product(transposed: tuple[bool, ...], *args: Any) -> Tensor:
    left, right, *added = (x.mT if is_so else x for x, is_so in zip(args, transposed[1:], strict=False))
    if transposed[0]:  # so that the result is contiguous
        left, right, added = right.mT, left.mT, [x.mT for x in added]
    return torch.baddbmm(added[0], left, right, beta=args[3], alpha=args[4]) if added else torch.bmm(left, right)


class Region(NamedTuple):
    """The terms of a formula that a program computes. Each field but the first has positions in the formula."""

    program: MatrixProgram
    inside: set[int]
    stacks: list[int]
    numbers: list[int]
    results: list[int]


def region_of(formula: Formula) -> Region | None:
    """Returns a formula's products with what lies between them, or None if it has none."""
    terms = formula.terms
    if not (products := {at for at, term in enumerate(terms) if term.op is Extra.PRODUCT}):
        return None
    after, before = set(products), set(products)
    for at, term in enumerate(terms):
        after.update([at] if after.intersection(term.args) else [])
    for at in reversed(range(len(terms))):
        before.update(terms[at].args if at in before else ())
    numbers = {at for at, term in enumerate(terms) if term.op in (Op.SCALAR, Op.CONSTANT)}
    # Arithmetic on the products' own operands comes along too, which saves it a buffer.
    known = {arg for at in products for arg in terms[at].args[:3]} - after
    joined = {arg for at in after for arg in terms[at].args} & before
    joined |= {terms[at].args[0] for at in joined if terms[at].op is Extra.ROUND}
    joined -= known
    inside, square = set[int](), set[int]()
    for at, (op, args, label) in enumerate(terms):
        is_arithmetic = op in _ARITHMETIC or op is Extra.ROUND
        has_all = not numbers.issuperset(args) and all(arg in inside or arg in known or arg in numbers for arg in args)
        if at in products or (is_arithmetic and ((at in after and at in before) or (has_all and at in after | joined))):
            inside.add(at)
        elif at in after and at in before:
            raise Unrecordable(f"between two matrix products, it uses {op}")
        has_square = bool(square.intersection(args))
        if label.is_square if at in products else has_square:
            square.add(at)
        if has_square and at not in products and not (at in inside and square.union(numbers).issuperset(args)):
            raise Unrecordable("it uses a square product otherwise than in sums and products")

    read = sorted({arg for at in inside for arg in terms[at].args} - inside)
    stacks, used_numbers = [at for at in read if at not in numbers], [at for at in read if at in numbers]
    outside = {arg for at, term in enumerate(terms) if at not in inside for arg in term.args}
    results = sorted(inside & outside.union(at for _, at in formula.outputs))
    if square.intersection(results):
        raise Unrecordable("it keeps a product that does not have its parameter's shape")
    places = {at: place for place, at in enumerate([*stacks, *used_numbers, *sorted(inside)])}
    program = MatrixProgram(
        tuple(terms[at]._replace(args=tuple(places[arg] for arg in terms[at].args)) for at in sorted(inside)),
        tuple(places[at] for at in results),
    )
    return Region(program, inside, stacks, used_numbers, results)
