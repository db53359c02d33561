from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from fusestep._expressions import Graph
from fusestep._host import Batch

def connect(
    functions: bytes,
    formats: bytes,
    types: tuple[type, type],
    layout: tuple[int, int, int, int],
    doubts_threads: bool,
    /,
) -> None: ...
def gather(
    params: Iterable[Tensor], keys: tuple[str, ...], state: Mapping[Tensor, Any] | None, cursor: int, /
) -> tuple[list[list[Any]], int]:
    """Columns for the parameters that have a gradient: parameters, gradients, then each key's state or None.

    `cursor` is a hint of where in `state` to look first. Pass 0, or what the call for the last group returned.
    """

class Table:
    """The checked pointers of some batches. They go stale: use a table at once, and drop it."""

    batches: list[Batch]
    leftovers: list[tuple[int, int, int]]
    """Batch, row and obstacles of each row that no kernel takes, in order."""
    kernel_rows: int
    """How many other rows there are."""

    def __init__(self, batches: list[Batch], allows_kernels: bool, picks: list[Tensor | None] | None, /) -> None: ...
    def formats(self, column: int, /) -> int:
        """A bit for each format that the kernels' rows have in a column."""

    def map(self, kernel_for: Callable[[Graph, int], tuple[int, int, int]], shared: tuple[Any, ...], /) -> list[Tensor]:
        """Runs each row's kernel on `shared` followed by its batch's numbers. Returns the tensors written."""

    def reduce(self, kernel_for: Callable[[int], int], column: int, order: float, /) -> float:
        """Adds a kernel's results over a column, or takes the largest if `order` is infinite."""
