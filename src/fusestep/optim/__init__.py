"""Stands in for `torch.optim`.

`LBFGS`, `Optimizer` and `lr_scheduler` are PyTorch's own. The other optimizers run on fusestep's kernels, and so does
any subclass of `Base`.
"""

from typing import TYPE_CHECKING

import torch
from torch.optim import LBFGS as LBFGS
from torch.optim import Optimizer as Optimizer

from fusestep.optim import functional as functional
from fusestep.optim import lr_scheduler as lr_scheduler
from fusestep.optim import rules as rules
from fusestep.optim import swa_utils as swa_utils
from fusestep.optim._adadelta import Adadelta as Adadelta
from fusestep.optim._adafactor import Adafactor as Adafactor
from fusestep.optim._adagrad import Adagrad as Adagrad
from fusestep.optim._adam import Adam as Adam
from fusestep.optim._adam import AdamW as AdamW
from fusestep.optim._adamax import Adamax as Adamax
from fusestep.optim._ademamix import AdEMAMix as AdEMAMix
from fusestep.optim._adopt import Adopt as Adopt
from fusestep.optim._asgd import ASGD as ASGD
from fusestep.optim._base import Base as Base
from fusestep.optim._combined import Combined as Combined
from fusestep.optim._constructor import spell_out_options
from fusestep.optim._docstrings import add_shared_arguments
from fusestep.optim._lamb import Lamb as Lamb
from fusestep.optim._lars import Lars as Lars
from fusestep.optim._lion import Lion as Lion
from fusestep.optim._muon import Muon as Muon
from fusestep.optim._muon_adamw import MuonAdamW as MuonAdamW
from fusestep.optim._nadam import NAdam as NAdam
from fusestep.optim._normuon import NorMuon as NorMuon
from fusestep.optim._prodigy import Prodigy as Prodigy
from fusestep.optim._radam import RAdam as RAdam
from fusestep.optim._rmsprop import RMSprop as RMSprop
from fusestep.optim._row_wise_adagrad import RowWiseAdagrad as RowWiseAdagrad
from fusestep.optim._rprop import Rprop as Rprop
from fusestep.optim._schedule_free import AdamWScheduleFree as AdamWScheduleFree
from fusestep.optim._sgd import SGD as SGD
from fusestep.optim._sparse_adam import SparseAdam as SparseAdam
from fusestep.optim._stable_adamw import StableAdamW as StableAdamW

if not TYPE_CHECKING:  # a type checker goes by the `as` in each import
    globals().update({name: getattr(torch.optim, name) for name in torch.optim.__all__ if name not in globals()})
    _optimizers = [name for name, value in globals().items() if Base in getattr(value, "__mro__", ())[1:]]
    __all__ = sorted({*torch.optim.__all__, *_optimizers, "Base", "functional", "rules"})
    for _name in _optimizers:
        spell_out_options(globals()[_name].__init__)
        add_shared_arguments(globals()[_name])
