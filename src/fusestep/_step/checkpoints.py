"""Makes loaded state the optimizer's own."""

from typing import Any

import torch
from torch import Tensor

from fusestep._step.checks import Groups, name_at
from fusestep._step.options import PATH_KEYS
from fusestep._step.pipeline import States
from fusestep._step.rule import Rule


def adopt(rule: Rule, groups: list[dict[str, Any]], states: States, present_groups: Groups) -> None:
    """Prepares the groups and states that are about to replace an optimizer's, or refuses them.

    PyTorch's loader leaves tensors shared with the checkpoint and in its layout, and takes its choice of path.
    """
    for index, (group, present) in enumerate(zip(groups, present_groups, strict=True)):
        group.update({key: present[key] for key in PATH_KEYS if key in present})
        for position, param in enumerate(group["params"]):
            state = states.get(param, {})
            for key, slot in rule.state.items():
                tensor = state.get(key)
                if not isinstance(tensor, Tensor):
                    continue
                if torch.nn.parameter.is_lazy(param):  # it has no shape to compare with yet
                    state[key] = tensor.clone()
                elif fault := slot.fault(tensor, param):
                    raise ValueError(f"the loaded state {key!r} of {name_at(position, groups, index)} {fault}")
                else:
                    state[key] = slot.adopt(tensor, param, group)
