"""Values for each block of elements. A tile holds whole blocks, but for the last of a tensor."""

import torch

from fusestep._backends.triton.emitter import TYPES, Emitter, Place


class Blocks:
    """The blocks of the tile that begins at `at`. Their values are a short vector."""

    def __init__(self, e: Emitter, tile: Place, size: int) -> None:
        self.e, self.mask, self.size = e, tile.mask, size
        self.width = f"{tile.lanes}.shape[0]"
        self.shape = f"[{self.width} // {self.size}, {self.size}]"
        self.lanes = e.let(f"tl.arange(0, {self.width} // {self.size})")

    def place(self, address: str, dtype: torch.dtype) -> Place:
        """Returns where the tile's values lie in the vector at an address."""
        first = f"({address} + at // {self.size} * {dtype.itemsize}).to(tl.pointer_type({TYPES[dtype]}))"
        mask = self.mask and self.e.let(f"{self.lanes} * {self.size} < (end - at).to(tl.int32)")
        return Place(self.e.let(f"{first} + {self.lanes}"), dtype, mask)

    def for_each_element(self, values: str) -> str:
        """Emits each element's value from its block's."""
        return self.e.let(f"tl.reshape(tl.broadcast_to({values}[:, None], {self.shape}), [{self.width}])")

    def count_of(self, flags: str) -> str:
        """Emits comparisons' results as terms of a sum, each multiplied by a 1 that is known only at run time.

        Otherwise LLVM turns a sum of many comparisons into a count of bits, which it packs in local memory.
        `entries` is the kernel's number of tensors, so it is at least 1.
        """
        return self.e.let(f"{flags} * tl.minimum(entries, 1)")

    def maxima(self, integers: str) -> str:
        """Emits the largest of each block."""
        present = f"tl.where({self.mask}, {integers}, {self.e.integer(-(2**31))})" if self.mask else integers
        return self.e.let(f"tl.max(tl.reshape({present}, {self.shape}), 1)")
