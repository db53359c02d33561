"""GNU OpenMP's threads do not survive a fork, and the child's first parallel loop would wait for them forever.

Kernels use threads on lists of tensors that are each too small for PyTorch to, so they would hang where it does not.
"""

import ctypes
import os
import sys
from pathlib import Path

_OMP_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def make_forks_safe(library: ctypes.CDLL) -> bool:
    """Has later forks end the threads first; the next loop starts new ones. Returns False if it may be too late."""
    if sys.platform == "linux" and _is_forked():
        return False
    if hasattr(os, "register_at_fork") and hasattr(library, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: library.omp_pause_resource_all(_OMP_PAUSE_SOFT))
    return True


def _is_forked() -> bool:
    try:
        fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields_after_name[6]) & _FORKED_WITHOUT_EXEC)
