"""The C extension, connected to the running PyTorch: it collects tensors, checks them and schedules kernels."""

import ctypes
import struct
import warnings
from enum import IntEnum
from typing import Any, Final, NamedTuple

import torch

from fusestep import _torch_internals
from fusestep._compiler import Graph
from fusestep._native import devices
from fusestep._native._C import Table, connect, gather, gather_groups
from fusestep._native.forks import make_forks_safe

__all__ = [
    "DTYPES",
    "HAS_COMPLEX",
    "HAS_FLOAT64",
    "MAX_COLUMNS",
    "MAX_NUMBERS",
    "PLAIN_TYPES",
    "Batch",
    "Number",
    "Obstacle",
    "Path",
    "Table",
    "gather",
    "gather_groups",
    "norm_dtype",
    "real_dtypes",
]

Number = float | torch.Tensor

# A subclass may give its operations, or its memory, another meaning.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Path(IntEnum):
    """What the caller asks for. A row with an obstacle may have to settle for less."""

    KERNEL = 0
    FOREACH = 1
    LOOP = 2
    DIFFERENTIABLE = 3


class Batch(NamedTuple):
    """A graph to apply to each row of some columns of tensors. The lists must not change while in use."""

    graph: Graph
    numbers: tuple[Number, ...]
    columns: list[list[Any]]
    path: Path
    origin: Any = None  # for whoever made it
    row_numbers: list[tuple[Number, ...]] | None = None  # in place of `numbers`; only kernels heed these

    def row(self, index: int) -> list[Any]:
        return [column[index] for column in self.columns]

    def with_row(self, row: list[Any]) -> "Batch":
        return Batch(self.graph, self.numbers, [[tensor] for tensor in row], self.path, self.origin)


class Obstacle:
    """Bits that say why a kernel cannot take a row; host.h describes them."""

    MISSING: Final = 1
    OPAQUE: Final = 2
    INDIRECT: Final = 4
    MISMATCH: Final = 8
    LAYOUT: Final = 16
    STORAGE: Final = 32
    OVERLAP: Final = 64
    DEVICE: Final = 128


# Those from 4 to 6 are pairs of those from 0.
_FLOATS = (
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.complex64,
    torch.complex128,
    torch.complex32,
)
FORMATS = dict(enumerate(_FLOATS)) | {8: torch.int64, 9: torch.int16}
DTYPES = frozenset(_FLOATS)
MAX_COLUMNS, MAX_NUMBERS = 16, 64  # as in the C

_FUNCTIONS = (
    "aoti_torch_get_dim",
    "aoti_torch_get_sizes",
    "aoti_torch_get_strides",
    "aoti_torch_get_dtype",
    "aoti_torch_get_storage_size",
    "aoti_torch_get_storage_offset",
    "aoti_torch_get_data_ptr",
    "aoti_torch_get_device_index",
    "torch_parallel_for",
)


def _formats_of(*dtypes: torch.dtype) -> int:
    return sum(1 << _FLOATS.index(dtype) for dtype in dtypes)


# Masks to test `Table.formats` with.
HAS_FLOAT64 = _formats_of(torch.float64, torch.complex128)
HAS_COMPLEX = _formats_of(torch.complex32, torch.complex64, torch.complex128)


def norm_dtype(formats: int) -> torch.dtype:
    """In which a user gets the norm of a column with these formats."""
    return torch.float64 if formats & HAS_FLOAT64 else torch.float32


def real_dtypes(formats: int, count: int) -> tuple[torch.dtype, ...]:
    """Unpacks a row's formats into the dtypes of its real numbers."""
    return tuple(FORMATS[formats >> 4 * column & 15].to_real() for column in range(count))


def _connect() -> None:
    library = _torch_internals.library()
    addresses = [ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in _FUNCTIONS]
    formats = bytearray(b"\xff" * 64)
    for index, dtype in FORMATS.items():
        formats[_torch_internals.dtype_code(dtype)] = index
    layout = _torch_internals.tensor_layout()
    shortcuts = _torch_internals.find_shortcuts() or ()
    functions, places, others = (struct.pack(f"{len(words)}P", *words) for words in (addresses, layout, shortcuts))
    access, doubts_threads = _torch_internals.GRAD_ACCESS, not make_forks_safe(library)
    connect(functions, bytes(formats), PLAIN_TYPES, access, places, others, doubts_threads, devices.EMULATED)


try:
    _connect()
except (AttributeError, LookupError, OSError) as error:
    warnings.warn(
        f"fusestep cannot read the tensors of torch {torch.__version__} ({error}), "
        "so it will use PyTorch operations in place of its kernels",
        stacklevel=2,
    )
