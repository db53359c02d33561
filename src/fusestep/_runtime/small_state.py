"""Moves state between its forms under `state_bits`: floats under the slot's own key, or codes and grids."""

from collections.abc import Mapping, MutableMapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.blocks import block_count
from fusestep._backends.aten.tensors import dense_of, outline
from fusestep._compiler.frontend.integers import bits_of
from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.frontend.slots import PerElement, Slot, operand_of
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.ir import PARAM, Graph
from fusestep._compiler.passes.block_codes import BLOCK_CODES, VERSION, BlockCode, keys_of
from fusestep._compiler.passes.codecs import COUNTER, Codec
from fusestep._compiler.specialization import Specialization
from fusestep._native import Plan, Reason
from fusestep._runtime import execution
from fusestep._runtime.distributed.shards import describe, layouts_of, locals_of
from fusestep._runtime.groups import Groups, name_at, name_of
from fusestep._runtime.planning import kind_of, plan_lists, revise, settings_of, signature_of
from fusestep._runtime.state import States, dtype_of, loaded, with_state
from fusestep._runtime.validation import slot_error

_MAY_BE_STALE = Reason.MISSING | Reason.MISMATCH | Reason.LAYOUT
_NO_GRIDS = VERSION << 8  # the one word that is saved in place of the grids, beside decoded values


class DamagedState(ValueError):
    """State that cannot be converted. Its message goes on from the state's name."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(cause)
        self.key = key


def take_coded(
    state: MutableMapping[str, Any], slots: Mapping[str, Slot], small: Mapping[str, Codec], param: Tensor
) -> dict[str, Tensor]:
    """Takes out of `state` the slots that have codes or are to have them. Returns copies, in the form that is wanted.

    `slots` are the rule's, or where they are not to have codes, as they are stored.
    """
    converted: dict[str, Tensor] = {}
    for key, slot in slots.items():
        codec = small.get(key)
        if isinstance(slot, PerElement) and (_has_codes(state, key) or _awaits_codes(state, key, codec)):
            converted |= _converted(state, key, slot, codec, param)
            for taken in (key, *keys_of(key)):
                state.pop(taken, None)
    return converted


def convert_all(rule: Rule, groups: Groups, states: States, options: Mapping[str, Any], was_small: bool) -> None:
    """Brings existing state into the form that a new `state_bits` asks for, one parameter at a time."""
    for index, group in enumerate(groups):
        for position, param in enumerate(group["params"]):
            if state := states.get(param):
                specialization = settings_of(rule, group, options, index)[2](param).specialization
                try:
                    _convert(state, specialization, param, was_small and COUNTER in state)
                except DamagedState as error:
                    raise ValueError(f"the state {error.key!r} of {name_at(position, groups, index)} {error}") from None
                if was_small and COUNTER not in specialization.slots:
                    state.pop(COUNTER, None)


def convert_stale(plan: Plan, groups: Groups, states: States) -> None:
    """Does the same before a step, for state that was put there by hand, or whose parameter or group has changed."""
    changes: list[tuple[int, list[Any], None]] = []
    for entry in plan.fallback():
        state = entry.reasons & _MAY_BE_STALE and states.get(entry.param)
        specialization = entry.specialization
        if state and any(_is_stale(state, key, specialization, entry.param) for key in specialization.rule.slots):
            try:
                _convert(state, specialization, entry.param, retypes=False)
            except DamagedState as error:
                name = name_of(entry.param, groups, entry.group)
                raise RuntimeError(f"cannot step {name}: its state {error.key!r} {error}") from None
            present = {key: state.get(key) for key in specialization.slots}
            changes.append((entry.position, locals_of(with_state(entry, present)), None))
    if changes:
        revise(plan, list(changes))


def portable(rule: Rule, state: dict[str, Any]) -> dict[str, Any]:
    """Returns state whose meaning survives a copy into another layout, or onto another number of ranks.

    Blocks that follow a shard or a permuted layout would not. Their values are saved, which bfloat16 holds exactly.
    """
    for codes_key, grids_key in map(keys_of, rule.slots):
        codes, grids = state.get(codes_key), state.get(grids_key)
        if not (isinstance(codes, Tensor) and isinstance(grids, Tensor) and codes.dtype in BLOCK_CODES):
            continue
        if layouts_of([codes])[0] or not codes.is_contiguous():
            state = state | {codes_key: _decoded(codes, grids), grids_key: grids.new_full((1,), _NO_GRIDS)}
    return state


def _has_codes(state: Mapping[str, Any], key: str) -> bool:
    return any(part in state for part in keys_of(key))


def _awaits_codes(state: Mapping[str, Any], key: str, codec: Codec | None) -> bool:
    return isinstance(codec, BlockCode) and state.get(key) is not None


def _is_stale(state: Mapping[str, Any], key: str, specialization: Specialization, param: Tensor) -> bool:
    codec = specialization.small.get(key)
    if not _has_codes(state, key):
        return _awaits_codes(state, key, codec)
    return not _suit(state.get(keys_of(key)[0]), codec, param) and (codec is not None or key in specialization.slots)


def _suit(codes: Any, codec: Codec | None, param: Tensor) -> bool:
    """Returns whether they are of this code, and have their blocks where the parameter has."""
    if not (isinstance(codes, Tensor) and codec is BLOCK_CODES.get(codes.dtype, False) and codes.shape == param.shape):
        return False
    codes, param = locals_of([codes, param])
    pairs = zip(codes.shape, codes.stride(), outline(param).stride(), strict=True)
    return all(size == 1 or own == wanted for size, own, wanted in pairs)


@torch.inference_mode(False)
@torch.no_grad()
def _convert(state: dict[str, Any], specialization: Specialization, param: Tensor, retypes: bool) -> None:
    """Converts one parameter's state in place. With `retypes`, bfloat16 that no codec asks for is widened too."""
    for key, declared in specialization.rule.slots_for(kind_of(param).ndim).items():
        slot, codec, value = specialization.slots.get(key, declared), specialization.small.get(key), state.get(key)
        if _is_stale(state, key, specialization, param) or (codec is None and _has_codes(state, key)):
            state.update(take_coded(state, {key: slot}, specialization.small, param))
        elif isinstance(slot, PerElement) and isinstance(value, Tensor) and value.is_floating_point():
            is_retyped = codec is not None or (retypes and value.dtype is torch.bfloat16)
            state[key] = value.to(dtype_of(slot, param, None)) if is_retyped else value


@torch.no_grad()
def _converted(state: Mapping[str, Any], key: str, slot: Slot, codec: Codec | None, param: Tensor) -> dict[str, Tensor]:
    if _has_codes(state, key):
        values, grids = _checked_codes(state, key, param)
        if values.dtype in BLOCK_CODES:
            if _suit(values, codec, param):
                copies = torch.empty_like(param, dtype=values.dtype), grids.to(param.device, copy=True).contiguous()
                locals_of(copies)[0].copy_(locals_of([values])[0])
                return dict(zip(keys_of(key), copies, strict=True))
            values = _decoded(values, grids.to(values.device))
    else:
        values = _checked(state, key, param)
    if isinstance(codec, BlockCode):
        return dict(zip(keys_of(key), _encoded(values, codec, param), strict=True))
    return {key: loaded(slot, values, param, {})}


def _checked(state: Mapping[str, Any], key: str, param: Tensor) -> Tensor:
    """Returns a tensor of the state that has a value for each element."""
    tensor = state.get(key)
    if not isinstance(tensor, Tensor):
        raise DamagedState(key, f"must be a tensor, but is {type(tensor).__name__}" if key in state else "is missing")
    if error := slot_error(PerElement(), tensor, param):
        raise DamagedState(key, error)
    own, wanted = layouts_of([tensor, param])
    if own != wanted:
        raise DamagedState(key, f"is {describe(own)}, but the parameter is {describe(wanted)}")
    return tensor


def _checked_codes(state: Mapping[str, Any], key: str, param: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a slot's codes and grids, or what `portable` saved in their place."""
    codes_key, grids_key = keys_of(key)
    codes, grids = _checked(state, codes_key, param), state.get(grids_key)
    cast = "an optimizer of PyTorch's casts it when loading"
    if not isinstance(grids, Tensor):
        raise DamagedState(grids_key, f"must be a tensor, but is {grids!r}" if grids_key in state else "is missing")
    if grids.dtype is not torch.int32:
        raise DamagedState(grids_key, f"must be int32, but is {grids.dtype}: {cast}")
    if codes.is_floating_point() and grids.shape == (1,) and (grids.is_meta or grids.item() == _NO_GRIDS):
        return codes, grids
    if codes.dtype not in BLOCK_CODES or codes.layout is not torch.strided:
        raise DamagedState(codes_key, f"must be dense int8 or uint8, but is {codes.dtype}: {cast}")
    if grids.shape != (wanted := (block_count(locals_of([codes])[0].numel()),)):
        raise DamagedState(grids_key, f"has shape {tuple(grids.shape)}, but needs {wanted}: one word for each block")
    if not grids.is_meta and len(versions := (grids >> 8 & 0xFF).unique()):
        if len(versions) == 1 and versions.item() > VERSION:
            raise DamagedState(grids_key, f"has version {versions.item()} of the format; this release reads {VERSION}")
        if versions.tolist() != [VERSION] or not BLOCK_CODES[codes.dtype].are_valid(grids).all():
            raise DamagedState(grids_key, f"is damaged: not all of its words are grids for {codes.dtype} codes")
    return codes, grids


@torch.no_grad()
def _decoded(codes: Tensor, grids: Tensor) -> Tensor:
    values = torch.empty_like(codes, dtype=torch.bfloat16)
    _run(_graphs(BLOCK_CODES[codes.dtype])[0], values, codes, grids)
    return values


def _encoded(values: Tensor, code: BlockCode, param: Tensor) -> tuple[Tensor, Tensor]:
    codes = torch.empty_like(param, dtype=code.dtype)
    local, values = locals_of([codes, dense_of(values) if values.is_sparse else values])
    if (values.stride(), values.device) != (local.stride(), local.device) or not values.is_floating_point():
        values = torch.empty_like(local, dtype=torch.float32).copy_(values)
    grids = local.new_empty(block_count(local.numel()), dtype=torch.int32)
    _run(_graphs(code)[1], values, local, grids)
    return codes, grids


def _run(graph: Graph, *tensors: Tensor) -> None:
    execution.run(plan_lists(signature_of(graph), [[tensor] for tensor in locals_of(tensors)]))


@cache
def _graphs(code: BlockCode) -> tuple[Graph, Graph]:
    """Returns the graphs that decode and encode, on values, codes and grids.

    Encoding rounds to nearest, and keeps the bits of values that were decoded.
    """
    tracer = Tracer()
    stored = [operand_of(key, slot) for key, slot in code.slots("", PerElement()).items()]
    value = tracer.load(PARAM)
    bits = bits_of(value)
    last_digit = (value - (bits & bits - 1).as_float32()).where(bits & 0x7FFFFF, value)  # the grid must resolve it
    encoded = code.encode_within(value, tracer.integer(1 << 31), bits_of(last_digit.abs()))
    return (
        tracer.graph([PARAM, *stored], (), {PARAM: code.decode(*map(tracer.load, stored))}),
        tracer.graph([PARAM, *stored], (), dict(zip(stored, encoded, strict=True))),
    )
