"""Moves state between its forms under `state_bits`: floats under the slot's own key, or codes and grids."""

from collections.abc import Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusestep._backends.aten.blocks import block_count, block_maxima
from fusestep._backends.aten.tensors import dense_of, outline
from fusestep._compiler.frontend.integers import bits_of
from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.frontend.slots import PerElement, Slot, operand_of
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.ir import PARAM, Graph
from fusestep._compiler.passes.block_codes import BLOCK_CODES, VERSION, BlockCode, keys_of
from fusestep._compiler.passes.codecs import COUNTER, COUNTER_SLOT, Codec
from fusestep._compiler.specialization import Specialization
from fusestep._native import Plan, Reason
from fusestep._runtime import execution
from fusestep._runtime.distributed.shards import describe, layouts_of, locals_of
from fusestep._runtime.groups import Groups, name_at, name_of
from fusestep._runtime.planning import check_parameters, kind_of, plan_lists, revise, settings_of, signature_of
from fusestep._runtime.state import Positions, States, dtype_of, initial, loaded, positions_in, with_state
from fusestep._runtime.validation import slot_error

_MAY_BE_STALE = Reason.MISSING | Reason.MISMATCH | Reason.LAYOUT
_NO_GRIDS = VERSION << 8  # the one word that is saved in place of the grids, beside decoded values


class DamagedState(ValueError):
    """State that cannot be converted. Its message completes a sentence that begins with the state's name."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(cause)
        self.key = key


def pop_converted(
    state: MutableMapping[str, Any], slots: Mapping[str, Slot], small: Mapping[str, Codec], param: Tensor
) -> dict[str, Tensor]:
    """Removes from `state` each slot that has 8-bit codes or is to get them. Returns copies in the wanted form.

    `small` gives the wanted codecs. For a slot that is not to have codes, `slots` gives the wanted dtype.
    """
    converted: dict[str, Tensor] = {}
    for key, slot in slots.items():
        codec = small.get(key)
        if isinstance(slot, PerElement) and (_has_codes(state, key) or _awaits_codes(state, key, codec)):
            converted |= _converted(state, key, slot, codec, param)
            for taken in (key, *keys_of(key)):
                state.pop(taken, None)
    return converted


def add_counter(state: dict[str, Any], param: Tensor, group: Mapping[str, Any], positions: Positions) -> None:
    """Gives state that was just made small its `rounding_counter`, so that it has the keys that a step leaves."""
    if state and COUNTER not in state:
        state[COUNTER] = initial(COUNTER_SLOT, param, None, group, positions)


def convert_all(rule: Rule, groups: Groups, states: States, options: Mapping[str, Any], was_small: bool) -> None:
    """Converts all state to the `state_bits` in `options`, one parameter at a time. A refusal changes nothing."""
    check_parameters(groups, options)
    positions = positions_in(groups)
    for group, param, specialization in list(_checked_parameters(rule, groups, states, options)):
        state = states[param]
        _convert(state, specialization, param, widens=was_small and COUNTER in state)
        if specialization.small:
            add_counter(state, param, group, positions)
        elif was_small and COUNTER not in specialization.slots:
            state.pop(COUNTER, None)


def _checked_parameters(
    rule: Rule, groups: Groups, states: States, options: Mapping[str, Any]
) -> Iterator[tuple[Mapping[str, Any], Tensor, Specialization]]:
    """Yields each parameter that has state, with its group and specialization. Raises if it cannot be converted."""
    for index, group in enumerate(groups):
        for position, param in enumerate(group["params"]):
            if not (state := states.get(param)):
                continue
            specialization = settings_of(rule, group, options, index)[2](param).specialization
            try:
                for key in rule.slots:
                    if _awaits_codes(state, key, specialization.small.get(key)):
                        _checked(state, key, param)
                    elif _has_codes(state, key):
                        _checked_codes(state, key, param)
            except DamagedState as error:
                raise ValueError(f"the state {error.key!r} of {name_at(position, groups, index)} {error}") from None
            yield group, param, specialization


def convert_stale(plan: Plan, groups: Groups, states: States) -> None:
    """Converts the state that a step finds in another form: it was put there by hand, or its parameter has changed."""
    changes: list[tuple[int, list[Any], None]] = []
    for entry in plan.fallback():
        state = entry.reasons & _MAY_BE_STALE and states.get(entry.param)
        specialization = entry.specialization
        if state and any(_is_stale(state, key, specialization, entry.param) for key in specialization.rule.slots):
            try:
                _convert(state, specialization, entry.param, widens=False)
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
    for key in rule.slots:
        codes_key, grids_key = keys_of(key)
        codes, grids = state.get(codes_key), state.get(grids_key)
        if not (isinstance(codes, Tensor) and isinstance(grids, Tensor) and codes.dtype in BLOCK_CODES):
            continue
        state = {own: value for own, value in state.items() if own != key}  # steps ignore it, but loading would not
        if layouts_of([codes])[0] or not codes.is_contiguous():
            state = state | {codes_key: _decoded(codes, grids), grids_key: grids.new_full((1,), _NO_GRIDS)}
    return state


def _has_codes(state: Mapping[str, Any], key: str) -> bool:
    return any(part in state for part in keys_of(key))


def _awaits_codes(state: Mapping[str, Any], key: str, codec: Codec | None) -> bool:
    return isinstance(codec, BlockCode) and state.get(key) is not None


def _is_stale(state: Mapping[str, Any], key: str, specialization: Specialization, param: Tensor) -> bool:
    """Returns whether a slot lacks the codes that it should have, or has codes that the step cannot use."""
    codec = specialization.small.get(key)
    if not _has_codes(state, key):
        return _awaits_codes(state, key, codec)
    is_used = codec is not None or key in specialization.slots
    return is_used and not _are_usable(state.get(keys_of(key)[0]), codec, param)


def _are_usable(codes: Any, codec: Codec | None, param: Tensor) -> bool:
    """Returns whether codes belong to this codec, and lie in memory in the parameter's order, which blocks follow."""
    if not (isinstance(codes, Tensor) and codec is BLOCK_CODES.get(codes.dtype, False) and codes.shape == param.shape):
        return False
    codes, param = locals_of([codes, param])
    pairs = zip(codes.shape, codes.stride(), outline(param).stride(), strict=True)
    return all(size == 1 or own == wanted for size, own, wanted in pairs)


@torch.inference_mode(False)
@torch.no_grad()
def _convert(state: dict[str, Any], specialization: Specialization, param: Tensor, widens: bool) -> None:
    """Converts one parameter's state in place. With `widens`, so is bfloat16 state that is no longer to be small."""
    for key, declared in specialization.rule.slots_for(kind_of(param).ndim).items():
        slot, codec, value = specialization.slots.get(key, declared), specialization.small.get(key), state.get(key)
        if _is_stale(state, key, specialization, param) or (codec is None and _has_codes(state, key)):
            state.update(pop_converted(state, {key: slot}, specialization.small, param))
        elif isinstance(slot, PerElement) and isinstance(value, Tensor) and value.is_floating_point():
            is_retyped = codec is not None or (widens and value.dtype is torch.bfloat16)
            state[key] = value.to(dtype_of(slot, param, None)) if is_retyped else value


@torch.no_grad()
def _converted(state: Mapping[str, Any], key: str, slot: Slot, codec: Codec | None, param: Tensor) -> dict[str, Tensor]:
    """Returns new tensors for one slot, by their keys: codes and grids if `codec` is a block code, and else floats.

    Where `state` has both forms, the one that is not wanted is the source. `set_optimizer_state_dict` merges a full
    checkpoint into the optimizer's own, which leaves the keys that the checkpoint lacks as placeholders.
    """
    if not _awaits_codes(state, key, codec):
        values, grids = _checked_codes(state, key, param)
        if values.dtype in BLOCK_CODES:
            if _are_usable(values, codec, param):
                copies = torch.empty_like(param, dtype=values.dtype), grids.to(param.device, copy=True).contiguous()
                locals_of(copies)[0].copy_(locals_of([values])[0])
                return dict(zip(keys_of(key), copies, strict=True))
            values = _decoded(values, grids.to(values.device))
    else:
        values = _checked(state, key, param)
    if isinstance(codec, BlockCode):
        return dict(zip(keys_of(key), _encoded(values, codec, param), strict=True))
    return {key: loaded(slot, values, param, {})}


def _tensor_at(state: Mapping[str, Any], key: str) -> Tensor:
    tensor = state.get(key)
    if not isinstance(tensor, Tensor):
        raise DamagedState(key, f"must be a tensor, but is {type(tensor).__name__}" if key in state else "is missing")
    return tensor


def _checked(state: Mapping[str, Any], key: str, param: Tensor) -> Tensor:
    """Returns `state[key]`. Raises unless it has the parameter's shape and is sharded alike."""
    tensor = _tensor_at(state, key)
    if error := slot_error(PerElement(), tensor, param):
        raise DamagedState(key, error)
    own, wanted = layouts_of([tensor, param])
    if own != wanted:
        raise DamagedState(key, f"is {describe(own)}, but the parameter is {describe(wanted)}")
    return tensor


def _checked_codes(state: Mapping[str, Any], key: str, param: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a slot's codes and grids, or what `portable` saved in their place. Raises if they are damaged."""
    codes_key, grids_key = keys_of(key)
    codes, grids = _checked(state, codes_key, param), _tensor_at(state, grids_key)
    cast = "an optimizer of PyTorch's casts it when loading"
    for own_key, tensor in ((codes_key, codes), (grids_key, grids)):
        if tensor.layout is not torch.strided:
            raise DamagedState(own_key, f"must be dense, but has layout {tensor.layout}")
    if grids.dtype is not torch.int32:
        raise DamagedState(grids_key, f"must be int32, but is {grids.dtype}: {cast}")
    versions = [] if grids.is_meta else (grids >> 8 & 0xFF).unique().tolist()
    if len(versions) == 1 and versions[0] > VERSION:
        raise DamagedState(grids_key, f"has version {versions[0]} of the format; this release reads {VERSION}")
    if codes.is_floating_point() and grids.shape == (1,) and (grids.is_meta or grids.item() == _NO_GRIDS):
        return codes, grids
    if codes.dtype not in BLOCK_CODES:
        raise DamagedState(codes_key, f"must be int8 or uint8, but is {codes.dtype}: {cast}")
    (local,) = locals_of([codes])
    if grids.shape != (wanted := (block_count(local.numel()),)):
        raise DamagedState(grids_key, f"has shape {tuple(grids.shape)}, but needs {wanted}: one word for each block")
    if not (grids.is_meta or _are_intact(local, grids)):
        raise DamagedState(grids_key, f"is damaged: not all of its words are grids for {codes.dtype} codes")
    return codes, grids


def _are_intact(codes: Tensor, grids: Tensor) -> bool:
    """Returns whether each block has a valid grid, or was reset by zeroing its codes and its grid in place."""
    are_valid = BLOCK_CODES[codes.dtype].are_valid(grids)
    if are_valid.all():
        return True
    are_zero = (grids == 0) & (block_maxima(codes.view(torch.uint8), codes).to(grids.device) == 0)
    return bool((are_valid | are_zero).all())


@torch.no_grad()
def _decoded(codes: Tensor, grids: Tensor) -> Tensor:
    values = torch.empty_like(codes, dtype=torch.bfloat16)
    _run(_graphs(BLOCK_CODES[codes.dtype])[0], values, codes, grids)
    return values


def _encoded(values: Tensor, code: BlockCode, param: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the nearest codes, in the parameter's layout, and their grids."""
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
    # A grid that resolves each value's lowest set bit loses nothing.
    last_digit = (value - (bits & bits - 1).as_float32()).where(bits & 0x7FFFFF, value)
    encoded = code.encode_within(value, tracer.integer(1 << 31), bits_of(last_digit.abs()))
    return (
        tracer.graph([PARAM, *stored], (), {PARAM: code.decode(*map(tracer.load, stored))}),
        tracer.graph([PARAM, *stored], (), dict(zip(stored, encoded, strict=True))),
    )
