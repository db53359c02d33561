"""Index arithmetic for sweeps over rows and columns. Sizes and strides are read at run time, to keep kernels few.

A sweep's `layout` is a table with a row for each entry: a word for each temporary, and then a record for each axis.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

from fusestep._backends.shapes import Shape
from fusestep._backends.triton.emitter import Emitter
from fusestep._compiler.ir import CACHE_SIZE, Domain, Op
from fusestep._compiler.schedule import Sweep
from fusestep._native import Limit, Word

_IN_MEMORY, _SIZE, _MULTIPLIER, _SHIFT, _STRIDES = range(5)  # the words of a record. The nth names memory's nth axis


def divisor_words(divisor: int) -> tuple[int, int]:
    """Returns a signed multiplier and a shift that divide any number below 2**63. A divisor of 0 counts as 1.

    A GPU has no instruction for integer division, and the subroutine for it is slow and can spill registers.
    """
    divisor = max(divisor, 1)
    shift = (divisor - 1).bit_length()
    multiplier = (1 << 64 + shift) // divisor + 1  # its 65th bit is always set, and is left out
    return (multiplier + 2**63) % 2**64 - 2**63, shift


@lru_cache(8 * CACHE_SIZE)
def records_of(sweep: Sweep, shape: Shape) -> list[int]:
    """Returns the words of an entry's axes."""
    order = sorted(range(len(shape.sizes)), key=shape.strides.__getitem__)
    records = zip(order, shape.sizes, *map(shape.strides_of, _domains_of(sweep)), strict=True)
    return [word for axis, size, *strides in records for word in (axis, size, *divisor_words(size), *strides)]


def _domains_of(sweep: Sweep) -> list[Domain]:
    return sorted({sweep.domain, *(temporary.domain for temporary in sweep.temporaries)} - {Domain.TENSOR})


class Axes:
    """Emits the addresses and offsets of a sweep's operands, for the entry `index`."""

    def __init__(self, e: Emitter, sweep: Sweep, ndim: int) -> None:
        self.e, self.sweep, self.ndim, self.domains = e, sweep, ndim, _domains_of(sweep)
        self.row = f"layout + index * {len(sweep.temporaries) + ndim * (_STRIDES + len(self.domains))}"

    def address(self, position: int) -> str:
        """Emits an operand's address, as an integer."""
        column = position - len(self.sweep.graph.operands) + len(self.sweep.temporaries)
        if column < 0:
            return self.e.let(f"tl.load(entry + {Word.POINTERS + position})")
        temporary, pointer = self.sweep.temporaries[column], f"{self.row} + {column}"  # a SIZE is that word itself
        if temporary.op is Op.TOTAL:  # all entries read the same totals, but each writes a row of terms
            pointer = (
                f"totals + index * {Limit.MAX_TOTALS * (position in self.sweep.graph.written)} + {temporary.label}"
            )
        elif temporary.op is not Op.SIZE:
            pointer = f"workspace + tl.load({pointer})"
        return self.e.let(f"({pointer}).to(tl.int64)")

    def of(self, domain: Domain) -> list[int]:
        return [axis for axis in range(self.ndim) if domain >> axis & 1]

    def in_memory(self) -> list[str]:
        """Emits the axes' numbers, from the least stride to the greatest."""
        return [self._word(place, _IN_MEMORY) for place in range(self.ndim)]

    def count(self, domain: Domain) -> str:
        return self.e.let(" * ".join(["tl.full([], 1, tl.int64)", *(self._word(at, _SIZE) for at in self.of(domain))]))

    def walk(self, axes: Sequence[int | str]) -> Callable[[str, int], dict[Domain, str]]:
        """Returns the function that emits each domain's offset, from a number of steps along some axes.

        The first axis varies fastest. The function also takes the number's width, which is 32 or 64 bits.
        """
        fields = range(_SIZE, _STRIDES + len(self.domains))
        records = [[self._word(axis, field) for field in fields] for axis in axes]

        def offsets(number: str, bits: int) -> dict[Domain, str]:
            signed, found = f"tl.int{bits}", dict.fromkeys(self.domains, f"{number} * 0")
            for place, (size, multiplier, shift, *strides) in enumerate(records, 1):
                index = number
                if place < len(records):
                    multiplier = multiplier if bits == 64 else f"(({multiplier} >> 32) + 1)"
                    x, multiplier, shift = (f"{word}.to(tl.uint{bits})" for word in (number, multiplier, shift))
                    number = self.e.let(f"((tl.umulhi({x}, {multiplier}) + {x}) >> {shift}).to({signed})")
                    index = self.e.let(f"{index} - {number} * {size}.to({signed})")
                for domain, stride in zip(self.domains, strides, strict=True):
                    found[domain] += f" + {index} * {stride}.to({signed})"
            return found

        return offsets

    def _word(self, axis: int | str, field: int) -> str:
        record = f"{len(self.sweep.temporaries)} + {axis} * {_STRIDES + len(self.domains)}"
        return self.e.let(f"tl.load({self.row} + {record} + {field})")
