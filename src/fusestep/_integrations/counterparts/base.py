"""What it takes to step another package's optimizer whose state is not laid out as fusestep's."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusestep._runtime.state.coded import Decoding
from fusestep._torch_internals.subclasses import wrapper_like
from fusestep.optim._base import Base


class Counterpart(Base):
    """Follows the other package's class among the bases of an adopted optimizer. `_translate_state` reads its state.

    The static methods are given that package's optimizer, before its class changes.
    """

    changes_format: ClassVar = False  # then that package cannot load its checkpoints

    @staticmethod
    def refusal(optimizer: Any) -> str | None:
        """Returns why the rule would not step this optimizer as its own class does, or None."""
        return None

    @staticmethod
    def implied_options(optimizer: Any) -> dict[str, Any]:
        """Returns the step options that stand for its settings."""
        return {}

    @staticmethod
    def group_additions(optimizer: Any, index: int) -> dict[str, Any]:
        """Returns the keys that one of its groups needs for the rule."""
        return {}

    @staticmethod
    def exported_state(state: Mapping[str, Any]) -> dict[str, Any]:
        """Returns one parameter's state as the other package keeps it."""
        return dict(state)

    def _has_options(self) -> bool:
        return self.changes_format or super()._has_options()


class Quantized(Decoding):
    """Another package's small state, on its way into fusestep's. Only one tensor at a time is ever at full size."""

    decode: Callable[[], Tensor]

    def __new__(cls, decode: Callable[[], Tensor], like: Tensor) -> "Quantized":
        self = wrapper_like(cls, like, torch.float32, like.device)
        self.decode = decode
        return self

    def decoded(self) -> Tensor:
        return self.decode()
