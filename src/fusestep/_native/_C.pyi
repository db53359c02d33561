from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from fusestep._compiler import Graph
from fusestep._native import Batch

def connect(
    functions: bytes,
    formats: bytes,
    types: tuple[type, type],
    grad_access: tuple[object, Callable[[], bool]],
    layout: bytes,
    shortcuts: bytes,
    doubts_threads: bool,
    emulates_gpu: bool,
    /,
) -> None: ...
def gather(
    params: Iterable[Tensor], keys: tuple[str, ...], state: Mapping[Tensor, Any] | None, cursor: int, /
) -> tuple[list[list[Any]], int]:
    """Columns for the parameters that have a gradient: parameters, gradients, then each key's state or None.

    `cursor` is a hint of where in `state` to look first. Pass 0, or what the call for the last group returned.
    """

def gather_groups(
    groups: Iterable[Mapping[str, Any]], state: Mapping[Tensor, Any], reader: tuple[Any, ...], /
) -> list[Batch]:
    """A batch for each run of groups that differ only in numbers. Its origin is their variant, and the first's index.

    `reader` holds the options' keys followed by the path's, a kind for each option, a pair of float64 bounds for each
    number, a dict to remember answers in, a function `learn`, and the class Batch. `learn(group, index)` gives the
    group's graph, state keys, path and variant, and then its numbers. It is asked unless all options are plain and
    there is an answer for their signs.
    """

class Table:
    """The checked pointers of some batches. They go stale: use a table at once, and drop it."""

    batches: list[Batch]
    leftovers: list[tuple[int, int, int]]
    """Batch, row and obstacles of each row that no kernel takes, in order."""
    kernel_rows: int
    """How many other rows there are."""
    devices: int
    """A bit for each device that they are on."""
    is_all_on_host: bool
    """Whether there are rows, and the host's kernels take them all."""

    def __init__(self, batches: list[Batch], allowed_devices: int, picks: list[Tensor | None] | None, /) -> None: ...
    def formats(self, column: int, /) -> int:
        """A bit for each format that the kernels' rows have in a column."""

    def map(self, kernel_for: Callable[[Graph, int], tuple[int, int, int]], shared: tuple[Any, ...], /) -> None:
        """Runs each host row's kernel on `shared` followed by its batch's numbers. Bumps versions."""

    def reduce(self, kernel_for: Callable[[int], int], column: int, order: float, /) -> float:
        """Adds a kernel's results over the host's part of a column, or takes the largest if `order` is infinite."""

    def pack(
        self, device: int, block: int, shared: tuple[Any, ...], locate: Callable[[Tensor], tuple[int, int]], /
    ) -> tuple[list[tuple[Graph, int, tuple[bytes, int, int]]], bytes]:
        """A GPU's rows for each graph and formats, and all of their numbers. Bumps versions.

        Rows come with their count, and their count of blocks. `locate` gives the two words of a number in a tensor.
        """

    def pack_column(self, device: int, block: int, column: int, /) -> tuple[bytes, int, int]:
        """A GPU's rows, with only one column."""
