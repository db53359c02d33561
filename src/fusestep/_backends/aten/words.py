"""The primitives of `_compiler.ir.bits`, on int32 tensors: PyTorch has few operations for unsigned ones."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": lambda x, shift: x >> shift & (1 << 32 - shift) - 1,
    "==": operator.eq,
    ">": operator.gt,  # only magnitudes are compared, and they have no top bit
}


def outline(tensor: Tensor) -> Tensor:
    """A dense tensor without memory. Its pieces know the places of their elements."""
    return torch.empty_like(tensor, device="meta")


class Words:
    def __init__(self, piece: Tensor, working: torch.dtype, device: torch.device) -> None:
        """`piece` is an outline, or a piece of one."""
        self.piece, self.dtype, self.device = piece, working, device

    def op(self, symbol: str, x: Any, y: Any) -> Any:
        return _OPERATORS[symbol](_signed(x), _signed(y))

    def select(self, condition: Tensor, x: Any, y: Any) -> Tensor:
        return torch.where(condition, _signed(x), _signed(y))

    def bits(self, value: Any) -> Tensor:
        return self._tensor(value).float().view(torch.int32)

    def value(self, bits: Tensor) -> Tensor:
        return bits.view(torch.float32).to(self.dtype)

    def integer(self, value: Any) -> Tensor:
        return self._tensor(value).int()

    def number(self, integer: Tensor) -> Tensor:
        return integer.to(self.dtype)

    def as_float16(self, value: Tensor) -> Tensor:
        return value.half()

    def index(self) -> Tensor:
        first = int(self.piece.storage_offset())
        places = torch.arange(first, first + self.piece.numel(), device=self.device).int()
        return places.as_strided(self.piece.shape, self.piece.stride())

    def _tensor(self, value: Any) -> Tensor:
        return value if isinstance(value, Tensor) else torch.full((), value, dtype=self.dtype, device=self.device)


def _signed(x: Any) -> Any:
    return x - 2**32 if isinstance(x, int) and x >= 2**31 else x
