"""Arithmetic and loops in LLVM IR, alike for vectors and single values.

Nothing is fast-math and nothing is contracted, so a result is the same at any width and on any processor.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from fusestep._backends.llvm import elementary
from fusestep._compiler.ir import Op

F32, F64 = ir.FloatType(), ir.DoubleType()
I8, I16, I32, I64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
POINTER = ir.PointerType()

_FLOAT_INSTRUCTIONS = {Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv", Op.FMOD: "frem", Op.NEG: "fneg"}
_INT_INSTRUCTIONS = {
    Op.ADD: "add",
    Op.SUB: "sub",
    Op.MUL: "mul",
    Op.AND: "and_",
    Op.OR: "or_",
    Op.XOR: "xor",
    Op.SHIFT_LEFT: "shl",
    Op.SHIFT_RIGHT: "lshr",
}
_INTRINSICS = {op: str(op) for op in (Op.SQRT, Op.POW, Op.EXP, Op.LOG, Op.TANH, Op.ATAN2)} | {Op.ABS: "fabs"}
_COMPARISONS = {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}


def vector(element: Any, lanes: int) -> Any:
    """Returns a vector type. One lane is a plain value: LLVM 20 aborts on some vectors of one, for aarch64."""
    return ir.VectorType(element, lanes) if lanes > 1 else element


def like(value: Any, element: Any) -> Any:
    """Returns the type with the lanes of `value` and another element."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def lanes_of(value: Any) -> int:
    return int(value.type.count) if isinstance(value.type, ir.VectorType) else 1


def is_integer(value: Any) -> bool:
    """Returns whether a value, or each of its lanes, is an integer."""
    return isinstance(getattr(value.type, "element", value.type), ir.IntType)


def constant(value: Any, number: float) -> Any:
    """Returns `number` in the type of `value`."""
    kind, number = value.type, int(number) if is_integer(value) else float(number)
    return ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)


class Emitter(ir.IRBuilder):  # type: ignore[misc]
    """Writes the body of one new function."""

    def __init__(self, module: ir.Module, name: str, result: Any, parameters: Sequence[Any]) -> None:
        function = ir.Function(module, ir.FunctionType(result, parameters), name)
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())
        # No optimizer runs that would find these again, or take them out of a loop.
        self._bits: dict[Any, Any] = {}  # behind each comparison's number
        self._lerp_weights: dict[Any, tuple[Any, Any]] = {}

    def at(self, base: Any, element: Any, index: Any) -> Any:
        return self.gep(base, [I64(index) if isinstance(index, int) else index], source_etype=element)

    def item(self, base: Any, element: Any, index: int) -> Any:
        return self.load(self.at(base, element, index), typ=element)

    def variable(self, kind: Any) -> Any:
        """Returns the address of a new variable, which LLVM will keep in a register if it can."""
        with self.goto_entry_block():
            address = self.alloca(kind)
        address.type, address.align = POINTER, 64 if isinstance(kind, ir.ArrayType) else None
        return address

    def splat(self, value: Any, lanes: int) -> Any:
        if lanes == 1:
            return value
        if isinstance(value, ir.Constant):
            return ir.VectorType(value.type, lanes)([value] * lanes)
        empty = ir.VectorType(value.type, lanes)(None)
        return self.shuffle_vector(self.insert_element(empty, value, I32(0)), empty, like(empty, I32)(None))

    def convert(self, value: Any, element: Any) -> Any:
        """Converts between float32 and float64."""
        kind = like(value, element)
        if value.type == kind:
            return value
        return self.fpext(value, kind) if element == F64 else self.fptrunc(value, kind)

    def intrinsic(self, name: str, *args: Any) -> Any:
        kind = args[0].type
        is_vector = isinstance(kind, ir.VectorType)
        suffix = f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name
        return self._call(f"llvm.{name}.{suffix}", kind, args)

    def prefetch(self, address: Any) -> None:
        """Asks for a cache line. It is safe at any address."""
        for_reading, all_levels, data_cache = I32(0), I32(3), I32(1)
        self._call("llvm.prefetch.p0", ir.VoidType(), (address, for_reading, all_levels, data_cache))

    def _call(self, name: str, result: Any, args: Sequence[Any]) -> Any:
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [arg.type for arg in args]), name)
        return self.call(self.module.globals[name], args)

    def apply(self, op: Op, *args: Any) -> Any:
        """Emits one operation of a graph."""
        x = args[0]
        if op is Op.WHERE:
            return self.select(self._bits.get(x) or self.compare(Op.NE, x, constant(x, 0)), *args[1:])
        if op in _COMPARISONS:
            number = self.select(bit := self.compare(op, *args), constant(x, 1), constant(x, 0))
            self._bits[number] = bit
            return number
        if is_integer(x):
            if op in (Op.MAXIMUM, Op.MINIMUM):
                return self.intrinsic("smax" if op is Op.MAXIMUM else "smin", *args)
            return getattr(self, _INT_INSTRUCTIONS[op])(*args)
        if op in _FLOAT_INSTRUCTIONS:
            return getattr(self, _FLOAT_INSTRUCTIONS[op])(*args)
        if op in elementary.FUNCTIONS and x.type == like(x, F32):
            return elementary.emit(self, op, *args)
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], *args)
        if op in (Op.MAXIMUM, Op.MINIMUM):
            wins = self.fcmp_ordered(">" if op is Op.MAXIMUM else "<", *args)
            return self.select(self.is_nan(x), x, self.select(wins, *args))  # the inner one is a single instruction
        if op is Op.SIGN:
            return self.fsub(self.apply(Op.LT, constant(x, 0), x), self.apply(Op.LT, x, constant(x, 0)))
        if op is Op.LERP:
            return self.lerp(*args, multiply=self.fmul)
        if op is Op.TO_INT:
            return self.fptosi(x, like(x, I32))
        if op is Op.TO_BITS:
            return self.bitcast(self.convert(x, F32), like(x, I32))
        if op is Op.DETACH:
            return x
        raise NotImplementedError(op)

    def compare(self, op: Op, x: Any, y: Any) -> Any:
        """Emits a comparison that gives a bit. Only NE is true of a NaN."""
        on_floats = self.fcmp_unordered if op is Op.NE else self.fcmp_ordered
        return (self.icmp_signed if is_integer(x) else on_floats)(_COMPARISONS[op], x, y)

    def pick(self, values: Any, lanes: Sequence[int]) -> Any:
        """Emits a vector of some of another's lanes."""
        return self.shuffle_vector(values, values, ir.VectorType(I32, len(lanes))(list(lanes)))

    def fold(self, values: Any, join: Callable[[Any, Any], Any], lanes: int = 1) -> Any:
        """Joins a vector's halves until so many lanes are left."""
        while (half := lanes_of(values) // 2) >= lanes:
            if half == 1:
                return join(*(self.extract_element(values, I32(lane)) for lane in (0, 1)))
            values = join(*(self.pick(values, range(first, first + half)) for first in (0, half)))
        return values

    def is_nan(self, value: Any) -> Any:
        return self.fcmp_unordered("!=", value, value)

    def lerp(self, start: Any, end: Any, weight: Any, *, multiply: Callable[[Any, Any], Any]) -> Any:
        mask, share = self._lerp_weights.get(weight) or self._lerp_weight(weight)
        nearer_end = self.select(self.icmp_signed("<", mask, constant(mask, 0)), start, end)
        return self.fadd(nearer_end, multiply(share, self.fsub(end, start)))

    def prepare_lerp(self, weight: Any) -> None:
        """Emits the part of a lerp that depends on its weight alone, for all later ones with that weight."""
        self._lerp_weights[weight] = self._lerp_weight(weight)

    def _lerp_weight(self, weight: Any) -> tuple[Any, Any]:
        """Emits a mask that is set where a lerp's start is its nearer end, and the weight as seen from that end.

        Going from the nearer end makes weights of 0 and 1 exact.
        """
        near_start = self.fcmp_ordered("<", self.intrinsic("fabs", weight), constant(weight, 0.5))
        share = self.select(near_start, weight, self.fsub(weight, constant(weight, 1.0)))
        return self.sext(near_start, like(weight, I32)), share

    def either(self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        """Emits a branch, which unlike `select` computes only the side that is chosen."""
        incoming = []
        with self.if_else(condition) as branches:
            for branch, compute in zip(branches, (if_true, if_false), strict=True):
                with branch:
                    incoming.append((compute(), self.block))
        chosen = self.phi(incoming[0][0].type)
        for value, block in incoming:
            chosen.add_incoming(value, block)
        return chosen

    def repeat(self, goes_on: Callable[..., Any], body: Callable[..., Sequence[Any]], *values: Any) -> list[Any]:
        """Emits `while goes_on(*values): values = body(*values)`, and returns the last values."""
        before = self.block
        head, inside, after = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        current = [self.phi(value.type) for value in values]
        self.cbranch(goes_on(*current), inside, after)
        self.position_at_end(inside)
        for phi, first, following in zip(current, values, body(*current), strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(following, self.block)
        self.branch(head)
        self.position_at_end(after)
        return current

    def loop(self, begin: Any, end: Any, stride: int, body: Callable[..., Any], *carried: Any) -> list[Any]:
        """Emits `carried = body(index, *carried)` for each whole stride. Returns the next index, and then `carried`."""

        def step(index: Any, *values: Any) -> list[Any]:
            results = body(index, *values) or ()
            return [self.add(index, I64(stride)), *results]

        last = self.sub(end, I64(stride))
        return self.repeat(lambda index, *_: self.icmp_signed("<=", index, last), step, begin, *carried)
