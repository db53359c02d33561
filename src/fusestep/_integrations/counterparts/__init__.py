"""The table of other packages' optimizers that run on fusestep's own rules."""

from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer

from fusestep import optim
from fusestep._integrations.counterparts import bitsandbytes, prodigyopt, torchao
from fusestep.optim._base import Base
from fusestep.optim._transformers_adafactor import TransformersAdafactor

COUNTERPARTS: dict[type[Optimizer], type[Base]] = {
    getattr(torch.optim, name): ours
    for name in torch.optim.__all__
    if isinstance(ours := getattr(optim, name), type) and issubclass(ours, Base)
}
"""fusestep's class for each of PyTorch's."""

# By patterns of names, so that nothing is imported.
_OF_OTHER_PACKAGES: dict[str, type[Base]] = {
    "transformers.optimization.Adafactor": TransformersAdafactor,
    "prodigyopt.prodigy.Prodigy": prodigyopt.Prodigy,
    "bitsandbytes.optim.adam.*": bitsandbytes.Adam,
    "bitsandbytes.optim.adamw.*": bitsandbytes.Adam,
    "bitsandbytes.optim.ademamix.[!_]*": bitsandbytes.AdEMAMix,
    "bitsandbytes.optim.lion.*": bitsandbytes.Lion,
    "bitsandbytes.optim.sgd.*": bitsandbytes.SGD,
    "bitsandbytes.optim.rmsprop.*": bitsandbytes.RMSprop,
    "bitsandbytes.optim.adagrad.*": bitsandbytes.Adagrad,
    "torchao.optim.adam.Adam8bit": torchao.Adam,
    "torchao.optim.adam.AdamFp8": torchao.Adam,
    "torchao.optim.adam.AdamW8bit": torchao.AdamW,
    "torchao.optim.adam.AdamWFp8": torchao.AdamW,
}


def counterpart_of(kind: type) -> Any:
    """Returns fusestep's class for one of PyTorch's or of another package, or None. A subclass has none."""
    return COUNTERPARTS.get(kind) or _by_name(f"{kind.__module__}.{kind.__qualname__}")


def known_base(kind: type) -> Any:
    """Returns the nearest base class that has a counterpart, or None."""
    return next((base for base in kind.__mro__ if counterpart_of(base)), None)


@cache
def _by_name(name: str) -> type[Base] | None:
    return next((ours for pattern, ours in _OF_OTHER_PACKAGES.items() if fnmatchcase(name, pattern)), None)
