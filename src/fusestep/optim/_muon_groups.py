"""Decides which of a model's parameters Muon suits, the weights of its hidden layers, and which matrices they hold."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from fusestep._compiler.ir.graph import MatrixView
from fusestep.optim._muon_steps import USUAL_VIEW

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_NOT_LINEAR_MAPS = nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm
_LISTS = nn.ModuleList, nn.ModuleDict
_BLOCKS = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, nn.MultiheadAttention
_OUTPUT_GETTERS = "get_output_embeddings", "get_classifier"  # transformers' and timm's
_HEAD_NAME = re.compile(r"(^|_)(heads?|classifiers?|logits|unembed(ding)?|score|qa_outputs)$")


def groups_of(model: nn.Module) -> list[dict[str, Any]]:
    """Returns a group for Muon and one for AdamW, with their parameters' names."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy parameters, whose shapes are not known yet: run it once first")
    owned = [
        (param, _view_of(path, module, name, param))
        for path, module in model.named_modules()
        for name, param in module.named_parameters(recurse=False)
    ]
    owners = Counter(param for param, _ in owned)
    outputs = {param for layer in _output_layers(model) for param in layer.parameters()}
    views = {param: view for param, view in owned if view and owners[param] == 1 and param not in outputs}
    hidden = [(name, param) for name, param in model.named_parameters() if param in views]
    others = [(name, param) for name, param in model.named_parameters() if param not in views]
    options = _view_options({param: views[param] for _, param in hidden})
    return [{"params": hidden, "use_muon": True, **options}, {"params": others, "use_muon": False}]


def _view_options(views: dict[Any, MatrixView]) -> dict[str, Any]:
    """Returns those of `flatten`, `splits` and `transposed` that a group needs, each as one value or as a list."""
    options = {}
    for key, default in USUAL_VIEW.items():
        if key == "flatten" and all(param.dim() != 3 for param in views):  # the default suits all others
            continue
        values = {param: getattr(view, key) for param, view in views.items()}
        distinct = {value for param, value in values.items() if key != "flatten" or param.dim() > 2}
        if distinct - {default}:
            options[key] = list(values.values()) if len(distinct) > 1 else distinct.pop()
    return options


def _view_of(path: str, module: nn.Module, name: str, param: Tensor) -> MatrixView | None:
    """Returns which linear maps a module's parameter holds, or None if it holds none."""
    if isinstance(module, _NOT_LINEAR_MAPS) or "bias" in name or param.dim() < 2:
        return None
    if isinstance(module, _CONVOLUTIONS):
        is_depthwise = module.groups > 1 and min(module.in_channels, module.out_channels) == module.groups
        if name != "weight" or is_depthwise or min(param.size(0), param.shape[1:].numel()) == 1:
            return None
        # Each group of channels is a map of its own. A transposed convolution's groups would divide the columns.
        return MatrixView(True, 1 if module.transposed else module.groups, module.transposed)
    if min(param.shape[-2:]) == 1:
        return None
    if param.dim() == 2:  # a table of positions is usually a bare parameter of another name
        return MatrixView(transposed=_is_transposed(module, param)) if "weight" in name else None
    is_of_experts = "expert" in f"{path} {type(module).__name__} {name}".lower()
    if param.dim() == 3 and (is_of_experts or getattr(module, "num_experts", None) == param.size(0)):
        return MatrixView(flatten=False, transposed=_is_transposed(module, param))
    return None


def _is_transposed(module: nn.Module, param: Tensor) -> bool:
    """Returns whether a weight is stored as (inputs, outputs), as in GPT-2's `Conv1D` and in some models' experts."""
    if isinstance(flag := getattr(module, "is_transposed", None), bool):
        return flag
    fused, down = (getattr(module, name, None) for name in ("gate_up_proj", "down_proj"))
    if isinstance(fused, Tensor) and isinstance(down, Tensor):
        return fused.size(-1) == 2 * down.size(-2)
    widths = _widths(module)
    return widths is not None and widths == param.shape[-2:] and (widths[0] != widths[1] or hasattr(module, "nf"))


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """Returns the numbers of inputs and outputs of a module that is one linear map, and None for any other."""
    has_weight = parametrize.is_parametrized(module) or any(p.dim() > 1 for p in module.parameters(recurse=False))
    for names in (("in_features", "out_features"), ("in_channels", "out_channels"), ("nx", "nf")):
        if has_weight and all(name in vars(module) for name in names):
            return vars(module)[names[0]], vars(module)[names[1]]
    return None


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the layers that give the model's results, which a model without a head lacks."""
    modules = list(model.modules())
    answers = [getattr(module, name)() for module in modules for name in _OUTPUT_GETTERS if hasattr(type(module), name)]
    declared = [layer for answer in answers for layer in (answer if isinstance(answer, tuple) else [answer])]
    # A backbone whose classifier was removed names an `nn.Identity`.
    found = [layer for layer in declared if isinstance(layer, nn.Module) and list(layer.parameters())]
    blocks = {inner for block in _blocks(modules) for inner in block.modules()}
    found += _in_heads(model, "", blocks)

    backbones = [module for module in modules if _is_of_timm(module) or hasattr(type(module), _OUTPUT_GETTERS[0])]
    hidden = blocks.union(*(backbone.modules() for backbone in backbones))
    widths = {module: sizes for module in modules if (sizes := _widths(module))}
    tables = {module.num_embeddings for module in modules if isinstance(module, nn.Embedding)}
    vocabularies = tables - {inputs for inputs, _ in widths.values()}
    found += [layer for layer, (_, outputs) in widths.items() if outputs in vocabularies and layer not in hidden]
    found = found or [layer for layer in list(widths)[-1:] if layer not in hidden]
    return found + [layer for layer in _beside(found, widths) if layer not in hidden]


def _beside(heads: list[nn.Module], widths: dict[nn.Module, tuple[int, int]]) -> Iterator[nn.Module]:
    """Yields the layers that read as many features as a head does, and whose outputs no later layer seems to read.

    One that is fused, as queries, keys and values are, has a multiple of its reader's inputs.
    """
    features, layers = {widths[head][0] for head in heads if head in widths}, list(widths)
    for position, (layer, (inputs, outputs)) in enumerate(widths.items()):
        if inputs in features:
            read = features | {widths[later][0] for later in layers[position + 1 :]}
            if all(outputs % width for width in read if width):
                yield layer


def _is_of_timm(module: nn.Module) -> bool:
    """Returns whether a module is a model of timm's. It declares its classifier, so no head need be guessed."""
    return hasattr(type(module), "get_classifier") or "feature_info" in vars(module)


def _blocks(modules: list[nn.Module]) -> Iterator[nn.Module]:
    """Yields a model's repeated blocks: siblings of one type and shape, with several layers each. None is a head."""
    yield from (module for module in modules if isinstance(module, _BLOCKS))
    heads = {child for module in modules for name, child in module.named_children() if _HEAD_NAME.search(name)}
    for module in (module for module in modules if isinstance(module, (nn.Sequential, *_LISTS))):
        forms = {
            child: (type(child), *(param.shape for param in child.parameters() if param.dim() > 1))
            for child in module.children()
            if child not in heads
        }
        counts = Counter(forms.values())
        if module not in heads:
            yield from (child for child, form in forms.items() if counts[form] > 1 and len(form) > 2)


def _in_heads(module: nn.Module, name: str, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """Yields the last layers of what is named like a head, and of what a model of transformers adds to its base."""
    if module in blocks or _is_of_timm(module):
        return
    if _HEAD_NAME.search(name):
        for head in module.children() if isinstance(module, _LISTS) else [module]:
            yield from _last_layers([head], blocks)
        return
    children = dict(module.named_children())
    base = getattr(module, "base_model_prefix", None) if hasattr(type(module), "base_model_prefix") else None
    if base in children:
        yield from _last_layers([child for key, child in children.items() if key != base], blocks)
        return
    for key, child in children.items():
        yield from _in_heads(child, key, blocks)


def _last_layers(parts: list[nn.Module], blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """Yields the layers of some modules whose output width is not the input width of any later layer."""
    layers = [(layer, sizes) for part in parts for layer in part.modules() if (sizes := _widths(layer))]
    for position, (layer, (_, outputs)) in enumerate(layers):
        if layer not in blocks and all(inputs != outputs for _, (inputs, _) in layers[position + 1 :]):
            yield layer
