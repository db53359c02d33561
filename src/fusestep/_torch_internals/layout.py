"""Where the C extension finds PyTorch's functions, and a tensor's fields.

PyTorch has no stable function for a Python tensor's handle, its dispatch keys, its version count or its storage's
reference count. So C reads those from memory, and writes the last two. Their offsets are found at import, by searching
sample tensors. If that fails, fusestep warns and uses PyTorch operations. DLPack would avoid the search, but it hides
the negation and conjugation bits and the size of the storage.
"""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fusestep._torch_internals.tensors import increment_versions


def library() -> ctypes.CDLL:
    """Returns a handle that finds PyTorch's stable C functions."""
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)


def dtype_code(dtype: torch.dtype) -> int:
    """Returns the number by which those functions know a dtype."""
    return int(getattr(library(), "aoti_torch_dtype_" + str(dtype).removeprefix("torch."))())


class TensorLayout(NamedTuple):
    """Where C finds the fields that it cannot do without, and which dispatch keys it may meet.

    The keys tell in one word whether memory holds the tensor's values as they are. Asking through Python
    costs more than the rest of a small tensor's step.
    """

    # Offsets in bytes:
    handle: int  # in the Python object
    keys: int  # in the C++ object that the handle points to
    storage: int  # there too
    references: int  # in that storage: its counts of strong and weak references
    counter: int  # in the C++ object: the pointer to its counter of versions
    version: int  # in that counter
    # Sets of dispatch keys:
    host_keys: int  # of plain CPU tensors
    gpu_keys: int  # of plain CUDA tensors, which ROCm's are too
    visible_keys: int  # of all tensors whose address and extent mean something


@contextmanager
def making_plain_tensors() -> Iterator[None]:
    """Disables PyTorch's modes, so that the sample tensors are plain ones."""
    with (
        torch.inference_mode(False),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
    ):
        yield


@making_plain_tensors()
def tensor_layout() -> TensorLayout:
    """Finds the offsets by looking for known values in sample tensors. Raises LookupError if it cannot."""
    plain = torch.empty(2, dtype=torch.complex64, device="cpu")
    samples = [plain, plain.conj(), plain.conj().imag, torch.nn.Parameter(plain)]
    keys = [_raw(torch._C._dispatch_keys(sample)) for sample in samples]
    if len(set(keys[:3])) != 3:
        raise LookupError("dispatch keys do not show lazy conjugation and negation")
    implementations = [sample._cdata for sample in samples]
    gpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    for name in ("AutogradCUDA", "AutocastCUDA", "ADInplaceOrView"):
        gpu = gpu.add(getattr(torch._C.DispatchKey, name))
    (counter, version), (storage, references) = _version_offsets(), _storage_offsets()
    return TensorLayout(
        handle=offset_of(implementations, [id(sample) for sample in samples], limit=48),
        keys=offset_of(keys, implementations, limit=192),
        storage=storage,
        references=references,
        counter=counter,
        version=version,
        host_keys=keys[0],
        gpu_keys=_raw(gpu),
        visible_keys=keys[0] | keys[1] | keys[2] | _raw(gpu),
    )


def _version_offsets() -> tuple[int, int]:
    """Finds the version counter: the one thing that a tensor shares with its `detach()` and not with its `data`."""
    tensor = torch.empty(2, device="cpu")
    views = tensor, tensor.detach(), tensor.detach(), tensor.data, tensor.data
    words = [(ctypes.c_uint64 * 16).from_address(view._cdata) for view in views]
    places = [at for at, (a, b, c, d, e) in enumerate(zip(*words, strict=True)) if a == b == c and len({a, d, e}) == 3]
    if len(places) != 1:
        raise LookupError("a tensor's counter of versions is not where it was expected")
    counter = (ctypes.c_uint32 * 6).from_address(words[0][places[0]])
    increment_versions([tensor] * 37)
    before = list(counter)
    increment_versions([tensor])
    found = [at for at, pair in enumerate(zip(before, counter, strict=True)) if pair == (37, 38)]
    if len(found) != 1 or tensor._version != 38:
        raise LookupError("a tensor's version is not where it was expected")
    return 8 * places[0], 4 * found[0]


def _storage_offsets() -> tuple[int, int]:
    """Finds a tensor's storage, and in that a word with one weak reference and a strong one for each tensor."""
    seen, alone, shared = (torch.empty(size, device="cpu") for size in (2, 3, 4))
    storage = offset_of([seen.untyped_storage()._cdata], [seen._cdata], limit=176)
    views = shared[1:], shared[2:]
    words = [1 << 32 | count for count in (1, 1 + len(views))]
    references = offset_of(words, [word_at(tensor._cdata + storage) for tensor in (alone, shared)], limit=32)
    carrier = _without_storage()
    if word_at(carrier._cdata + storage):
        raise LookupError("a sparse tensor has a storage")
    return storage, references


def _without_storage() -> torch.Tensor:
    return torch.empty(0, layout=torch.sparse_coo, device="cpu")


@making_plain_tensors()
def release_storage(layout: TensorLayout, address: int) -> None:
    """Drops a reference that C took on a storage, by handing it to a tensor that is about to be destroyed."""
    carrier = _without_storage()
    ctypes.c_uint64.from_address(carrier._cdata + layout.storage).value = address


def _raw(keys: Any) -> int:
    return int(keys.raw_repr())


def word_at(address: int, kind: Any = ctypes.c_uint64) -> int:
    return int(kind.from_address(address).value)


def offset_of(words: Sequence[int], objects: Sequence[int], limit: int, kind: Any = ctypes.c_uint64) -> int:
    """Returns the first offset at which each object holds its word."""
    for offset in range(0, limit, ctypes.sizeof(kind)):
        if [word_at(address + offset, kind) for address in objects] == words:
            return offset
    raise LookupError("a tensor's fields are not where they were expected")
