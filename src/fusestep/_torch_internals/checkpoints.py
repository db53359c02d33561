"""What PyTorch does with a checkpoint before it hands that to an optimizer."""

from collections import OrderedDict
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from torch import Tensor

from fusestep._torch_internals.frames import callers


def with_metadata(checkpoint: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns the checkpoint with a `_metadata` attribute, as a module's `state_dict` has. `torch.save` keeps it."""
    result = OrderedDict(checkpoint)
    result._metadata = {"fusestep": metadata}  # type: ignore[attr-defined]
    return result


def metadata_of(checkpoint: Any) -> dict[str, Any]:
    """Returns what `with_metadata` attached to a checkpoint, or an empty dict."""
    return dict(getattr(checkpoint, "_metadata", {}).get("fusestep", {}))


def casting_silently() -> AbstractContextManager[Any]:
    """Keeps a newer PyTorch from warning that its loader casts state, for a caller that undoes the cast."""
    choice = getattr(import_module("torch.optim.optimizer"), "_preserve_state_dtype_on_load", None)
    is_undecided = choice is not None and choice.get() is None
    return import_module("torch.optim").preserve_state_dtype_on_load(False) if is_undecided else nullcontext()


def flattened_states() -> dict[int, dict[str, Any]]:
    """Returns the states, by their parameter's identity, that `torch.distributed.checkpoint` is loading from flat keys.

    Under `flatten_optimizer_state_dict` it hands over only the keys that the optimizer's live state has.
    """
    frame = next((frame for frame in callers() if frame.f_code.co_name == "_load_optim_state_dict"), None)
    if not frame:
        return {}
    owners = {
        f"state.{name}": id(param)
        for param, names in frame.f_locals["info"].fqn_param_mapping.items()
        for name in (names if isinstance(param, Tensor) else ())
    }
    states: dict[int, dict[str, Any]] = {}
    for path, value in frame.f_locals["state_dict"].items():
        owner, _, key = path.rpartition(".")
        if owner in owners:
            states.setdefault(owners[owner], {})[key] = value
    return states
