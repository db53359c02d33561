"""Stands in for `torch.optim`.

`SGD`, `Adagrad`, `Adam` and `AdamW` run on fusestep's kernels. Every other name is PyTorch's own.
"""

import sys

from torch.optim import (
    ASGD,
    LBFGS,
    Adadelta,
    Adafactor,
    Adamax,
    Muon,
    NAdam,
    Optimizer,
    RAdam,
    RMSprop,
    Rprop,
    SparseAdam,
    lr_scheduler,
    swa_utils,
)

from fusestep.optim import functional
from fusestep.optim._adagrad import Adagrad
from fusestep.optim._adam import Adam, AdamW
from fusestep.optim._sgd import SGD

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "functional",
    "lr_scheduler",
    "swa_utils",
]

# So that `from fusestep.optim.lr_scheduler import ...` works.
sys.modules[f"{__name__}.lr_scheduler"] = lr_scheduler
sys.modules[f"{__name__}.swa_utils"] = swa_utils

# A pickle then names the public module, and private files stay free to move.
for _optimizer in (SGD, Adagrad, Adam, AdamW):
    _optimizer.__module__ = __name__
