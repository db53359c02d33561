"""8-bit state as a checkpoint has it: plain codes and grids, under keys of their own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.blocks import block_count, block_maxima
from fusestep._compiler.passes.block_codes import BLOCK_SIZES, VERSION, keys_of
from fusestep._runtime.distributed.shards import layouts_of, locals_of
from fusestep._runtime.state.coded import CodedTensor, block_size_of, decode

_NO_GRIDS = VERSION << 8  # the one word that is saved in place of the grids, beside decoded values
_WAS_CAST = "an optimizer of PyTorch's casts it when loading"


class BadState(ValueError):
    """State that cannot be used. Its message completes a sentence that begins with the state's name."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(cause)
        self.key = key


def packed(key: str, state: CodedTensor) -> dict[str, Tensor]:
    """Returns the codes and grids as they are."""
    return dict(zip(keys_of(key), (state.codes, state.grids), strict=True))


def portable(key: str, state: CodedTensor) -> dict[str, Tensor]:
    """Returns tensors whose meaning survives a copy into another layout, or onto another number of ranks.

    Blocks that follow a shard or a permuted layout would not. Their values are saved, which bfloat16 holds exactly.
    """
    codes, grids = state.codes, state.grids
    if not layouts_of([codes])[0] and codes.is_contiguous():
        return packed(key, state)
    return dict(zip(keys_of(key), (decode(state, torch.bfloat16), grids.new_full((1,), _NO_GRIDS)), strict=True))


def is_packed(state: Mapping[str, Any], key: str) -> bool:
    """Returns whether a parameter's state has a slot's codes or grids."""
    return any(part in state for part in keys_of(key))


def unpacked(state: Mapping[str, Any], key: str, dtype: torch.dtype) -> Tensor:
    """Returns a slot's values, from what `packed` or `portable` gave, with no copy. Raises if that is damaged."""
    codes_key, grids_key = keys_of(key)
    codes, grids = _tensor_at(state, codes_key), _tensor_at(state, grids_key)
    if grids.dtype is not torch.int32:
        raise BadState(grids_key, f"must be int32, but is {grids.dtype}: {_WAS_CAST}")
    versions = [] if grids.is_meta else (grids >> 8 & 0xFF).unique().tolist()
    if len(versions) == 1 and versions[0] > VERSION:
        raise BadState(grids_key, f"has version {versions[0]} of the format; this release reads {VERSION}")
    if codes.is_floating_point() and grids.shape == (1,) and (grids.is_meta or grids.item() == _NO_GRIDS):
        return codes
    if codes.dtype not in (torch.int8, torch.uint8):
        raise BadState(codes_key, f"must be int8 or uint8, but is {codes.dtype}: {_WAS_CAST}")
    if not block_size_of(codes, grids):
        wanted = (block_count(locals_of([codes])[0].numel(), BLOCK_SIZES[0]),)
        raise BadState(grids_key, f"has shape {tuple(grids.shape)}, but needs a word for each block, such as {wanted}")
    coded = CodedTensor(codes, grids.to(codes.device), dtype)
    if not (coded.grids.is_meta or _is_intact(coded)):
        raise BadState(grids_key, f"is damaged: not all of its words are grids for {codes.dtype} codes")
    return coded


def _tensor_at(state: Mapping[str, Any], key: str) -> Tensor:
    tensor = state.get(key)
    if not isinstance(tensor, Tensor):
        raise BadState(key, f"must be a tensor, but is {type(tensor).__name__}" if key in state else "is missing")
    if tensor.layout is not torch.strided:
        raise BadState(key, f"must be dense, but has layout {tensor.layout}")
    return tensor


def _is_intact(state: CodedTensor) -> bool:
    """Returns whether each block has a valid grid, or was reset by zeroing its codes and its grid in place."""
    are_valid = state.code.are_valid(state.grids)
    if are_valid.all():
        return True
    (codes,) = locals_of([state.codes])
    are_zero = (state.grids == 0) & (block_maxima(codes.view(torch.uint8), codes, state.code.block_size) == 0)
    return bool((are_valid | are_zero).all())
