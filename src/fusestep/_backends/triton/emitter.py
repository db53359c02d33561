"""Arithmetic, loads, stores and loops as Triton source, with the same rounding as on the CPU."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fusestep._backends.triton.table import BLOCK
from fusestep._compiler.ir import DType, Node, Op
from fusestep._native import Word

TILE = 1024  # gives each of 128 threads 128 bits of the narrowest dtype

# bfloat16 is converted by hand: older chips lack the instructions, and the interpreter rounds it wrongly.
TYPES = {
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.uint16",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
}

_OPERATIONS = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "{0} / {1}",
    Op.NEG: "{0} * -1.0",  # Triton's own negation loses the sign of zero
    Op.ABS: "tl.abs({0})",
    Op.SIGN: "({0} > 0).to({type}) - ({0} < 0).to({type})",
    Op.SQRT: "tl.sqrt({0})",
    Op.POW: "libdevice.pow({0}, {1})",
    Op.EXP: "libdevice.exp({0})",
    Op.LOG: "libdevice.log({0})",
    Op.TANH: "libdevice.tanh({0})",
    Op.ATAN2: "libdevice.atan2({0}, {1})",
    Op.FMOD: "libdevice.fmod({0}, {1})",
    Op.MAXIMUM: "tl.where({0} != {0}, {0}, tl.where({0} > {1}, {0}, {1}))",
    Op.MINIMUM: "tl.where({0} != {0}, {0}, tl.where({0} < {1}, {0}, {1}))",
    Op.LERP: "tl.where(tl.abs({2}) < 0.5, {0}, {1}) + tl.where(tl.abs({2}) < 0.5, {2}, {2} - 1.0) * ({1} - {0})",
    Op.LT: "({0} < {1}).to({type})",
    Op.LE: "({0} <= {1}).to({type})",
    Op.EQ: "({0} == {1}).to({type})",
    Op.NE: "({0} != {1}).to({type})",
    Op.WHERE: "tl.where({0} != 0, {1}, {2})",
    Op.DETACH: "{0}",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.SHIFT_LEFT: "{0} << {1}",
    Op.SHIFT_RIGHT: "({0}.to(tl.uint32, bitcast=True) >> {1}.to(tl.uint32, bitcast=True)).to(tl.int32, bitcast=True)",
    Op.TO_INT: "{0}.to(tl.int32)",
    Op.TO_BITS: "{0}.to(tl.float32).to(tl.int32, bitcast=True)",
    Op.FROM_BITS: "{0}.to(tl.float32, bitcast=True).to({type})",
    Op.ROUND_TO_FLOAT16: "{0}.to(tl.float32).to(tl.float16).to({type})",
}
_IN_FLOAT32 = _OPERATIONS | {Op.DIV: "tl.div_rn({0}, {1})", Op.SQRT: "tl.sqrt_rn({0})"}  # or they are approximate


class Place(NamedTuple):
    """Pointers to a tile of elements."""

    pointers: str
    dtype: torch.dtype
    mask: str = ""
    lanes: str = ""  # the elements' places after `at`

    @staticmethod
    def at(address: str, dtype: torch.dtype, offsets: str, mask: str = "") -> "Place":
        """Returns the place of the elements at some offsets from an address, which is an integer."""
        return Place(f"{address}.to(tl.pointer_type({TYPES[dtype]})) + ({offsets})", dtype, mask)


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
        """Emits an assignment to a new name, and returns that."""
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
        """Emits a float64. Triton would take a literal as float32."""
        (bits,) = struct.unpack("q", struct.pack("d", value))
        return self.let(f"tl.full({list(shape)}, {bits}, tl.int64).to(tl.float64, bitcast=True)")

    def integer(self, value: float, shape: Sequence[int] = ()) -> str:
        """Emits an int32."""
        return self.let(f"tl.full({list(shape)}, {int(value)}, tl.int32)")

    def node(self, node: Node, working: torch.dtype, *args: str) -> str:
        """Emits one node of a graph. A float result has the dtype `working`."""
        return self.apply(node.op, torch.int32 if node.dtype is DType.INT else working, *args)

    def apply(self, op: Op, working: torch.dtype, *args: str) -> str:
        """Emits one operation, whose result has the dtype `working`."""
        templates = _IN_FLOAT32 if working is torch.float32 else _OPERATIONS
        return self.let(templates[op].format(*args, type=TYPES[working]))

    def load(self, place: Place, working: torch.dtype) -> str:
        """Emits a load of floats as `working`, or of integers as int32. Masked elements are zero."""
        value = f"tl.load({place.pointers}, {place.mask}, 0)" if place.mask else f"tl.load({place.pointers})"
        if place.dtype is torch.bfloat16:
            value = f"({value}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)"
        return self.let(f"{value}.to({TYPES[working if place.dtype.is_floating_point else torch.int32]})")

    def store(self, place: Place, value: str, fits_bfloat16: bool = False) -> None:
        """Emits a store, which rounds to the place's dtype."""
        if place.dtype in (torch.float16, torch.bfloat16):
            value = self.let(f"{value}.to(tl.float32)")
        if place.dtype is torch.bfloat16:
            bits = self.let(f"{value}.to(tl.uint32, bitcast=True)")
            rounded = f"tl.where({value} != {value}, 0x7FC0, ({bits} + ({bits} >> 16 & 1) + 0x7FFF) >> 16)"
            value = self.let(f"{bits} >> 16" if fits_bfloat16 else rounded)
        self.write(f"tl.store({place.pointers}, {value}.to({TYPES[place.dtype]}), {place.mask or None})")

    def find_block(self) -> None:
        """From `table`, `entries`, `stride` and `blocks`, gives the program's `index`, `entry`, `begin` and `end`."""
        self.write(
            "block = tl.program_id(0).to(tl.int64)",
            # Each entry has a block, so among small tensors there is nothing left to search.
            "index = tl.maximum(block - (blocks - entries), 0)",
            "last = tl.minimum(block, entries - 1)",
        )
        with self.within("while index < last"):
            self.write(
                "middle = (index + last + 1) >> 1",
                f"is_reached = tl.load(table + middle * stride + {Word.FIRST_BLOCK}) <= block",
                "index = tl.where(is_reached, middle, index)",
                "last = tl.where(is_reached, last, middle - 1)",
            )
        self.write(
            "entry = table + index * stride",
            f"begin = (block - tl.load(entry + {Word.FIRST_BLOCK})) * {BLOCK}",
            f"end = tl.minimum(tl.load(entry + {Word.COUNT}), begin + {BLOCK})",
        )

    def sweep(
        self,
        tensors: Sequence[tuple[str, torch.dtype]],
        body: Callable[[list[Place]], None],
        tail: int,
        needs_short_offsets: bool = False,
    ) -> None:
        """Runs `body` over the elements `begin` to `end` of tensors at some addresses. `at` is its tile's first.

        Whole tiles of aligned tensors get 128-bit accesses. The rest goes under a mask, `tail` elements at a time.
        With `needs_short_offsets`, so does all of a tensor whose offsets do not fit in 32 bits.
        """
        is_aligned = f"({' | '.join(address for address, _ in tensors)}) % 16 == 0"
        if needs_short_offsets:
            is_aligned = f"({is_aligned}) & (tl.load(entry + {Word.COUNT}) <= {2**31 - 1})"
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
