"""All that is known of what earlier releases stored. tests/releases holds their checkpoints and pickles.

- Format 1, of 0.1: PyTorch's `state_dict`, plus the keys of `precision`.
- Format 2, of 0.2: the keys of `state_bits` too. A pickle has the same keys in its live state.
- Format 3: the same keys, with metadata that names the storage. A checkpoint that was copied key by key, as
  `torch.distributed.checkpoint` does, has lost that and is read as format 2.

Pickles also name `fusestep._scaler` (0.1), `fusestep._integrations.converting._blank` and each optimizer's module.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, Final

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep._backends.dtypes import SIXTEEN_BITS
from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.passes.block_codes import keys_of
from fusestep._compiler.passes.codecs import COUNTER
from fusestep._compiler.passes.precision import WEIGHT_KEYS
from fusestep._compiler.specialization import Specialization
from fusestep._native import Limit
from fusestep._runtime.groups import params_of
from fusestep._runtime.options import AS_ADOPTED
from fusestep._runtime.state import packing
from fusestep._runtime.state.coded import CodedTensor
from fusestep._runtime.state.storage import Storage
from fusestep._runtime.state.store import SAVED_OPTIONS, Hidden, Store

OPTIONS_KEY: Final = "_extras"  # of the step options in a pickle
HIDDEN_KEY: Final = "_storage"  # of what is kept beside them, since format 3


def alias_moved_modules() -> None:
    """Lets a pickle find the `GradScaler` of 0.1."""
    sys.modules["fusestep._scaler"] = sys.modules["fusestep"]


def unpacked(rule: Rule, state: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
    """Returns a parameter's saved state with each slot under the rule's own key. No tensor is copied.

    Codes win over a tensor beside them, which the steps of 0.2 ignored.
    """
    result = dict(state)
    for key in (key for key in rule.slots if packing.is_packed(state, key)):
        result[key] = packing.unpacked(state, key, param.dtype)
        for part in keys_of(key):
            del result[part]
    return result


def options_in(saved: Iterable[tuple[Tensor, Mapping[str, Any], Specialization]]) -> dict[str, Any]:
    """Returns the storage options that a checkpoint without metadata shows by its keys.

    `saved` has each parameter with its state, and with its specialization under `precision="auto"`.
    """
    found: dict[str, Any] = {}
    large: list[Tensor] = []  # the parameters that have a counter, which either option would explain
    has_small_without_counter = has_large_without_counter = False
    for param, state, auto in saved:
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        is_large = any(tensor.numel() >= Limit.LARGE_TENSOR for tensor in tensors.values())
        if any(packing.is_packed(state, key) for key in auto.rule.slots):
            found["state_bits"] = 8
        elif COUNTER in state and is_large:
            large.append(param)
        elif COUNTER in state:
            found["precision"] = "stochastic"
        has_small_without_counter |= not is_large and COUNTER not in state
        has_large_without_counter |= is_large and COUNTER not in state  # `state_bits` would have given it one
        if WEIGHT_KEYS & state.keys() and found.get("precision") != "full":
            rounded = [key for key, codec in auto.encoding.state.items() if codec.is_random and key in tensors]
            is_auto = auto.encoding.weight.buffers() and all(tensors[key].itemsize < 4 for key in rounded)
            found["precision"] = "auto" if is_auto else "full"
    narrow = [param.dtype in SIXTEEN_BITS for param in large]
    if any(narrow) and (has_large_without_counter or not has_small_without_counter):
        found.setdefault("precision", "stochastic")
    if large and not (all(narrow) and found.get("precision") == "stochastic"):
        found.setdefault("state_bits", 16)
    return found


def pickled(store: Store) -> dict[str, Any]:
    """Returns what a pickle has beyond PyTorch's, or in its place. All of it has plain types."""
    hidden = store.hidden
    kept = {"asked": set(hidden.asked), "counters": hidden.counters, "storages": list(map(tuple, hidden.storages))}
    coded = [(p, key) for p, state in store.states.items() for key in store.rule.slots if _is_coded(state, key)]
    states = defaultdict(dict, store.states) if coded else store.states
    for param, key in coded:
        others = {name: value for name, value in states[param].items() if name != key}
        states[param] = others | packing.packed(key, store.states[param][key])
    return {"state": states, OPTIONS_KEY: dict(store.options), HIDDEN_KEY: kept}


def unpickled(rule: Rule, pickle: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an optimizer's attributes, given its pickle from any release."""
    attributes = dict(pickle)
    options, states = AS_ADOPTED | attributes.pop(OPTIONS_KEY), pickle["state"]
    before_format_3 = {"asked": {name for name in SAVED_OPTIONS if options[name]}, "counters": {}, "storages": []}
    kept = attributes.pop(HIDDEN_KEY, before_format_3)
    hidden = Hidden(kept["asked"], kept["counters"], [Storage(*storage) for storage in kept["storages"]])
    for param, state in states.items():
        if isinstance(param, Tensor) and not torch.nn.parameter.is_lazy(param):
            new = unpacked(rule, state, param)
            if COUNTER in new:
                hidden.counters[param] = new.pop(COUNTER)
            if new.keys() != state.keys():
                states[param] = new
    return attributes | {"_step_options": options, "_hidden": hidden}


def add_matrix_view(group: dict[str, Any]) -> None:
    """Makes a group of 0.2's `MuonAdamW` say how that read three dimensions: as one matrix."""
    if group.get("use_muon") and any(param.dim() == 3 for param in group["params"]):
        group.setdefault("flatten", True)


def regrouped(optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Divides an optimizer's parameters among its groups as a checkpoint does, by their names. Returns the checkpoint.

    0.2's `MuonAdamW` gave some of a model's layers to the other optimizer.
    """
    present, saved = optimizer.param_groups, checkpoint["param_groups"]
    names, saved_names = ([group.get("param_names", []) for group in groups] for groups in (present, saved))
    params = dict(zip(chain(*names), params_of(present), strict=False))
    if names == saved_names or len(params) < len(params_of(present)) or sorted(params) != sorted(chain(*saved_names)):
        return checkpoint
    keys = [key for group in saved for key in group["params"]]
    if isinstance(keys[0], str):  # `torch.distributed.checkpoint` has listed the optimizer's own, by their paths
        by_name = dict(zip(params, keys, strict=True))
        saved = [group | {"params": [by_name[name] for name in group["param_names"]]} for group in saved]
    alike = {group["use_muon"]: group for group in present}
    optimizer.param_groups = [
        alike.get(group["use_muon"], present[0]) | {"params": [params[name] for name in group["param_names"]]}
        for group in saved
    ]
    return checkpoint | {"param_groups": saved}


def _is_coded(state: Any, key: str) -> bool:
    return isinstance(state, dict) and isinstance(state.get(key), CodedTensor)
