"""Schedule-free AdamW (Defazio et al., 2024), with the arguments and state of schedulefree's."""

from typing import Any

from torch import Tensor

from fusestep._compiler.passes.precision import WEIGHT_KEYS, Precision
from fusestep._native.interrupts import Uninterrupted
from fusestep._runtime.state.storage import storage_of
from fusestep.optim._base import Base
from fusestep.optim._typing import Number, Options, ParamsT, Unpack
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerElement, PerGroup, State, Value


class AdamWScheduleFree(Base):
    """AdamW that needs no decay of its learning rate, since it averages the weights instead.

    Gradients are taken between that average and the latest point, `z`, which starts at the first weights. Call
    `train()` before training, and `eval()` before evaluating or saving: it puts the average into the parameters.

    Its arguments and state are those of schedulefree's AdamWScheduleFree. At each step, counted from 1:

        exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad**2
        update = grad / (sqrt(exp_avg_sq / (1 - beta2**step)) + eps) + weight_decay * param
        z = z - lr * update
        average = average + (z - average) / step
        param = beta1 * average + (1 - beta1) * z

    Args:
        betas: how near to the average gradients are taken, and the decay rate of their mean square.
        weight_decay: adds this multiple of the weights to the update.
        warmup_steps: the steps over which the learning rate rises from zero.
        r: a step's weight in the average is multiplied by `step**r`.
        weight_lr_power: a step's weight is also multiplied by the highest learning rate so far, to this power.
    """

    state_slots = {
        "z": PerElement("param", min_bits=32),
        "exp_avg_sq": PerElement(),
        "k": PerGroup(0),
        "weight_sum": PerGroup(0.0),
        "lr_max": PerGroup(-1.0),
        "scheduled_lr": PerGroup(0.0),
    }

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite = 0.0025,
        betas: tuple[Fraction, Fraction] = (0.9, 0.999),
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.0,
        warmup_steps: NonNegative = 0,
        r: Finite = 0.0,
        weight_lr_power: Finite = 2.0,
    ) -> Value:
        beta1, beta2 = betas
        step = state["k"] = state["k"] + 1
        lr = state["scheduled_lr"] = lr * (step / warmup_steps).clamp(max=1) if warmup_steps else lr
        lr_max = state["lr_max"] = state["lr_max"].maximum(lr)
        weight = step**r * lr_max**weight_lr_power
        weight_sum = state["weight_sum"] = state["weight_sum"] + weight
        share = (weight / weight_sum).where(weight_sum != 0, 0)

        exp_avg_sq = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
        update = grad / (exp_avg_sq.sqrt() * (1 - beta2**step) ** -0.5 + eps)
        if weight_decay:
            update = update + weight_decay * param
        z = state["z"]
        state["z"] = z - lr * update
        return param.lerp(z, share) + lr * (beta1 * (1 - share) - 1) * update

    def train(self) -> None:
        """Puts the weights at which gradients are taken into the parameters."""
        self._switch(True)

    def eval(self) -> None:
        """Puts the averaged weights into the parameters."""
        self._switch(False)

    def _switch(self, train_mode: bool) -> None:
        groups = [group for group in self.param_groups if group["train_mode"] != train_mode]
        moves: dict[tuple[float, Precision], list[Tensor]] = {}
        states, offloaded = {}, []
        for group in groups:
            beta1 = float(group["betas"][0])
            if not (started := [param for param in group["params"] if "z" in self.state.get(param, ())]):
                continue
            if not beta1:
                raise ValueError("betas[0] must be positive, or the averaged weights cannot be recovered")
            weight = 1 - beta1 if train_mode else 1 - 1 / beta1
            is_stochastic = storage_of(group, self._step_options).precision == "stochastic"
            for param in started:
                state = self.state[param]
                alias = param.detach().to(state["z"].device)
                offloaded += [(param, alias)] if alias.device != param.device else []
                alias.grad_dtype = None
                alias.grad, states[alias] = state["z"], state
                precision: Precision = "full" if WEIGHT_KEYS & state.keys() else "stochastic" if is_stochastic else None
                moves.setdefault((weight, precision), []).append(alias)
        with Uninterrupted():
            if moves:
                mover = _TowardGradient([{"params": moves[w, p], "weight": w, "precision": p} for w, p in moves])
                mover.state.update(states)
                mover.step()
            for param, alias in offloaded:
                param.detach().copy_(alias)
            for group in groups:
                group["train_mode"] = train_mode

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group.setdefault("train_mode", self.param_groups[0].get("train_mode", False))

    def _check_groups(self) -> None:
        # `torch.distributed.checkpoint` makes a new optimizer's state by a step at a rate of 0, which moves nothing.
        is_only_starting = not self.state and not any(group["lr"] for group in self.param_groups)
        if not (is_only_starting or all(group["train_mode"] for group in self.param_groups)):
            raise RuntimeError("the optimizer is in eval mode: call optimizer.train() before training")

    def __init__(
        self,
        params: ParamsT,
        lr: Number = ...,
        betas: tuple[Number, Number] = ...,
        eps: float = ...,
        weight_decay: float = ...,
        warmup_steps: int = ...,
        r: float = ...,
        weight_lr_power: float = ...,
        **options: Unpack[Options],
    ) -> None: ...  # for editors: `Base` generates it from the rule


class _TowardGradient(Base):
    """Moves weights toward their `.grad`. As a rule, it sees the bits of a weight that `precision` keeps as state."""

    @staticmethod
    def update_rule(param: Value, grad: Value, state: State, *, weight: Finite = 0.0) -> Value:
        return param.lerp(grad, weight)
