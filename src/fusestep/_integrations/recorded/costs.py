"""Decides whether a replay is faster than the class's own step.

It counts and does not time, so that every run and every rank decides alike, and rounds alike. Costs are in µs.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from fusestep._compiler.frontend.recording.expressions import Extra
from fusestep._compiler.frontend.recording.formulas import Formula
from fusestep._compiler.frontend.recording.recorder import Form

NO_GAIN = "its own step is as fast, on so few tensors"

# A call on a tiny tensor and the Python around it, on a CPU and on a GPU.
_OPERATION = {Form.SINGLE: (2.4, 8.0), Form.FOREACH: (1.2, 0.6), Form.STACKED: (0.0, 0.0)}
_ELEMENT = 2.5e-4, 4e-6  # in one operation
_KERNEL_AS_OPERATIONS = 2  # a kernel takes as long for an element as so many operations
_THEIR_PARAMETER = 0.5
_NARROW_PRODUCT = 25.0  # on a CPU, what a product in 16 bits takes beyond one in float32

_REPLAY = 140.0
_ROLE = 15.0  # for each parameter that stands for a kind
_CALL = 4.0  # for each call that is followed, with the class's own Python
_PARAMETER, _MATRIX = 0.6, 8.0
_MARGIN = 1.1
# Recording and compiling take as long as hundreds of small steps. So for the first _PATIENCE steps, the expected
# speed-up must be _CAUTION times as large.
_CAUTION, _PATIENCE = 3.0, 1000

_USUAL_OPERATIONS, _USUAL_CALLS = 20, 20

Operations = Mapping[tuple[int | None, Form, int], int]  # how many there are, by their parameter, form and size


def pays(
    params: Sequence[Tensor],
    operations: Operations,
    calls: int,
    roles: int,
    formulas: Sequence[Formula] = (),
    caution: float = 1.0,
) -> bool:
    """Returns whether a replay is clearly faster. It follows `calls` calls, for `roles` parameters."""
    theirs, ours = 0.0, _REPLAY + _ROLE * roles + _CALL * calls + _PARAMETER * len(params)
    for param, formula in zip(params, formulas, strict=False):
        dtypes = [term.label.dtype for term in formula.terms if term.op is Extra.PRODUCT]
        ours += _MATRIX * bool(dtypes)
        theirs += _NARROW_PRODUCT * sum(dtype.itemsize == 2 for dtype in dtypes) * param.is_cpu
    for (position, form, size), count in operations.items():
        if position is not None:
            on_gpu = not params[position].is_cpu
            theirs += count * (_OPERATION[form][on_gpu] + size * _ELEMENT[on_gpu])
    for param in (params[position] for position in {key[0] for key in operations} if position is not None):
        theirs += _THEIR_PARAMETER
        ours += _KERNEL_AS_OPERATIONS * param.numel() * _ELEMENT[not param.is_cpu]
    return theirs >= caution * _MARGIN * ours


def is_likely_to_pay(params: Sequence[Tensor], kinds: int, steps: int) -> bool:
    """Estimates `pays` for a typical optimizer, before anything is recorded. `steps` is how many it has taken."""
    operations: Operations = {(at, Form.SINGLE, param.numel()): _USUAL_OPERATIONS for at, param in enumerate(params)}
    caution = _CAUTION if steps < _PATIENCE else 1.0
    return pays(params, operations, _USUAL_CALLS * (kinds + 1), kinds + 1, caution=caution)
