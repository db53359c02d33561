"""Arithmetic, loads, stores and loops as Triton source, with the same rounding as on the CPU."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fusestep._backends.triton.table import BLOCK, COUNT, FIRST_BLOCK

TILE = 1024  # gives each of 128 threads 128 bits of the narrowest dtype

# bfloat16 is converted by hand: older chips lack the instructions, and the interpreter rounds it wrongly.
TYPES = {
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.uint16",
    torch.int16: "tl.int16",
}

_OPERATIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "{0} * -1.0",  # Triton's own negation loses the sign of zero
    "abs": "tl.abs({0})",
    "sign": "({0} > 0).to({type}) - ({0} < 0).to({type})",
    "sqrt": "tl.sqrt({0})",
    "pow": "libdevice.pow({0}, {1})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "maximum": "tl.where({0} != {0}, {0}, tl.where({0} > {1}, {0}, {1}))",
    "minimum": "tl.where({0} != {0}, {0}, tl.where({0} < {1}, {0}, {1}))",
    "lerp": "tl.where(tl.abs({2}) < 0.5, {0}, {1}) + tl.where(tl.abs({2}) < 0.5, {2}, {2} - 1.0) * ({1} - {0})",
    "lt": "({0} < {1}).to({type})",
    "le": "({0} <= {1}).to({type})",
    "eq": "({0} == {1}).to({type})",
    "ne": "({0} != {1}).to({type})",
    "where": "tl.where({0} != 0, {1}, {2})",
    "detach": "{0}",
}
_IN_FLOAT32 = _OPERATIONS | {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}  # or they are approximate


class Place(NamedTuple):
    """Pointers to a tile of elements."""

    pointers: str
    dtype: torch.dtype
    mask: str = ""
    lanes: str = ""  # the elements' places after `at`


class Emitter:
    """Writes one function. Its methods take expressions, and return the names that they gave to results."""

    def __init__(self, name: str, *parameters: str) -> None:
        self._lines = [f"def {name}({', '.join(parameters)}):"]
        self._depth = 1

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    def write(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line for line in lines]

    def let(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self.write(f"{name} = {expression}")
        return name

    @contextmanager
    def within(self, heading: str) -> Iterator[None]:
        self.write(f"{heading}:")
        self._depth += 1
        yield
        self._depth -= 1

    def constant(self, value: float, shape: Sequence[int] = ()) -> str:
        """In float64. Triton would take a literal as float32."""
        (bits,) = struct.unpack("q", struct.pack("d", value))
        return self.let(f"tl.full({list(shape)}, {bits}, tl.int64).to(tl.float64, bitcast=True)")

    def apply(self, op: str, working: torch.dtype, *args: str) -> str:
        """One operation of a graph."""
        templates = _IN_FLOAT32 if working is torch.float32 else _OPERATIONS
        return self.let(templates[op].format(*args, type=TYPES[working]))

    def load(self, place: Place, working: torch.dtype) -> str:
        """Masked elements are zero."""
        value = f"tl.load({place.pointers}, {place.mask}, 0)" if place.mask else f"tl.load({place.pointers})"
        if place.dtype is torch.bfloat16:
            value = f"({value}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)"
        return self.let(f"{value}.to({TYPES[working]})")

    def store(self, place: Place, value: str) -> None:
        if place.dtype.itemsize == 2:
            value = self.let(f"{value}.to(tl.float32)")
        if place.dtype is torch.bfloat16:
            bits = self.let(f"{value}.to(tl.uint32, bitcast=True)")
            value = self.let(f"tl.where({value} != {value}, 0x7FC0, ({bits} + ({bits} >> 16 & 1) + 0x7FFF) >> 16)")
        self.write(f"tl.store({place.pointers}, {value}.to({TYPES[place.dtype]}), {place.mask or None})")

    def find_block(self) -> None:
        """From `table`, `rows`, `stride` and `blocks`, gives the program's `index`, `row`, `begin` and `end`."""
        self.write(
            "block = tl.program_id(0).to(tl.int64)",
            # Each row has a block, so among small tensors there is nothing left to search.
            "index = tl.maximum(block - (blocks - rows), 0)",
            "last = tl.minimum(block, rows - 1)",
        )
        with self.within("while index < last"):
            self.write(
                "middle = (index + last + 1) >> 1",
                f"is_reached = tl.load(table + middle * stride + {FIRST_BLOCK}) <= block",
                "index = tl.where(is_reached, middle, index)",
                "last = tl.where(is_reached, last, middle - 1)",
            )
        self.write(
            "row = table + index * stride",
            f"begin = (block - tl.load(row + {FIRST_BLOCK})) * {BLOCK}",
            f"end = tl.minimum(tl.load(row + {COUNT}), begin + {BLOCK})",
        )

    def sweep(self, tensors: Sequence[tuple[str, torch.dtype]], body: Callable[[list[Place]], None], tail: int) -> None:
        """Runs `body` over the elements `begin` to `end` of tensors at some addresses. `at` is its tile's first.

        Whole tiles of aligned tensors get 128-bit accesses. The rest goes under a mask, `tail` elements at a time.
        """
        is_aligned = f"({' | '.join(address for address, _ in tensors)}) % 16 == 0"
        last_whole = self.let(f"tl.where({is_aligned}, end - {TILE}, -1)")
        self.write("at = begin")
        for is_whole, width in ((True, TILE), (False, tail)):
            with self.within(f"while at <= {last_whole}" if is_whole else "while at < end"):
                lanes = self.let(f"tl.arange(0, {width})")
                mask = "" if is_whole else self.let(f"{lanes} < (end - at).to(tl.int32)")
                places = []
                for address, dtype in tensors:
                    first = f"({address} + at * {dtype.itemsize}).to(tl.pointer_type({TYPES[dtype]}))"
                    first = f"tl.multiple_of({first}, 16)" if is_whole else first
                    places.append(Place(self.let(f"{first} + {lanes}"), dtype, mask, lanes))
                body(places)
                self.write(f"at += {width}")
