"""The optimizers of other packages that ours follow, and an adapter that makes each a yardstick in any dtype."""

import importlib
import importlib.util
import sys
import types
from contextlib import contextmanager
from functools import cache, partial

import torch


@contextmanager
def timm_optimizers():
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
def reference(name):
    """Returns the constructor of the optimizer that fusestep's of this name follows."""
    if name in ("Lamb", "Lars", "Adopt"):
        with timm_optimizers() as package:
            return getattr(package, name)
    module, kind = {
        "Adafactor": ("torch.optim", "Adafactor"),
        "StableAdamW": ("optimi", "StableAdamW"),
        "Prodigy": ("prodigyopt", "Prodigy"),
        "AdamWScheduleFree": ("schedulefree", "AdamWScheduleFree"),
        "AdEMAMix": ("bitsandbytes.optim.ademamix", "_ReferenceAdEMAMix"),
    }[name]
    constructor = getattr(importlib.import_module(module), kind)
    return partial(constructor, triton=False, kahan_sum=False) if name == "StableAdamW" else constructor


def in_training(optimizer):
    getattr(optimizer, "train", tuple)()
    return optimizer


class Adapter:
    """Runs a reference on copies, in at least float32, and rounds what it stores as our parameters are.

    In 16 bits the references have faults of their own. Some also overwrite gradients, or fail on an empty tensor.
    """

    def __init__(self, name, groups, **options):
        groups = list(groups)
        groups = groups if isinstance(groups[0], dict) else [{"params": groups}]
        self.name, self.copies = name, {}
        for param in (param for group in groups for param in group["params"] if param.numel()):
            self.copies[param] = param.detach().to(torch.promote_types(param.dtype, torch.float32), copy=True)
        groups = [group | {"params": [self.copies[p] for p in group["params"] if p.numel()]} for group in groups]
        self.inner = in_training(reference(name)(groups, **options))
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self):
        for param, copy in self.copies.items():
            copy.grad = None if param.grad is None else param.grad.to(copy.dtype, copy=True)
        self.inner.step()
        for param, copy in self.copies.items():
            copy.copy_(param.copy_(copy))
            for key, value in self.inner.state.get(copy, {}).items():
                if key not in ("step", "row_var", "col_var", "kahan_comp", "eps_sq"):
                    value.copy_(value.to(param.dtype))

    @property
    def state(self):
        return {param: self._as_ours(self.inner.state.get(copy, {}), param) for param, copy in self.copies.items()}

    def _as_ours(self, state, param):
        state = {key: value for key, value in state.items() if key not in ("kahan_comp", "eps_sq")}
        if "m1_m2" in state:
            state["m1"], state["m2"] = state.pop("m1_m2")
        for key, value in state.items():
            if key in ("s", "p0"):
                value = value.expand(param.numel()).reshape(param.shape)
            is_wide = key in ("row_var", "col_var")
            state[key] = (
                torch.as_tensor(value).float() if key == "step" else value if is_wide else value.to(param.dtype)
            )
        return state
