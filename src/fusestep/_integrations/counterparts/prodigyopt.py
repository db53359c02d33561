"""prodigyopt's Prodigy, which reads values in Python and so cannot be recorded. Its checkpoints keep their format."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fusestep import optim
from fusestep._compiler.frontend.slots import Count
from fusestep._integrations.counterparts.base import Counterpart
from fusestep._native import PLAIN_TYPES
from fusestep._runtime import group_state
from fusestep._runtime.groups import params_of
from fusestep._torch_internals.tensors import is_flattened_by_fsdp

# prodigyopt takes these from one group for all, where the rule reads each group's.
_SHARED = ("lr", "betas", "beta3", "use_bias_correction", "d0", "d_coef", "growth_rate", "decouple")


class Prodigy(Counterpart, optim.Prodigy):
    state_slots = {**optim.Prodigy.state_slots, "step": Count()}

    @staticmethod
    def refusal(optimizer: Any) -> str | None:
        groups = optimizer.param_groups
        if any(group.get("slice_p", 1) != 1 for group in groups):
            return "fusestep's Prodigy has no slice_p. Leave it at 1, and save memory with state_bits"
        if groups[0].get("fsdp_in_use") or any(map(is_flattened_by_fsdp, params_of(groups))):
            return "fusestep's Prodigy does not run under FullyShardedDataParallel"
        key = next((key for key in _SHARED if any(group[key] != groups[0][key] for group in groups)), None)
        return key and f"its groups differ in {key}, which fusestep's Prodigy would treat otherwise"

    @staticmethod
    def group_additions(optimizer: Any, index: int) -> dict[str, Any]:
        return group_state.first_values(Prodigy._rule, optimizer.param_groups[index])

    @staticmethod
    def exported_state(state: Mapping[str, Any]) -> dict[str, Any]:
        flat = {key: state[key].flatten() for key in ("s", "p0") if type(state.get(key)) in PLAIN_TYPES}
        count = {"step": int(state["step"])} if isinstance(state.get("step"), Tensor) else {}
        return {**state, **flat, **count}

    def state_dict(self) -> dict[str, Any]:
        checkpoint = super().state_dict()
        checkpoint["state"] = {key: self.exported_state(state) for key, state in checkpoint["state"].items()}
        return checkpoint
