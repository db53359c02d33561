"""What a rule computes with: stand-ins for tensors, whose operators record a graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from fusestep._compiler.frontend.reductions import Reductions
from fusestep._compiler.frontend.shapes import SCALAR, Shape
from fusestep._compiler.ir import Domain, Op

if TYPE_CHECKING:
    from fusestep._compiler.frontend.tracer import Tracer

_SUPPORTED = (
    "+ - * /, comparisons, & | ~, torch.where, sqrt, rsqrt, square, reciprocal, abs, sign, minimum, maximum, clamp, "
    "addcmul, addcdiv, lerp, **, exp, log, tanh, atan2 and nan_to_num; sum, mean, norm, amax and amin; and % on scalars"
)


def _operator(op: Op, swapped: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        return self._apply(op, other, self) if swapped else self._apply(op, self, other)

    return method


def _function(op: Op) -> Callable[[Value], Value]:
    return lambda self: self._apply(op, self)


def _comparison(op: Op, compare: Callable[[int, int], bool], swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Value | float) -> Value:
        result = _operator(op, swapped)(self, other)
        is_known = self._sign is not None and not isinstance(other, Value) and other == 0
        return Value(self.tracer, result.node, compare(self._sign or 0, 0) if is_known else None, result._shape)

    return method


def _augmented(method: Callable[[Value, Value | float], Value]) -> Callable[[Value, Value | float], Value]:
    def augmented(self: Value, other: Value | float) -> Value:
        self.is_stale = True
        return method(self, other)

    return augmented


def _extremum(op: Op, reduction: str) -> Callable[..., Value]:
    def method(self: Value, other: Value | float | None = None, *args: Any, **kwargs: Any) -> Value:
        if args or kwargs:
            raise TypeError(f"along a dimension, `{reduction[1:]}` would give indices too: write `{reduction}`")
        return getattr(self, reduction)() if other is None else self._apply(op, self, other)

    return method


def _refused(name: str) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> NoReturn:
        raise TypeError(_unsupported(name))

    return method


def sign_of(number: Any) -> int:
    """Returns -1, 0 or 1. A tensor counts as positive, since reading it could wait for a device."""
    return (number > 0) - (number < 0) if isinstance(number, float | int) else 1


class Value(Reductions):
    """A scalar or a tensor while a rule is traced. Methods follow `torch.Tensor`'s.

    A comparison gives 1 or 0.
    """

    __array_priority__ = 1  # or a NumPy scalar on the left would wrap this in an array

    def __init__(self, tracer: Tracer, node: int, sign: int | None = None, shape: Shape | None = None) -> None:
        """With `sign`, a Python `if` can compare the value with zero."""
        self.tracer = tracer
        self.node = node
        self.is_stale = False  # set by `+=`, which makes a new value where a tensor would have changed in place
        self._sign = sign
        domain = int(tracer.nodes[node].domain)
        self._shape = shape or (Shape(domain, 0) if domain else SCALAR)

    def _apply(self, op: Op, *args: Value | float) -> Value:
        node = self.tracer.apply(op, *args).node
        return self.tracer.shaped(
            node, self.tracer.broadcast([x._shape for x in (self, *args) if isinstance(x, Value)])
        )

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, swapped=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, swapped=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, swapped=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, swapped=True)
    __lt__, __gt__ = _comparison(Op.LT, operator.lt), _comparison(Op.LT, operator.gt, swapped=True)
    __le__, __ge__ = _comparison(Op.LE, operator.le), _comparison(Op.LE, operator.ge, swapped=True)
    __eq__, __ne__ = _comparison(Op.EQ, operator.eq), _comparison(Op.NE, operator.ne)  # type: ignore[assignment]
    __iadd__, __isub__, __imul__, __itruediv__ = map(_augmented, (__add__, __sub__, __mul__, __truediv__))
    __floordiv__ = __rfloordiv__ = _refused("//")
    __xor__, __matmul__, __getitem__ = _refused("^"), _refused("@"), _refused("Indexing")
    __rpow__ = _operator(Op.POW, swapped=True)
    maximum, minimum = _operator(Op.MAXIMUM), _operator(Op.MINIMUM)
    __neg__, __abs__ = _function(Op.NEG), _function(Op.ABS)
    sqrt, exp, log, tanh, detach = map(_function, (Op.SQRT, Op.EXP, Op.LOG, Op.TANH, Op.DETACH))
    atan2 = arctan2 = _operator(Op.ATAN2)

    def __mod__(self, other: Value | float) -> Value:
        rest = self._apply(Op.FMOD, self, other)  # which has the dividend's sign, where Python's has the divisor's
        return (rest + other).where((rest != 0) & ((rest < 0) != (other < 0)), rest)

    def __rmod__(self, other: float) -> Value:
        return self.tracer.value(other) % self

    remainder = __mod__

    def __and__(self, other: Value | bool) -> Value:
        return (self != 0) * (other != 0)

    def __or__(self, other: Value | bool) -> Value:
        return (self != 0).maximum(other != 0)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Value:
        return self == 0

    def __pos__(self) -> Value:
        return self

    def __pow__(self, exponent: Value | float) -> Value:
        is_scalar = self.tracer.nodes[self.node].domain is Domain.TENSOR
        if not (is_scalar or isinstance(exponent, Value)) and exponent in POWERS:
            return POWERS[exponent](self)
        return self._apply(Op.POW, self, exponent)

    abs, neg, pow = __abs__, __neg__, __pow__
    mul, div, max, min = __mul__, __truediv__, _extremum(Op.MAXIMUM, "amax"), _extremum(Op.MINIMUM, "amin")
    lt, le, gt, ge, eq, ne = __lt__, __le__, __gt__, __ge__, __eq__, __ne__

    def add(self, other: Value | float, *, alpha: Value | float | None = None) -> Value:
        return self + (other if alpha is None else alpha * other)

    def sub(self, other: Value | float, *, alpha: Value | float | None = None) -> Value:
        return self - (other if alpha is None else alpha * other)

    def addcmul(self, tensor1: Value, tensor2: Value, *, value: Value | float = 1) -> Value:
        return self + value * tensor1 * tensor2

    def addcdiv(self, tensor1: Value, tensor2: Value, *, value: Value | float = 1) -> Value:
        return self + value * tensor1 / tensor2

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the arithmetic on elements, for `torch.finfo`: float32, unless the parameter is float64."""
        return torch.promote_types(self.tracer.kind.dtype, torch.float32)

    def clone(self) -> Value:
        return Value(self.tracer, self.node, self._sign, self._shape)

    def sign(self) -> Value:
        """Passes a NaN on. PyTorch's gives 0, by which a NaN in a rule's state would freeze a weight unnoticed."""
        return self._apply(Op.SIGN, self).where(self == self, self)

    def square(self) -> Value:
        return self * self

    def reciprocal(self) -> Value:
        return 1 / self

    def rsqrt(self) -> Value:
        return 1 / self.sqrt()

    def clamp(self, min: Value | float | None = None, max: Value | float | None = None) -> Value:
        if min is None and max is None:
            raise TypeError("clamp needs a min or a max")
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    clip, clamp_min, clamp_max = clamp, maximum, minimum

    def nan_to_num(self, nan: Value | float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Value:
        largest = torch.finfo(self.tracer.kind.dtype).max if posinf is None or neginf is None else 0.0
        result = self.where(self != math.inf, largest if posinf is None else posinf)
        result = result.where(self != -math.inf, -largest if neginf is None else neginf)
        return result.where(self == self, nan)

    def lerp(self, end: Value | float, weight: Value | float) -> Value:
        return self._apply(Op.LERP, self, end, weight)

    def where(self, condition: Value | bool, other: Value | float) -> Value:
        return self._apply(Op.WHERE, condition, self, other)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Value:
        """Turns `torch.sqrt(x)` into `x.sqrt()`."""
        kwargs, name = dict(kwargs or {}), function.__name__
        if name in ("norm", "linalg_vector_norm"):
            name, kwargs = "norm", {"p" if key == "ord" else key: x for key, x in kwargs.items() if x is not None}
        known = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, Value)), None)
        if known is None or not (name in vars(cls) or name in vars(Reductions) or name in _FILLS):
            raise TypeError(_unsupported(f"torch.{name}"))
        operands = [*args]
        place = 1 if name == "where" else 0
        first = known.tracer.value(operands.pop(place) if len(operands) > place else kwargs.pop("input"))
        if name in _FILLS:
            return first.tracer.shaped(first.tracer.value(_FILLS[name](*operands, **kwargs)).node, first._shape)
        return getattr(first, name)(*operands, **kwargs)

    def __bool__(self) -> bool:
        outcome = self.tracer.outcome_of(self.node) if self._sign is None else bool(self._sign)
        if outcome is None:
            raise TypeError(
                "a Python `if`, `and`, `or`, `min` or `max` cannot look at this value, which is known only at run "
                "time. Write `torch.where(condition, a, b)`, `&`, `|`, `a.minimum(b)` or `a.maximum(b)`. An `if` can "
                "ask only for a flag, compare a hyperparameter with zero, as in `if weight_decay > 0:`, or ask whether "
                "a matrix is tall: `if param.size(-2) > param.size(-1):`"
            )
        return outcome

    def __float__(self) -> NoReturn:
        raise TypeError(
            "this value is known only at run time, so it cannot become a Python number. In place of `math.sqrt(x)`, "
            "`math.exp(x)` or `math.log(x)`, write `x.sqrt()`, `x.exp()` or `x.log()`"
        )

    __index__ = __float__

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(_unsupported(f".{name}"))


POWERS: dict[float, Callable[[Any], Any]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: 1 / x.sqrt(),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
_FILLS: dict[str, Callable[..., Any]] = {
    "zeros_like": lambda: 0.0,
    "ones_like": lambda: 1.0,
    "full_like": lambda fill_value: fill_value,
}


def _unsupported(name: str) -> str:
    if name.rpartition(".")[2] in ("float", "double", "to", "type_as"):
        return f"leave out {name}: all values have one float dtype, and a comparison gives 1 or 0 as it is"
    if name.endswith("_") and not name.endswith("__"):
        return f"{name} works in place, but a rule computes new values: for `x.mul_(y)`, write `x = x * y`"
    return f"{name} is not supported. A rule may use {_SUPPORTED}"


def sum_over_tensors(value: Value) -> Value:
    """Returns the sum of a value over its elements, and over all of the optimizer's parameters that have a gradient.

    The parameters' calls are matched by their order. Given a real tensor, it returns that tensor's own sum.
    """
    if not isinstance(value, Value | torch.Tensor):
        raise TypeError(f"sum_over_tensors takes one of the rule's values, but got {type(value).__name__}")
    return value.tracer.total(value.sum()) if isinstance(value, Value) else value.sum()
