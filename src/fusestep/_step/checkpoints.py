"""Makes loaded state the optimizer's own.

PyTorch's loader shares tensors with the checkpoint, keeps its layout, rounds scalars to the parameter's dtype, and
takes time quadratic in the number of parameters. So it is left to run the hooks and to match the groups.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fusestep._step.checks import Groups, name_at
from fusestep._step.options import PATH_KEYS
from fusestep._step.rule import Rule
from fusestep._step.upkeep import States


def keyed_by_parameter(optimizer: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The last hook before loading. PyTorch passes state through untouched if it does not know the key."""
    params: dict[Any, Tensor] = {}
    for saved, present in zip(checkpoint["param_groups"], optimizer.param_groups, strict=False):  # it checks the sizes
        params.update(zip(saved["params"], present["params"], strict=False))
    return checkpoint | {"state": {params.get(key, key): state for key, state in checkpoint["state"].items()}}


def adopt(rule: Rule, groups: list[dict[str, Any]], states: States, present_groups: Groups) -> None:
    """Prepares the groups and states that are about to replace an optimizer's, or refuses them."""
    for index, (group, present) in enumerate(zip(groups, present_groups, strict=True)):
        group.update({key: present[key] for key in PATH_KEYS if key in present})
        for position, param in enumerate(group["params"]):
            if param not in states:
                continue
            own = states[param] = dict(states[param])
            for key, value in own.items():
                slot = rule.state.get(key)
                if slot is None or not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(param):
                    own[key] = _moved(value, param)
                elif fault := slot.fault(value, param):
                    raise ValueError(f"the loaded state {key!r} of {name_at(position, groups, index)} {fault}")
                else:
                    own[key] = slot.adopt(value, param, group)


def _moved(value: Any, param: Tensor) -> Any:
    """A copy of state that no rule declares. What looks like the parameter follows its dtype, as in PyTorch."""
    if isinstance(value, Tensor):
        is_alike = value.is_floating_point() and param.is_floating_point() and value.dim() > 0
        return value.to(param.device, param.dtype if is_alike else value.dtype, copy=True)
    if type(value) in (list, tuple):
        return type(value)(_moved(item, param) for item in value)
    return {key: _moved(item, param) for key, item in value.items()} if isinstance(value, dict) else value
