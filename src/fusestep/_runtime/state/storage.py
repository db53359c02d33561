"""The step options that decide how state is stored. A parameter group may have its own."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from fusestep._compiler.passes.block_codes import BLOCK_SIZES
from fusestep._compiler.passes.precision import (
    AS_IN_PYTORCH,
    PRECISIONS,
    WITH_WIDE_STATE,
    Codecs,
    Precision,
    codecs_of,
)
from fusestep._compiler.passes.state_bits import StateBits
from fusestep._native import PLAIN_TYPES, Limit
from fusestep._runtime.distributed.shards import any_sharded, locals_of
from fusestep._runtime.groups import Groups, name_at
from fusestep._torch_internals.subclasses import has_own_operations
from fusestep._torch_internals.tensors import is_flattened_by_fsdp

IGNORES_GROUPS: Final = "ignores_groups"
"""Among an optimizer's options: to the code that made it, these names mean something else in a group."""

FULL_SIZE: Final = "full_size_state"
"""In a group: the positions of the parameters that `state_bits` leaves out."""

CHOICES: Final = {"precision": PRECISIONS, "state_bits": (None, 16, 8, "auto"), "lazy": (False, True)}


class Storage(NamedTuple):
    """One group's values. The defaults store as PyTorch does."""

    precision: Precision = None
    state_bits: StateBits = None
    lazy: bool = False

    def codecs_for(self, param: Any, is_differentiable: bool) -> Codecs:
        """Returns the codecs that one of the group's parameters asks for. What is no tensor is refused later."""
        codecs = codecs_of(self.precision, getattr(param, "dtype", None))
        if self.precision == "auto" and codecs is not AS_IN_PYTORCH:
            if is_differentiable or not _has_bits(param):
                codecs = AS_IN_PYTORCH
            elif _has_wide_gradient(param):
                codecs = codecs._replace(has_wide_gradient=True)
        if not (self.state_bits and _takes_state_bits(param)):
            return codecs
        if param.numel() >= Limit.LARGE_TENSOR:  # a DTensor goes by its whole size
            return codecs._replace(state_bits=self.state_bits, row_block=_row_block(param) if self.lazy else None)
        # A tensor that users have pruned brings bfloat16 state, which would stall if it were rounded to nearest.
        return codecs if is_differentiable else WITH_WIDE_STATE.get(param.dtype, codecs)

    def error_for(self, dtype: Any, is_differentiable: bool) -> str | None:
        """Returns why a parameter cannot be stored so, or None."""
        has_precision = self.precision != "auto" and codecs_of(self.precision, dtype) is not AS_IN_PYTORCH
        if not (is_differentiable and (has_precision or self.state_bits)):
            return None
        option = f"state_bits={self.state_bits}" if self.state_bits else f"precision={self.precision!r}"
        return f"{option} works on bits, which autograd cannot follow for differentiable=True"


def own_options(group: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that a group has in place of its optimizer's `options`."""
    found = {} if options.get(IGNORES_GROUPS) else {name: group[name] for name in CHOICES if name in group}
    return {name: value for name, value in found.items() if (name, value) != ("state_bits", "auto")}


def storage_of(group: Mapping[str, Any], options: Mapping[str, Any]) -> Storage:
    """Returns a group's own values, and for the others its optimizer's. Raises for a bad one."""
    storage = Storage(**{name: options[name] for name in CHOICES if name in options} | own_options(group, options))
    if storage.precision not in PRECISIONS:
        raise ValueError(f"precision must be 'auto', 'full', 'stochastic' or None, but is {storage.precision!r}")
    if storage.state_bits is not None and not (isinstance(storage.state_bits, int) and storage.state_bits in (8, 16)):
        raise ValueError(f"state_bits must be None, 16 or 8, but is {storage.state_bits!r}")
    if not isinstance(storage.lazy, bool):
        raise TypeError(f"lazy must be True or False, but is {storage.lazy!r}")
    return storage


def checked_storages(groups: Groups, options: Mapping[str, Any], first: int = 0) -> list[Storage]:
    """Returns the storage of each group from `first` on. Raises if a trainable parameter cannot have it."""
    storages = []
    for index, group in enumerate(groups[first:], first):
        try:
            storages.append(storage := storage_of(group, options))
        except (TypeError, ValueError) as error:
            raise type(error)(f"in parameter group {index}, {error}") from None
        is_differentiable = bool(group.get("differentiable"))
        for position, param in enumerate(group["params"] if is_differentiable or storage.state_bits else ()):
            cause = storage.error_for(param.dtype, is_differentiable)
            if storage.state_bits and is_flattened_by_fsdp(param):
                cause = "FullyShardedDataParallel cannot save small state. Use fully_shard, or leave state_bits off"
            if cause and param.requires_grad:
                raise ValueError(f"cannot step {name_at(position, groups, index)}: {cause}")
    return storages


def _row_block(param: Tensor) -> int | None:
    """Returns the largest size of block that crosses from no row into another, if there is one."""
    width = param.numel() // len(param)
    return next((size for size in BLOCK_SIZES if width % size == 0 and param.stride(0) == width), None)


def _has_bits(param: Tensor) -> bool:
    """Returns whether a parameter is an array of numbers. A quantized subclass, say, rounds them in its own way."""
    return param.layout is torch.strided and not has_own_operations(locals_of([param])[0])


def _has_wide_gradient(param: Tensor) -> bool:
    if not param.is_leaf:
        return False
    dtype = param.grad_dtype if param.grad is None else param.grad.dtype
    return dtype is not None and dtype.itemsize > param.dtype.itemsize


def _takes_state_bits(param: Any) -> bool:
    """Returns whether `state_bits` applies to a parameter's state, if it is large enough."""
    is_known = type(param) in PLAIN_TYPES or any_sharded([param])
    is_dense = is_known and param.layout is torch.strided and not param.is_nested
    return is_dense and param.is_floating_point()
