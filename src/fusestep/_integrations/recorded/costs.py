"""Decides whether a replay is faster than the class's own step.

It counts and does not time, so that every run and every rank decides alike, and rounds alike. Costs are in µs.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from fusestep._compiler.frontend.recording.expressions import Unrecordable

_OPERATION = 2.5  # one of the class's, on a tiny tensor
_ELEMENT = {True: 1.5e-4, False: 4e-6}  # in one operation, on a CPU and on a GPU
_KERNEL_AS_OPERATIONS = 3  # a kernel takes as long for an element as so many operations

_REPLAY = 120.0
_ROLE = 20.0  # for each parameter that stands for a kind
_CALL = 2.5  # for each call that is followed, with the class's own Python
_PARAMETER = 0.5
_MARGIN = 1.3

_USUAL_OPERATIONS, _USUAL_CALLS = 12, 20


def check_gain(params: Sequence[Tensor], operations: Mapping[int | None, float], calls: int, roles: int) -> None:
    """Raises unless a replay clearly pays. `operations` has those of each parameter, by its position."""
    theirs, ours = 0.0, _REPLAY + _ROLE * roles + _CALL * calls + _PARAMETER * len(params)
    for position, param in enumerate(params):
        if count := operations.get(position):
            elements = param.numel() * _ELEMENT[param.is_cpu]
            theirs += count * (_OPERATION + elements)
            ours += _KERNEL_AS_OPERATIONS * elements
    if theirs < _MARGIN * ours:
        raise Unrecordable("its own step is as fast, for so few tensors of each kind")


def check_likely_gain(params: Sequence[Tensor], kinds: int) -> None:
    """Does the same for a usual optimizer, before anything is recorded."""
    check_gain(params, dict.fromkeys(range(len(params)), _USUAL_OPERATIONS), _USUAL_CALLS * (kinds + 1), kinds + 1)
