"""Peers that no package has."""

from typing import Any

import torch


class Lion(torch.optim.Optimizer):
    """In the fewest of PyTorch's operations, since it has no Lion of its own."""

    def __init__(self, params: Any, foreach: bool, lr: float = 1e-4) -> None:
        super().__init__(params, {"lr": lr, "foreach": foreach})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            self._step(group)

    def _step(self, group: dict[str, Any]) -> None:
        params, lr = group["params"], group["lr"]
        if params[0] not in self.state:
            self.state.update({param: {"exp_avg": torch.zeros_like(param)} for param in params})
        grads, means = [param.grad for param in params], [self.state[param]["exp_avg"] for param in params]
        if group["foreach"]:
            directions = torch._foreach_lerp(means, grads, 0.1)
            torch._foreach_sign_(directions)
            torch._foreach_add_(params, directions, alpha=-lr)
            torch._foreach_lerp_(means, grads, 0.01)
            return
        for param, grad, mean in zip(params, grads, means, strict=True):
            param.add_(mean.lerp(grad, 0.1).sign_(), alpha=-lr)
            mean.lerp_(grad, 0.01)
