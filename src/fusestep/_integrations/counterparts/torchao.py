"""torchao's 8-bit optimizers. Their groups and keys stay as they are, and their state gets fusestep's 8-bit code."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import optim
from fusestep._compiler.frontend.slots import Widened
from fusestep._integrations.counterparts.base import Counterpart, Quantized
from fusestep._runtime.distributed.shards import local_part
from fusestep.optim.rules import Finite, Fraction, NonNegative, Scalar, State, Value


def _adam_rule(is_decoupled: bool) -> Any:
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        betas: tuple[Fraction, Fraction],
        eps: NonNegative,
        weight_decay: NonNegative,
        amsgrad: bool,
    ) -> Value:
        flags = {"decoupled_weight_decay": is_decoupled, "amsgrad": amsgrad, "maximize": False}
        return optim.Adam.update_rule(
            param, grad, state, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **flags
        )

    return staticmethod(update_rule)


class Adam(Counterpart):
    changes_format = True
    state_slots = {"step": Scalar(), "exp_avg": Widened(), "exp_avg_sq": Widened(), "max_exp_avg_sq": Widened()}
    update_rule = _adam_rule(is_decoupled=False)

    @staticmethod
    def implied_options(optimizer: Any) -> dict[str, Any]:
        return {"state_bits": 8} | ({"precision": "stochastic"} if optimizer.bf16_stochastic_round else {})

    @staticmethod
    def _translate_state(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
        for key, value in state.items():
            if isinstance(value, Tensor) and type(local := local_part(value)).__module__.startswith("torchao.optim."):
                # A sharded tensor cannot wait, since the slots look at its layout.
                decode = partial(_decoded, value, param)
                state[key] = Quantized(decode, value) if local is value else decode()
        return state


class AdamW(Adam):
    update_rule = _adam_rule(is_decoupled=True)


def _decoded(state: Tensor, param: Tensor) -> Tensor:
    """`lerp` is the one operation that gives the values of torchao's tensors, sharded or not."""
    return state.float().lerp(torch.zeros_like(param, dtype=torch.float32, device=state.device), 0.0)
