"""Decides which of a model's parameters Muon suits: the weights of its hidden layers."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_NOT_LINEAR_MAPS = nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm
_OUTPUT_GETTERS = "get_output_embeddings", "get_classifier"  # transformers' and timm's


def groups_of(model: nn.Module) -> list[dict[str, Any]]:
    """Returns a group for Muon and one for AdamW, with their parameters' names. An empty one is left out."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy parameters, whose shapes are not known yet: run it once first")
    owned = [(module, *named) for module in model.modules() for named in module.named_parameters(recurse=False)]
    owners = Counter(param for _, _, param in owned)
    outputs = {param for layer in _output_layers(model) for param in layer.parameters()}
    hidden = {param for module, name, param in owned if owners[param] == 1 and _is_matrix(module, name, param)}
    hidden -= outputs
    groups: list[dict[str, Any]] = [
        {"params": [named for named in model.named_parameters() if (named[1] in hidden) is flag], "use_muon": flag}
        for flag in (True, False)
    ]
    if any(map(_may_be_a_stack, hidden)):  # here it is a convolution
        groups[0]["flatten"] = True
    return [group for group in groups if group["params"]]


def shape_error(group: dict[str, Any]) -> str | None:
    """Returns why Muon cannot step one of a group's parameters, or None."""
    for param in group["params"]:
        shape = tuple(param.shape)
        if len(shape) < 2:
            return f"use_muon needs at least 2 dimensions, but a parameter has shape {shape}"
        if len(shape) > 2 and not group.get("flatten", not _may_be_a_stack(param)):
            return (
                f"use_muon would step a parameter of shape {shape} as one {shape[0]}x{param.shape[1:].numel()} matrix. "
                "If that is meant, as for a convolution, give its group 'flatten': True. A stack of experts needs "
                "use_muon=False, or a parameter for each expert"
            )
    return None


def _may_be_a_stack(param: Tensor) -> bool:
    return param.dim() == 3 and min(param.shape[1:]) > 1


def _is_matrix(module: nn.Module, name: str, param: Tensor) -> bool:
    """A table of positions is usually a bare parameter of another name, and a stack of experts is no convolution."""
    if "weight" not in name or isinstance(module, _NOT_LINEAR_MAPS):
        return False
    has_rows = param.dim() == 2 or (param.dim() > 2 and isinstance(module, _CONVOLUTIONS))
    return has_rows and min(param.size(0), param.shape[1:].numel()) > 1


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """Returns those that the model names, or else its last linear layer or convolution."""
    modules = list(model.modules())
    named = [getattr(module, name)() for module in modules for name in _OUTPUT_GETTERS if hasattr(type(module), name)]
    last = [module for module in modules if isinstance(module, (nn.Linear, *_CONVOLUTIONS))][-1:]
    layers = [layer for own in named for layer in (own if isinstance(own, tuple) else [own])]
    # A backbone whose classifier was removed names an `nn.Identity`.
    return [layer for layer in layers if isinstance(layer, nn.Module) and list(layer.parameters())] or [*last]
