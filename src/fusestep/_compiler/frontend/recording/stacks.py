"""Operations on a `Stack`, which apply to each of its members. Only a sum looks across them."""

from collections.abc import Callable, Sequence
from typing import Any

from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._compiler.frontend.recording.operations.table import ELEMENTWISE
from fusestep._compiler.frontend.recording.products import PRODUCTS
from fusestep._compiler.frontend.recording.symbols import Stack, Symbol, fresh
from fusestep._compiler.ir import Op

_ON_MATRICES = {*PRODUCTS, "mT", "contiguous"}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_KEEP_ZEROS = (
    _ON_MATRICES | _NORMS | {"transpose", "neg", "clone", "detach", "to", "type_as", "float", "bfloat16", "half"}
)


def applies_to_members(name: str, operands: Sequence[Any], options: dict[str, Any]) -> bool:
    """Returns whether an operation on stacks is the same as on each member by itself."""
    stacks = [x for x in (*operands, *options.values()) if isinstance(x, Stack)]
    dims = options.get("dim") if name in _NORMS else operands[1:] if name == "transpose" else None
    is_within = isinstance(dims, tuple | list) and sorted(dims) == [-2, -1] and len(stacks[0].shape) == 3
    if not (name in ELEMENTWISE or name in _ON_MATRICES or is_within):
        return False
    if any(len(stack.shape) != len(stacks[0].shape) or None in stack.members for stack in stacks):
        raise TypeError("these stacks do not line up")
    padded = [stack for stack in stacks if stack.is_padded]
    is_scaled = name == "mul" or (name in ("div", "truediv") and padded == operands[:1])
    is_sum = name in ("add", "sub") and padded == operands
    if padded and not (name in _KEEP_ZEROS or is_scaled or is_sum):
        raise Unrecordable(f"it calls {name} on matrices that are padded with zeros")
    return True


def member_of(stack: Stack, index: Any) -> Symbol:
    """Returns `stack[number]`, or `stack[number, :rows]` for a matrix without its padding."""
    number, *slices = index if isinstance(index, tuple) else (index,)
    shape = stack.shape[1:]
    if slices:
        (rows,) = slices
        if rows.start or rows.step:
            raise TypeError("a graph has no indices")
        shape = (slice.indices(rows, shape[0])[1], *shape[1:])
    if (member := stack.members[number]) is None:
        assert stack.zeros
        zeros = stack.zeros
        made = stack.members[number] = fresh(zeros.expression, shape, [()] * len(shape), zeros.dtype, zeros.device)
        return made
    if member.shape != shape:
        raise TypeError("a graph has no indices")
    return member.view(member.shape, member.dims)


def as_stack(symbol: Symbol) -> Stack | None:
    """Returns an empty stack in place of `torch.zeros(count, rows, columns)`, or None for any other tensor."""
    is_zeros = (symbol.expression.op, symbol.expression.label) == (Op.CONSTANT, "0.0")
    if not (is_zeros and symbol.dims == ((),) * 3 and not symbol.cell.has_views):
        return None
    stack = Stack([None] * symbol.shape[0], symbol)  # type: ignore[list-item]
    stack.tensor = symbol.tensor
    return stack


def _reshaped(stack: Stack, *sizes: Any) -> Stack:
    shape = tuple(sizes[0] if isinstance(sizes[0], tuple) else sizes)
    if shape not in (stack.shape, (-1, *stack.shape[1:])):
        raise TypeError("a stack keeps its shape")
    return stack


ON_STACKS: dict[str, Callable[..., Any]] = {"getitem": member_of, "reshape": _reshaped, "view": _reshaped}
