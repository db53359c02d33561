"""Stands in for `torch.optim`.

`LBFGS`, `Optimizer` and `lr_scheduler` are PyTorch's own. The other optimizers run on fusestep's kernels, and so does
any subclass of `Base`.
"""

from typing import TYPE_CHECKING

import torch
from torch.optim import LBFGS, Optimizer

from fusestep.optim import functional, lr_scheduler, rules, swa_utils
from fusestep.optim._adadelta import Adadelta
from fusestep.optim._adafactor import Adafactor
from fusestep.optim._adagrad import Adagrad
from fusestep.optim._adam import Adam, AdamW
from fusestep.optim._adamax import Adamax
from fusestep.optim._ademamix import AdEMAMix
from fusestep.optim._adopt import Adopt
from fusestep.optim._asgd import ASGD
from fusestep.optim._base import Base
from fusestep.optim._constructor import spell_out_options
from fusestep.optim._docstrings import add_shared_arguments
from fusestep.optim._lamb import Lamb
from fusestep.optim._lars import Lars
from fusestep.optim._lion import Lion
from fusestep.optim._muon import Muon
from fusestep.optim._muon_adamw import MuonAdamW
from fusestep.optim._nadam import NAdam
from fusestep.optim._prodigy import Prodigy
from fusestep.optim._radam import RAdam
from fusestep.optim._rmsprop import RMSprop
from fusestep.optim._row_wise_adagrad import RowWiseAdagrad
from fusestep.optim._rprop import Rprop
from fusestep.optim._schedule_free import AdamWScheduleFree
from fusestep.optim._sgd import SGD
from fusestep.optim._sparse_adam import SparseAdam
from fusestep.optim._stable_adamw import StableAdamW

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Adopt",
    "Base",
    "Lamb",
    "Lars",
    "Lion",
    "Muon",
    "MuonAdamW",
    "NAdam",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RowWiseAdagrad",
    "Rprop",
    "SparseAdam",
    "StableAdamW",
    "functional",
    "lr_scheduler",
    "rules",
    "swa_utils",
]

if not TYPE_CHECKING:  # whatever else this version of PyTorch has
    _others = [name for name in torch.optim.__all__ if name not in __all__]
    globals().update({name: getattr(torch.optim, name) for name in _others})
    __all__ += _others

for _public in map(globals().get, __all__):
    if isinstance(_public, type) and issubclass(_public, Base) and _public is not Base:
        spell_out_options(_public.__init__)
        add_shared_arguments(_public)
