"""What Muon and its variants share: which matrices a parameter holds, their momentum, and the size of their step."""

from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, Literal

from fusestep._compiler.frontend.hyperparameters import AsIs, Range
from fusestep._compiler.ir.graph import MatrixView
from fusestep._compiler.ir.stacks import split_error
from fusestep.optim._newton_schulz import read_coefficients
from fusestep.optim.rules import State, Value


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError("must be True or False")
    return value


def _count(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError("must be an int of at least 1")
    return int(value)


Steps = Annotated[Any, Range("at least 0 and less than 100", 0.0, 99.0)]
Adjustment = Literal["original", "match_rms_adamw", "spectral_unclamped"] | None
Polynomials = Annotated[Any, AsIs(read_coefficients)]
Flatten = Annotated[Any, AsIs(lambda value: value if value is None else _flag(value), may_vary=True)]
Splits = Annotated[Any, AsIs(_count, may_vary=True)]
Transposed = Annotated[Any, AsIs(_flag, may_vary=True)]

USUAL_VIEW: Mapping[str, Any] = {"flatten": None, "splits": 1, "transposed": False}
"""The keys of a group that say which matrices its parameters hold, and their defaults."""


def view_of(ndim: int, flatten: bool | None, splits: int, transposed: bool) -> MatrixView:
    """Returns which matrices a parameter holds, or raises if its group leaves that open."""
    if ndim < 2:
        raise ValueError(f"Muon only supports 2D parameters, but it has {ndim} dimensions: see MuonAdamW")
    if ndim == 3 and flatten is None:
        raise ValueError(
            "Muon only supports 2D parameters, unless it is told how to read 3 dimensions. Say flatten=True for "
            "one matrix, as in a convolution, or flatten=False for a stack of matrices, as of experts"
        )
    return MatrixView(ndim == 2 or flatten is not False, splits, transposed)


def check_shapes(group: Mapping[str, Any]) -> None:
    """Raises if Muon cannot step one of a group's parameters."""
    params, names = group["params"], group.get("param_names")
    given = [group.get(name, default) for name, default in USUAL_VIEW.items()]
    lists = [value if type(value) is list else [value] * len(params) for value in given]
    for position, (param, *options) in enumerate(zip(params, *lists, strict=False)):
        try:
            error = split_error(view_of(param.dim(), *options), param.shape)
        except ValueError as refusal:
            error = str(refusal)
        if error:
            name = repr(names[position]) if names else position
            raise ValueError(f"cannot step parameter {name} of shape {tuple(param.shape)}: {error}")


def advance_momentum(grad: Value, state: State, momentum: Value, nesterov: bool) -> Value:
    """Advances `momentum_buffer`, and returns what is to be orthogonalized."""
    buffer = state["momentum_buffer"] = state["momentum_buffer"].lerp(grad, 1 - momentum)
    return grad.lerp(buffer, momentum) if nesterov else buffer


def shape_factor(param: Value, view: MatrixView, adjust_lr_fn: str | None) -> Value:
    """Returns what the learning rate is multiplied by, for the shape of the parameter's matrices."""
    sides = (param.size(0), param.numel() / param.size(0)) if view.flatten else param.shape[-2:]
    rows, columns = sides[::-1] if view.transposed else sides
    if view.splits > 1:
        rows = rows / view.splits
    if not (view.flatten and view.transposed and param.ndim > 2):
        return _factor(rows, columns, adjust_lr_fn)
    # A transposed convolution's taps are among its rows. Its step gets the norm that it would have with them among the
    # columns, as in any other convolution. An orthogonal matrix's norm is the root of its shorter side.
    taps = param.numel() / param.size(0) / param.size(1)
    outputs, inputs = rows / taps, columns * taps
    return _factor(outputs, inputs, adjust_lr_fn) * (outputs.minimum(inputs) / rows.minimum(columns)).sqrt()


def _factor(rows: Value, columns: Value, adjust_lr_fn: str | None) -> Value:
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * rows.maximum(columns).sqrt()
    if adjust_lr_fn == "spectral_unclamped":
        return (rows / columns).sqrt()
    return (rows / columns).maximum(1).sqrt()
