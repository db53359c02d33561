"""The optimizers of other packages that fusestep's follow. Tests use them too."""

import importlib
import importlib.util
import runpy
import sys
import types
from contextlib import contextmanager
from functools import cache, partial
from typing import Any


@contextmanager
def timm_optimizers() -> Any:
    """Gives `timm.optim`. timm's own `__init__` and its models import torchvision, which its optimizers do not need."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    models = types.ModuleType("timm.models")
    models.group_parameters = None  # only for layer-wise decay
    before = set(sys.modules)
    sys.modules.update({"timm": package, "timm.models": models})
    try:
        yield importlib.import_module("timm.optim")
    finally:
        for name in set(sys.modules) - before:
            if name.partition(".")[0] == "timm":
                del sys.modules[name]


@cache
def reference(name: str) -> Any:
    """Returns the constructor of the optimizer that fusestep's of this name follows."""
    if name in ("Lamb", "Lars", "Adopt", "Muon"):
        with timm_optimizers() as package:
            return getattr(package, name)
    if name == "RowWiseAdagrad":  # TorchRec's own `__init__` imports FBGEMM, which this file does not need
        (folder,) = importlib.util.find_spec("torchrec").submodule_search_locations
        return runpy.run_path(f"{folder}/optim/rowwise_adagrad.py")[name]
    module, kind = {
        "Adafactor": ("torch.optim", "Adafactor"),
        "StableAdamW": ("optimi", "StableAdamW"),
        "Prodigy": ("prodigyopt", "Prodigy"),
        "AdamWScheduleFree": ("schedulefree", "AdamWScheduleFree"),
        "AdEMAMix": ("bitsandbytes.optim.ademamix", "_ReferenceAdEMAMix"),
    }[name]
    constructor = getattr(importlib.import_module(module), kind)
    return partial(constructor, triton=False, kahan_sum=False) if name == "StableAdamW" else constructor


def in_training(optimizer: Any) -> Any:
    """Returns an optimizer, ready to step. A schedule-free one has to be told so."""
    getattr(optimizer, "train", tuple)()
    return optimizer
