"""The primitives of `_compiler.ir.bits`, as Triton source inside a sweep."""

import torch

from fusestep._backends.triton.emitter import TYPES, Emitter


class Words:
    def __init__(self, emitter: Emitter, lanes: str, working: torch.dtype) -> None:
        self.let, self.lanes, self.working = emitter.let, lanes, TYPES[working]

    def op(self, symbol: str, x: str | int, y: str | int) -> str:
        return self.let(f"{_word(x)} {symbol} {_word(y)}")

    def select(self, condition: str, x: str | int, y: str | int) -> str:
        return self.let(f"tl.where({condition}, {_word(x)}, {_word(y)})")

    def bits(self, value: str) -> str:
        return self.let(f"{value}.to(tl.float32).to(tl.uint32, bitcast=True)")

    def value(self, bits: str) -> str:
        return self.let(f"{bits}.to(tl.float32, bitcast=True).to({self.working})")

    def integer(self, value: str) -> str:
        return self.let(f"{value}.to(tl.int32).to(tl.uint32, bitcast=True)")

    def number(self, integer: str) -> str:
        return self.let(f"{integer}.to(tl.int32, bitcast=True).to({self.working})")

    def as_float16(self, value: str) -> str:
        return self.let(f"{value}.to(tl.float16)")

    def index(self) -> str:
        return self.let(f"at.to(tl.uint32) + {self.lanes}.to(tl.uint32)")


def _word(x: str | int) -> str:
    return f"tl.full([], {x}, tl.uint32)" if isinstance(x, int) else x
