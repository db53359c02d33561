"""Optimizers as a user would write them."""

from typing import Any

import torch

from fusestep import optim
from fusestep.optim.rules import PerElement, Scalar


class AdamW(optim.Base):
    """On fusestep's public base."""

    state_slots = {"step": Scalar(), "mean": PerElement(), "square": PerElement()}

    @staticmethod
    def update_rule(param, grad, state, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
        t = state["step"] = state["step"] + 1
        mean = state["mean"] = state["mean"].lerp(grad, 1 - betas[0])
        square = state["square"] = betas[1] * state["square"] + (1 - betas[1]) * grad**2
        spread = square.sqrt() * (1 - betas[1] ** t) ** -0.5
        return param * (1 - lr * weight_decay) - lr / (1 - betas[0] ** t) * mean / (spread + eps)


class Lion(torch.optim.Optimizer):
    """In the fewest of PyTorch's operations, since it has no Lion of its own."""

    def __init__(self, params: Any, lr: float, foreach: bool) -> None:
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
