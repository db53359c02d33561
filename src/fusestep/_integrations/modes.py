"""Switches the modes of a schedule-free optimizer for a trainer, so that it evaluates and saves the average."""

from collections.abc import Callable, Iterable
from typing import Any


def has_modes(optimizer: Any) -> bool:
    """Returns whether it has `train()` and `eval()`, as fusestep's schedule-free optimizer and other packages' do."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


class Modes:
    """The base of a trainer's callback. It must come first, so that the other callbacks see the right weights."""

    is_in_step = False  # whether more of a training step may follow, with no hook to switch back before it

    def optimizers(self) -> Iterable[Any]:
        raise NotImplementedError

    def begin_step(self) -> None:
        self.is_in_step = True
        self._switch("train")

    def end_step(self) -> None:
        self.is_in_step = False

    def use_average(self) -> None:
        self.is_in_step = False
        self._switch("eval")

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
        for optimizer in filter(has_modes, self.optimizers()):
            getattr(optimizer, mode)()
