"""The words that kernels read from device memory, as _native/csrc/pack.c writes them, and their way there."""

import ctypes
import threading
from collections import OrderedDict

import torch
from torch import Tensor

from fusestep._backends.triton import jit
from fusestep._native.interrupts import Uninterrupted
from fusestep._torch_internals.modes import current_stream

BLOCK = 16384  # elements for one program

# A scalar argument is a kind and a payload. Kind 0 holds a float64's bits, and these hold an address.
KINDS = {torch.float32: 1, torch.float64: 2}

_SPARE_BYTES = 1 << 20
_KEPT_BYTES = 32 << 20
_ENTRY_BYTES = 64 << 10  # charged for each, so that a scheduler's many small ones do not pile up

_Key = tuple[bytes, torch.device, int]  # a table's words, its device and its stream


class _Uploads:
    """Recent tables, by their content: a stale one cannot be found."""

    def __init__(self) -> None:
        self._tables: OrderedDict[_Key, Tensor] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def __call__(self, words: bytes, device: torch.device) -> Tensor:
        """The words on the current device, for kernels on its current stream."""
        if jit.is_capturing(device):  # a graph needs tables of its own, which PyTorch keeps in the graph's pool
            with Uninterrupted(), self._lock:
                return _copy_to(device, words, _captured.take(words, device))
        # Another stream could run ahead of the copy, or behind the table's release.
        key = words, device, current_stream(device)
        try:  # each of these is atomic, so the usual case needs no lock
            self._tables.move_to_end(key)
            return self._tables[key]
        except KeyError:
            return self._add(key, words, device)

    def _add(self, key: _Key, words: bytes, device: torch.device) -> Tensor:
        with Uninterrupted(), self._lock:  # or the lock could stay held, and the size go wrong
            table = self._tables.get(key)  # another thread may have been faster
            if table is None:
                _captured.reserve(words, device)
                table = self._tables[key] = _copy_to(device, words, _pinned(len(words), device))
                self._size += len(words) + _ENTRY_BYTES
                while self._size > _KEPT_BYTES and len(self._tables) > 8:
                    (oldest, _, _), _ = self._tables.popitem(last=False)
                    self._size -= len(oldest) + _ENTRY_BYTES
        return table


upload = _Uploads()


class _CapturedTables:
    """Pinned memory for tables that a CUDA graph copies at each replay. It is never freed or written again.

    Some is set aside beforehand, since during a capture PyTorch's allocator of pinned memory may not be usable.
    """

    def __init__(self) -> None:
        self._spare: Tensor | None = None
        self._used: list[Tensor] = []

    def reserve(self, words: bytes, device: torch.device) -> None:
        """Makes sure that several tables of this size could be captured."""
        if self._spare is None or self._spare.nbytes < max(8 * len(words), _SPARE_BYTES // 2):
            self._spare = _pinned(max(16 * len(words), _SPARE_BYTES), device)

    def take(self, words: bytes, device: torch.device) -> Tensor:
        """Returns room for a table."""
        count = len(words) // 8 + 1
        if self._spare is None or len(self._spare) < count:
            self._spare = _pinned(len(words) + _SPARE_BYTES, device)
        room, self._spare = self._spare[:count], self._spare[count:]
        self._used.append(room)
        return room


_captured = _CapturedTables()


def _pinned(size: int, device: torch.device) -> Tensor:
    return torch.empty(size // 8 + 1, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu")


def _copy_to(device: torch.device, words: bytes, pinned: Tensor) -> Tensor:
    # PyTorch does not reuse pinned memory until the copy from it is done.
    ctypes.memmove(pinned.data_ptr(), words, len(words))
    return pinned.to(device, non_blocking=True)
