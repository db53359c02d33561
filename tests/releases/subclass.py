"""A user's classes, which the recorded pickles name."""

import torch


class Subclass(torch.optim.AdamW):
    pass


class Foreign(torch.optim.Optimizer):
    """An optimizer that fusestep has no rule for."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if not (state := self.state[param]):
                    state.update(step=0, momentum=torch.zeros_like(param))
                state["step"] += 1
                state["momentum"].lerp_(param.grad, 0.1)
                param.sub_(state["momentum"], alpha=group["lr"] / (1 - 0.9 ** state["step"]))
