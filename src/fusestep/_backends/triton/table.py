"""The words that kernels read from device memory, as _native/csrc/pack.c writes them, and their way there."""

import ctypes
import threading
from collections import OrderedDict

import torch
from torch import Tensor

BLOCK = 16384  # elements for one program

# A scalar argument is a kind and a payload. Kind 0 holds a float64's bits, and these hold an address.
KINDS = {torch.float32: 1, torch.float64: 2}

_KEPT_BYTES = 32 << 20
_ENTRY_BYTES = 64 << 10  # charged for each, so that a scheduler's many small ones do not pile up


class _Uploads:
    """Recent tables, by their content: a stale one cannot be found."""

    def __init__(self) -> None:
        self._tables: OrderedDict[tuple[bytes, torch.device, int], Tensor] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def __call__(self, words: bytes, device: torch.device) -> Tensor:
        """The words on the current device, for kernels on its current stream."""
        stream = _lasting_stream(device)
        if stream is None:
            return _copy_to(device, words)
        key = words, device, stream  # another stream could run ahead of the copy, or behind the table's release
        with self._lock:
            table = self._tables.get(key)
            if table is None:
                table = self._tables[key] = _copy_to(device, words)
                self._size += len(words) + _ENTRY_BYTES
                while self._size > _KEPT_BYTES and len(self._tables) > 8:
                    (oldest, _, _), _ = self._tables.popitem(last=False)
                    self._size -= len(oldest) + _ENTRY_BYTES
            else:
                self._tables.move_to_end(key)
        return table


upload = _Uploads()


def _lasting_stream(device: torch.device) -> int | None:
    """None during a capture: a graph needs tables of its own, which PyTorch keeps in the graph's pools."""
    if device.type == "cpu":
        return 0
    return None if torch.cuda.is_current_stream_capturing() else int(torch.cuda.current_stream(device).cuda_stream)


def _copy_to(device: torch.device, words: bytes) -> Tensor:
    # PyTorch does not reuse pinned memory until the copy from it is done.
    staged = torch.empty(len(words) // 8 + 1, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu")
    ctypes.memmove(staged.data_ptr(), words, len(words))
    return staged.to(device, non_blocking=True)
