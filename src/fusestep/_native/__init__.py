"""The C extension, connected to the running PyTorch. It makes plans from live tensors, and schedules CPU kernels."""

import ctypes
import warnings
from functools import partial

import torch

try:
    from fusestep._native import _C
except ImportError as error:  # it makes the plans for PyTorch's operations too, so nothing can stand in for it
    raise ImportError(
        f"fusestep's C extension cannot be loaded ({error}): build it for this system, by installing fusestep again "
        "with pip's `--no-binary fusestep`."
    ) from None
from fusestep._native import devices
from fusestep._native._C import Entry, GroupReader, Limit, Path, Plan, Reason, Signature, Word, free_gradients
from fusestep._native.forks import make_forks_safe
from fusestep._torch_internals import layout, shortcuts

Number = float | torch.Tensor

# A subclass may give its operations, or its memory, another meaning.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

CODES: dict[torch.dtype, int] = {getattr(torch, name): code for name, code in _C.DTYPE_CODES.items()}
DTYPES = {code: dtype for dtype, code in CODES.items()}
FLOAT_DTYPES = frozenset(dtype for dtype in CODES if dtype.is_floating_point or dtype.is_complex)

# Masks to test `Plan.gradient_dtypes` with.
HAS_FLOAT64 = sum(1 << CODES[dtype] for dtype in FLOAT_DTYPES if dtype.to_real() is torch.float64)
HAS_16_BITS = 1 << CODES[torch.bfloat16] | 1 << CODES[torch.float16]
HAS_COMPLEX = sum(1 << CODES[dtype] for dtype in FLOAT_DTYPES if dtype.is_complex)


def real_dtypes(codes: bytes) -> tuple[torch.dtype, ...]:
    """Returns the dtypes that kernels see, to which a complex number is a pair of reals."""
    return tuple(DTYPES[code].to_real() for code in codes)


def _connect() -> None:
    library, offsets = layout.library(), layout.tensor_layout()
    _C.connect(
        address_of=lambda name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value,
        number_of_dtype=lambda name: layout.dtype_code(getattr(torch, name)),
        layout=offsets,
        shortcuts=shortcuts.find_shortcuts(),
        plain_types=PLAIN_TYPES,
        grad_getter=shortcuts.GRAD_GETTER,
        has_function_mode=shortcuts.has_function_mode,
        release_storage=partial(layout.release_storage, offsets),
        is_forked=not make_forks_safe(library),
        emulates_gpu=devices.EMULATED,
    )


try:
    _connect()
except (AttributeError, LookupError, OSError) as error:
    warnings.warn(
        f"fusestep cannot read the tensors of torch {torch.__version__} ({error}), "
        "so it will use PyTorch operations in place of its kernels",
        stacklevel=2,
    )
