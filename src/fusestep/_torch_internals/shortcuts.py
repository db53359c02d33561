"""Where the fields lie that PyTorch's C functions and its `.grad` getter would report.

Asking for them is a third of a small tensor's step. Unlike those in layout.py, they are optional: if the samples
leave any doubt, the C extension asks.
"""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep._torch_internals.layout import dtype_code, making_plain_tensors, offset_of, word_at

GRAD_GETTER = vars(torch._C.TensorBase)["grad"]
has_function_mode = torch._C._is_torch_function_mode_enabled  # which would intercept that getter

_INLINE_DIMS = 5


class Shortcuts(NamedTuple):
    """Offsets in bytes, and four values. C reads them by name."""

    # In a tensor's C++ object:
    dim: int
    sizes: int
    strides: int
    storage_offset: int
    dtype: int
    autograd: int
    python_object: int
    # In a COO tensor's:
    sparse_dim: int
    sparse_indices: int
    sparse_values: int
    # In what autograd keeps for it:
    grad: int
    # In its storage:
    data: int
    capacity: int
    allocation: int  # what the deleter is given
    deleter: int
    is_guarded: int  # a flag: the data may not be used as it is, as for a copy on write

    inline_dims: int  # beyond so many, sizes and strides are elsewhere
    allocators_deleter: int  # the address of the function that frees what the CPU allocator made
    undefined: int  # the address of the tensor that stands for no gradient
    sparse_keys: int  # the dispatch keys of a plain COO tensor on the CPU


def find_shortcuts() -> Shortcuts | None:
    """Finds the offsets by looking for known values in sample tensors. Returns None if one is in doubt."""
    try:
        with making_plain_tensors():
            shape = _shape_fields()
            return Shortcuts(**shape, **_gradient_fields(), **_storage_fields(), **_sparse_fields(shape["dim"]))
    except (AttributeError, LookupError, RuntimeError):
        return None


def _shape_fields() -> dict[str, int]:
    dtypes = torch.float32, torch.bfloat16, torch.complex128
    shapes = (7,), (9, 11, 6), range(2, 2 + _INLINE_DIMS)
    samples = [
        torch.empty(4000, dtype=dtype, device="cpu").as_strided([*shape], [size + 20 + at for size in shape], 50 + at)
        for at, (dtype, shape) in enumerate(zip(dtypes, shapes, strict=True))
    ]
    fields = {
        "dim": _in_tensors([sample.dim() for sample in samples], samples),
        "sizes": _in_tensors([sample.size(0) for sample in samples], samples),
        "strides": _in_tensors([sample.stride(0) for sample in samples], samples),
        "storage_offset": _in_tensors([int(sample.storage_offset()) for sample in samples], samples),
        "dtype": _in_tensors(list(map(dtype_code, dtypes)), samples, ctypes.c_uint16),
    }
    for name, expected in ("sizes", samples[-1].shape), ("strides", samples[-1].stride()):
        if tuple((ctypes.c_int64 * _INLINE_DIMS).from_address(samples[-1]._cdata + fields[name])) != expected:
            raise LookupError(name)
    return fields | {"inline_dims": _INLINE_DIMS}


def _gradient_fields() -> dict[str, int]:
    params, grads = ([torch.empty(2, device="cpu") for _ in range(2)] for _ in range(2))
    before = [[word_at(param._cdata + at) for at in range(0, 64, 8)] for param in params]
    references = sys.getrefcount(grads[0])
    params[0].grad, params[1].grad = grads
    if sys.getrefcount(grads[0]) != references + 1:
        raise LookupError("a gradient's Python object may die before it")
    # The one pointer that giving a tensor a gradient sets.
    made = [8 * at for at, word in enumerate(before[0]) if not word and word_at(params[0]._cdata + 8 * at)]
    if len(made) != 1:
        raise LookupError("autograd")
    records = [word_at(param._cdata + made[0]) for param in params]
    grad = offset_of([grad._cdata for grad in grads], records, limit=64)
    python_object = _in_tensors(list(map(id, grads)), grads)
    params[0].grad = params[1].grad = None
    undefined, other = (word_at(record + grad) for record in records)
    if undefined != other:
        raise LookupError("undefined")
    return {"autograd": made[0], "python_object": python_object, "grad": grad, "undefined": undefined}


def _storage_fields() -> dict[str, int]:
    plain = [torch.empty(size, device="cpu").untyped_storage() for size in range(3, 11)]
    addresses = [storage._cdata for storage in plain]
    pointers = [storage.data_ptr() for storage in plain]
    data = offset_of(pointers, addresses, limit=64)
    capacity = offset_of([storage.nbytes() for storage in plain], addresses, limit=80)
    allocation = data + 8 + offset_of(pointers, [address + data + 8 for address in addresses], limit=16)
    deleter = data + 16 if allocation == data + 8 else data + 8

    lazy, forbidden = torch._lazy_clone(torch.empty(2, device="cpu")), torch.empty(2, device="cpu")
    torch._C._set_throw_on_mutable_data_ptr(forbidden)
    guarded = [tensor.untyped_storage()._cdata for tensor in (lazy, forbidden)]
    flags = [0] * len(addresses) + [1] * len(guarded)
    flags_begin = capacity + 8
    starts = [address + flags_begin for address in addresses + guarded]
    is_guarded = flags_begin + offset_of(flags, starts, limit=8, kind=ctypes.c_uint8)

    # A copy on write has its own deleter, and all plain storages have one.
    deleters = {word_at(address + deleter) for address in addresses}
    if len(deleters) != 1 or word_at(guarded[0] + deleter) in deleters:
        raise LookupError("deleter")
    fields = {"data": data, "capacity": capacity, "allocation": allocation, "deleter": deleter}
    return fields | {"is_guarded": is_guarded, "allocators_deleter": deleters.pop()}


def _sparse_fields(dim: int) -> dict[str, int]:
    """The numbers of sparse and dense dimensions are followed by pointers to the indices and the values."""
    dims = (1, 3), (2, 5), (4, 2)
    samples = [torch.zeros([1] * (sparse + dense), device="cpu").to_sparse(sparse) for sparse, dense in dims]
    addresses = [sample._cdata for sample in samples]
    sparse_dim = offset_of([sparse for sparse, _ in dims], addresses, limit=256)
    if [word_at(address + sparse_dim + 8) for address in addresses] != [dense for _, dense in dims]:
        raise LookupError("dense_dim")
    fields = {"sparse_indices": sparse_dim + 16, "sparse_values": sparse_dim + 24}
    for sample, address in zip(samples, addresses, strict=True):
        parts = [word_at(address + offset) for offset in fields.values()]
        are_pointers = all(part > 1 << 16 and not part % 8 for part in parts)
        if not are_pointers or [word_at(part + dim) for part in parts] != [2, 1 + sample.dense_dim()]:
            raise LookupError("indices and values")
    return fields | {"sparse_dim": sparse_dim, "sparse_keys": int(torch._C._dispatch_keys(samples[0]).raw_repr())}


def _in_tensors(values: Sequence[int], tensors: Sequence[Tensor], kind: Any = ctypes.c_uint64) -> int:
    return offset_of(values, [tensor._cdata for tensor in tensors], limit=176, kind=kind)
