"""Switches the modes of a schedule-free optimizer for a trainer, so that it evaluates and saves the average."""

from collections.abc import Callable
from typing import Any


def has_modes(optimizer: Any) -> bool:
    """Returns whether it has `train()` and `eval()`, as fusestep's schedule-free optimizer and other packages' do."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


class Modes:
    """The base of a trainer's callback. It must come first, so that the other callbacks see the right weights."""

    is_in_step = False  # whether more of a training step may follow, with no hook to switch back before it

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def begin_step(self, *_: Any, **__: Any) -> None:
        self.is_in_step = True
        self._switch("train")

    def end_step(self, *_: Any, **__: Any) -> None:
        self.is_in_step = False

    def use_average(self, *_: Any, **__: Any) -> None:
        self.is_in_step = False
        self._switch("eval")

    # The events of transformers' Trainer, and then Lightning's.
    on_step_begin = on_train_batch_start = begin_step
    on_step_end = on_train_batch_end = end_step
    on_train_end = on_validation_start = on_exception = use_average

    @staticmethod
    def on_the_average(method: Callable[..., Any], modes: "Modes", *args: Any, **kwargs: Any) -> Any:
        """Calls a trainer's method in eval mode. Between steps that mode stays, for the callbacks that follow."""
        was_in_step = modes.is_in_step
        modes.use_average()
        try:
            return method(*args, **kwargs)
        finally:
            if was_in_step:
                modes.begin_step()

    def _switch(self, mode: str) -> None:
        optimizers = [self.trainer.optimizer] if hasattr(self.trainer, "optimizer") else self.trainer.optimizers
        for optimizer in filter(has_modes, optimizers):
            getattr(optimizer, mode)()
