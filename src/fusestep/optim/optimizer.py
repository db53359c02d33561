"""`torch.optim.optimizer` under a second name. Type checkers read the imports, and Python gets the module itself."""

import sys

from torch.optim.optimizer import *  # noqa: F403
from torch.optim.optimizer import ParamsT as ParamsT
from torch.optim.optimizer import StateDict as StateDict

sys.modules[__name__] = sys.modules["torch.optim.optimizer"]
