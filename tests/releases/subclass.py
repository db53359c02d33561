"""A user's class, which the recorded pickles name."""

import torch


class Subclass(torch.optim.AdamW):
    pass
