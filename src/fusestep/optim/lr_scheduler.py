"""`torch.optim.lr_scheduler` under a second name. Type checkers read the imports, and Python gets the module itself."""

import sys

from torch.optim.lr_scheduler import *  # noqa: F403
from torch.optim.lr_scheduler import _LRScheduler as _LRScheduler

sys.modules[__name__] = sys.modules["torch.optim.lr_scheduler"]
