"""`precision` and `state_bits` for a recorded optimizer, whose class goes on seeing its state as it made it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Final

import torch
from torch import Tensor

from fusestep._compiler.frontend.hyperparameters import Range
from fusestep._compiler.frontend.recording.formulas import Formula
from fusestep._compiler.frontend.recording.rules import Along, Rounding, rule_of
from fusestep._compiler.passes.block_codes import BlockCode
from fusestep._compiler.passes.codecs import AS_IS
from fusestep._compiler.passes.precision import AS_IN_PYTORCH, WEIGHT_KEYS, Codecs
from fusestep._compiler.specialization import Specialization, specialize
from fusestep._native import Signature
from fusestep._runtime.distributed.shards import local_part
from fusestep._runtime.planning import step_signature
from fusestep._runtime.state.coded import CodedTensor, Decoding
from fusestep._runtime.state.slots import Owner, slots_of
from fusestep._runtime.state.storage import Storage
from fusestep._runtime.state.store import SAVED_OPTIONS, Counters

STORAGE_KEY: Final = "fusestep"
"""In a checkpoint, has `precision`, `state_bits` and `counters`. It is beside the state, where the class ignores it."""


class Keeper:
    """Knows how an optimizer's state is stored, and how its class would store it."""

    def __init__(self) -> None:
        self.storage = Storage()
        self.asked: set[str] = set()  # the options that the user chose, which a checkpoint does not change
        self.counters: Counters = {}
        self.dtypes: dict[tuple[Tensor, torch.dtype, str], torch.dtype] = {}  # the class's, by parameter and key
        self.has_encoded = False  # whether any state may be stored otherwise than the class would
        self.is_active = False  # whether the storage makes a difference to any parameter

    def look_at(self, params: Sequence[Tensor]) -> None:
        """Forgets parameters that are gone, and sets `is_active`, which `precision` alone leaves off for float32."""
        identities = set(map(id, params))
        for key in [key for key in self.dtypes if id(key[0]) not in identities]:
            del self.dtypes[key]
        is_asked = self.storage != Storage()
        self.is_active = is_asked and (self.has_encoded or any(self.codecs_for(p) is not AS_IN_PYTORCH for p in params))

    def codecs_for(self, param: Tensor) -> Codecs:
        return self.storage.codecs_for(param, False)

    def as_seen(self, state: Mapping[Any, Any] | None) -> dict[Any, Any]:
        """Returns a copy of a parameter's state, without what codecs have added."""
        seen = dict(state or {})
        for key in WEIGHT_KEYS if self.has_encoded else ():
            seen.pop(key, None)
        return seen

    def dtype_of(self, param: Tensor, key: str, dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype that the class gave some state. The first call for that state records `dtype` as it."""
        return self.dtypes.setdefault((param, param.dtype, key), dtype) if self.is_active else dtype

    def plain(self, param: Tensor, key: str, value: Any, keeps_digits: bool = False) -> Any:
        """Returns a value of the state as the class would have it."""
        value = value.decoded() if isinstance(value, Decoding) else value
        if (dtype := self.dtypes.get((param, param.dtype, key))) is None or not isinstance(value, Tensor):
            return value
        return value.to(torch.promote_types(dtype, value.dtype) if keeps_digits else dtype)

    def decode(self, states: Mapping[Any, Any]) -> None:
        """Stores all state as the class would, for its own step."""
        for param, state in states.items() if self.has_encoded else ():
            if isinstance(param, Tensor):
                for key in WEIGHT_KEYS:
                    state.pop(key, None)
                for key, value in state.items():
                    state[key] = self.plain(param, key, value)
        self.has_encoded = False

    @contextmanager
    def in_plain_dtypes(self, states: Mapping[Any, Any]) -> Iterator[None]:
        """Gives state the class's dtypes for the length of a block. What that leaves unchanged keeps its digits."""
        stored = [
            (state, key, state[key], dtype)
            for (param, _, key), dtype in (self.dtypes.items() if self.has_encoded else ())
            if isinstance((state := states.get(param, {})).get(key), Tensor) and state[key].dtype is not dtype
        ]
        try:
            for state, key, value, dtype in stored:
                state[key] = value.to(dtype)
            yield
        finally:
            for state, key, value, dtype in stored:
                if isinstance(state.get(key), Tensor) and torch.equal(state[key], value.to(dtype)):
                    state[key] = value

    def save(self, optimizer: Any, checkpoint: dict[str, Any]) -> None:
        """A hook that leaves only plain tensors in a checkpoint, none narrower than the class's own."""
        counters: dict[Any, Tensor] = {}
        checkpoint[STORAGE_KEY] = {name: getattr(self.storage, name) for name in SAVED_OPTIONS} | {"counters": counters}
        for param, key in _saved_keys(optimizer.param_groups, checkpoint):
            if state := checkpoint["state"].get(key):
                checkpoint["state"][key] = {name: self.plain(param, name, x, True) for name, x in state.items()}
            if param in self.counters:
                counters[key] = self.counters[param]

    def options_from(self, checkpoint: Any) -> dict[str, Any]:
        """Returns the options that a checkpoint changes. PyTorch's rounding is never taken on, since weights stall."""
        saved = checkpoint.get(STORAGE_KEY, {}) if isinstance(checkpoint, Mapping) else {}
        return {name: saved[name] for name in SAVED_OPTIONS if saved.get(name) and name not in self.asked}

    def load(self, optimizer: Any, checkpoint: Mapping[str, Any]) -> None:
        """Follows PyTorch's loader, which rounds all state to its parameter's dtype, and puts the digits back."""
        counters = checkpoint.get(STORAGE_KEY, {}).get("counters", {})
        for param, key in _saved_keys(optimizer.param_groups, checkpoint):
            state = optimizer.state.get(param, {})
            if self.codecs_for(param) is AS_IN_PYTORCH:
                continue
            self.has_encoded |= bool(state) or key in counters
            if key in counters:
                self.counters[param] = counters[key].clone()
            for name, saved in checkpoint["state"].get(key, {}).items():
                loaded = state.get(name)
                if not (isinstance(saved, Tensor) and isinstance(loaded, Tensor) and saved.shape == param.shape):
                    continue
                if name in WEIGHT_KEYS or saved.dtype.itemsize > loaded.dtype.itemsize:
                    if name not in WEIGHT_KEYS:  # which the class never sees, and so has no dtype for
                        self.dtype_of(param, name, loaded.dtype)
                    state[name] = saved.to(loaded.device, copy=True)


def _saved_keys(groups: Sequence[Any], checkpoint: Mapping[str, Any]) -> Iterable[tuple[Tensor, Any]]:
    for group, saved in zip(groups, checkpoint["param_groups"], strict=True):
        yield from zip(group["params"], saved["params"], strict=True)


def signature_of(
    formula: Formula,
    codecs: Codecs = AS_IN_PYTORCH,
    ranges: tuple[Range, ...] | None = None,
    states: Iterable[Any] = (),
) -> Signature:
    """Returns the signature of a formula under some codecs. `states` are those of its parameters."""
    specialization = _specialization(formula, codecs, ranges, frozenset())
    codes = specialization.encoding.state.items()
    unsigned = [key for key, code in codes if isinstance(code, BlockCode) and code.dtype is torch.uint8]
    # The proof of a sign takes for granted that the state has it now.
    if negative := {key for state in states for key in unsigned if state and _may_be_negative(state.get(key))}:
        specialization = _specialization(formula, codecs, ranges, frozenset(negative))
    return step_signature(specialization.rule, specialization, specialization.graph)


def _specialization(
    formula: Formula, codecs: Codecs, ranges: tuple[Range, ...] | None, negative: frozenset[str]
) -> Specialization:
    rounding = Rounding.NONE if codecs.weight is not AS_IS else Rounding.WEIGHTS if codecs.state_bits else Rounding.ALL
    return specialize(rule_of(formula, rounding, ranges, negative), (), codecs)


def _may_be_negative(value: Any) -> bool:
    if isinstance(value, CodedTensor):
        return value.codes.dtype is not torch.uint8
    return isinstance(value, Tensor) and bool((local_part(value) < 0).any())


@torch.inference_mode(False)
@torch.no_grad()
def new_state(formula: Formula, signature: Signature, param: Tensor) -> dict[str, Tensor]:
    """Returns memory for the state that a step makes, which its kernel fills."""
    specialization, made = signature.specialization, {}
    for key, dtype, lacks, ndim, _ in filter(lambda kind: kind.is_new, formula.state):
        codec = specialization.encoding.state.get(key, AS_IS)
        if isinstance(codec, BlockCode) or codec.dtype:
            made[key] = slots_of(specialization)[key].make(Owner(param, {}, dict))
        elif lacks == 0:
            made[key] = torch.zeros_like(param, dtype=dtype)
        else:
            slot = specialization.declared[key]
            shape = slot.shape_for(param.shape) if isinstance(slot, Along) else [1] * ndim
            made[key] = torch.zeros(shape, dtype=dtype, device=param.device)
    return made
