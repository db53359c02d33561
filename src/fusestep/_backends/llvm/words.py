"""The primitives of `_compiler.ir.bits`, in LLVM IR."""

from contextlib import nullcontext
from typing import Any

from llvmlite import ir

from fusestep._backends.llvm.emitter import F32, I32, Emitter, vector
from fusestep._backends.llvm.jit import Target
from fusestep._backends.llvm.storage import float16_conversions

_INSTRUCTIONS = {"+": "add", "-": "sub", "*": "mul", "&": "and_", "^": "xor", "<<": "shl", ">>": "lshr"}


class Words:
    def __init__(self, emitter: Emitter, at: Any, lanes: int, working: Any, target: Target) -> None:
        self.e, self.at, self.lanes, self.working, self.target = emitter, at, lanes, working, target
        self.words, self.floats = vector(I32, lanes), vector(F32, lanes)

    def op(self, symbol: str, x: Any, y: Any) -> Any:
        x, y = self._word(x), self._word(y)
        with self._hoisted(x, y):
            if symbol in _INSTRUCTIONS:
                return getattr(self.e, _INSTRUCTIONS[symbol])(x, y)
            return self.e.icmp_unsigned(symbol, x, y)

    def select(self, condition: Any, x: Any, y: Any) -> Any:
        return self.e.select(condition, self._word(x), self._word(y))

    def bits(self, value: Any) -> Any:
        return self.e.bitcast(self.e.convert(value, F32), self.words)

    def value(self, bits: Any) -> Any:
        return self.e.convert(self.e.bitcast(bits, self.floats), self.working)

    def integer(self, value: Any) -> Any:
        with self._hoisted(value):
            return self.e.fptosi(value, self.words)

    def number(self, integer: Any) -> Any:
        return self.e.sitofp(integer, vector(self.working, self.lanes))

    def as_float16(self, value: Any) -> Any:
        widen, narrow = float16_conversions(self.target)
        return widen(self.e, narrow(self.e, self.e.convert(value, F32)))

    def index(self) -> Any:
        first = self.e.splat(self.e.trunc(self.at, I32), self.lanes)
        return self.e.add(first, self.words(list(range(self.lanes)))) if self.lanes > 1 else first

    def _hoisted(self, *operands: Any) -> Any:
        """Emits before the loops what is the same for every element. LLVM will not, once registers run short."""
        entry = self.e.function.entry_basic_block
        is_invariant = all(isinstance(x, ir.Constant) or x.parent is entry for x in operands)
        return self.e.goto_block(entry) if is_invariant else nullcontext()

    def _word(self, x: Any) -> Any:
        return ir.Constant(self.words, [x] * self.lanes if self.lanes > 1 else x) if isinstance(x, int) else x
