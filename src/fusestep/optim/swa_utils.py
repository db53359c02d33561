"""`torch.optim.swa_utils` under a second name. Type checkers read the imports, and Python gets the module itself."""

import sys

from torch.optim.swa_utils import *  # noqa: F403

sys.modules[__name__] = sys.modules["torch.optim.swa_utils"]
