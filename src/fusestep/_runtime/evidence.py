"""What a step has learnt of its gradients, and what follows from it.

The same arithmetic serves floats on the host, tensors on a device, and traced values. As the last, it becomes part of
a kernel's scalar stage, where it costs no launch.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fusestep._runtime.numbers import clip_factor

Scalar = Any  # a float, a 0-dim tensor or a traced value


class Decision(NamedTuple):
    inverse_scale: Scalar = 1.0
    clip_factor: Scalar = 1.0
    skip: Scalar = False


class Evidence(NamedTuple):
    """Its tensors are on one device."""

    scale: Scalar = 1.0  # of the loss
    found_inf: Scalar = 0.0  # the step is skipped if this is not zero,
    probe: Scalar = 0.0  # or if this is not finite
    max_norm: Scalar = math.inf
    norm: Scalar = 0.0
    norm_scale: Scalar = 1.0  # what the norm is yet to be divided by

    def unscaled_norm(self) -> Scalar:
        is_unscaled = isinstance(self.norm_scale, float) and self.norm_scale == 1
        return self.norm if is_unscaled else self.norm * _inverse(self.norm_scale)

    def skip(self) -> Scalar:
        return self.probe - self.probe + self.found_inf != 0  # NaN is not zero

    def decision(self, clips: bool) -> Decision:
        factor = clip_factor(self.max_norm, self.unscaled_norm()) if clips else 1.0
        return Decision(_inverse(self.scale), factor, self.skip())

    @property
    def hides_skip(self) -> bool:
        """Whether the host would have to wait, to learn if the step is skipped."""
        return isinstance(self.probe, Tensor) or isinstance(self.found_inf, Tensor)


def _inverse(scale: Scalar) -> Scalar:
    # A scale that has backed off to 0 is no error in PyTorch either.
    return math.inf if isinstance(scale, float) and not scale else 1 / scale
