"""Adafactor as the transformers package has it. `convert` gives its instances this step."""

from fusestep._compiler.frontend.slots import Count, Widened
from fusestep.optim._base import Base, refusing_sparse
from fusestep.optim.rules import Finite, Fraction, NonNegative, PerColumn, PerRow, Positive, Scalar, State, Value, rms


class TransformersAdafactor(Base):
    """Unlike PyTorch's, it adds `eps[0]` to each squared gradient, and has momentum and an absolute learning rate."""

    state_slots = {
        "step": Count(),
        "exp_avg": Widened(),
        "exp_avg_sq_row": PerRow(keepdim=False),
        "exp_avg_sq_col": PerColumn(keepdim=False),
        "exp_avg_sq": Widened(nonnegative=True),
        "RMS": Scalar(),
    }
    _sparse_error = refusing_sparse("Adafactor does not support sparse gradients.")

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite | None,
        eps: tuple[NonNegative, NonNegative],
        clip_threshold: Positive,
        decay_rate: Finite,
        beta1: Fraction | None,
        weight_decay: Finite,
        scale_parameter: bool,
        relative_step: bool,
        warmup_init: bool,
    ) -> Value:
        step = state["step"] = state["step"] + 1
        size = state["RMS"] = rms(param)
        if relative_step:
            lr = (step**-0.5).clamp(max=1e-6 * step if warmup_init else 1e-2)
        elif lr is None:
            raise ValueError("lr must be a number unless relative_step is True")
        if scale_parameter:
            lr = lr * size.clamp(min=eps[1])

        share, square = step**decay_rate, grad * grad + eps[0]
        if grad.ndim > 1:
            rows = state["exp_avg_sq_row"] = state["exp_avg_sq_row"].lerp(square.mean(-1), share)
            columns = state["exp_avg_sq_col"] = state["exp_avg_sq_col"].lerp(square.mean(-2), share)
            scale = (rows / rows.mean(-1, keepdim=True)).rsqrt().unsqueeze(-1) * columns.rsqrt().unsqueeze(-2)
        else:
            state["exp_avg_sq"] = state["exp_avg_sq"].lerp(square, share)
            scale = state["exp_avg_sq"].rsqrt()

        update = grad * scale
        update = update * (lr / (rms(update) / clip_threshold).clamp(min=1))
        if beta1 is not None:
            update = state["exp_avg"] = state["exp_avg"].lerp(update, 1 - beta1)
        if weight_decay:
            param = param * (1 - lr * weight_decay)
        return param - update
