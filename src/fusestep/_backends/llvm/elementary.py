"""`exp`, `log`, `tanh` and powers of float32 values, as vector code. LLVM would call the C library for each lane.

They use only operations that IEEE 754 rounds exactly, so their bits are the same at any width and on any processor.
Each reduces its argument to a short interval, and sums a Taylor series there. Special values follow C99.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from fusestep._compiler.ir import Op

_F32, _F64, _I32, _I64 = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)
_FORMATS = {_F32: (_I32, 23, 127), _F64: (_I64, 52, 1023)}  # the integer of that size, the fraction's bits, the bias
_SIGN = -(2**31)
_ROOT_OF_HALF = 0x3F3504F3  # as bits
# ln 2 in two parts. The first is so short that its product with any exponent is exact.
_LN2_HIGH = round(math.log(2) * 2**15) / 2**15
_LN2_LOW = math.log(2) - _LN2_HIGH


def _instruction(name: str) -> Callable[["_Lanes", Any], "_Lanes"]:
    return lambda self, other: self.emit(name, self.operand(other))


def _comparison(operator: str) -> Callable[["_Lanes", Any], "_Lanes"]:
    return lambda self, other: _Lanes(self.e, self.e.fcmp_ordered(operator, self.value, self.operand(other)))


class _Lanes:
    """A vector or a single value of LLVM's, with Python's operators. A comparison with a NaN is false."""

    def __init__(self, e: Any, value: Any) -> None:
        self.e, self.value = e, value
        self.element = getattr(value.type, "element", value.type)

    __add__, __sub__, __mul__, __truediv__ = map(_instruction, ("fadd", "fsub", "fmul", "fdiv"))
    __and__, __or__, __lshift__, __rshift__, minus = map(_instruction, ("and_", "or_", "shl", "ashr", "sub"))
    __lt__, __gt__, equals, differs_from = map(_comparison, ("<", ">", "==", "!="))

    def __abs__(self) -> "_Lanes":
        return _Lanes(self.e, self.e.intrinsic("fabs", self.value))

    def operand(self, other: Any) -> Any:
        return other.value if isinstance(other, _Lanes) else ir.Constant(self.value.type, other)

    def emit(self, name: str, operand: Any) -> "_Lanes":
        return _Lanes(self.e, getattr(self.e, name)(self.value, operand))

    def cast(self, name: str, element: Any) -> "_Lanes":
        kind = self.value.type
        return self.emit(name, ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element)

    def replaced(self, condition: "_Lanes", other: Any) -> "_Lanes":
        return _Lanes(self.e, self.e.select(condition.value, self.operand(other), self.value))

    def clamped(self, low: float, high: float) -> "_Lanes":
        raised = self.replaced(self < low, low)
        return raised.replaced(raised > high, high)

    def with_sign_bit(self, bits: "_Lanes") -> "_Lanes":
        return (self.cast("bitcast", _I32) | bits & _SIGN).cast("bitcast", _F32)


def _exp(x: _Lanes) -> _Lanes:
    exponent, rest = _split_exp(x.clamped(-104.0, 89.0), terms=7)
    half = _rounded(exponent * 0.5)  # two factors reach the denormals and infinity, with one rounding
    return (rest + 1.0) * _power_of_two(half) * _power_of_two(exponent - half)


def _tanh(x: _Lanes) -> _Lanes:
    exponent, rest = _split_exp(abs(x).clamped(0.0, 10.0) * 2.0, terms=7)
    scale = _power_of_two(exponent)
    expm1 = rest * scale + (scale - 1.0)
    return (expm1 / (expm1 + 2.0)).with_sign_bit(x.cast("bitcast", _I32))


def _log(x: _Lanes) -> _Lanes:
    exponent, fraction = _split_log(x)
    result = exponent * _LN2_HIGH + (_log1p(fraction, terms=4) + exponent * _LN2_LOW)
    return _at_the_ends(result, x).replaced(x < 0.0, math.nan)


def _pow(x: _Lanes, y: _Lanes) -> _Lanes:
    """Works in float64, since `exp` magnifies the error of its argument up to a hundred times."""
    size = abs(x)
    exponent, fraction = _split_log(size)
    log = _at_the_ends(exponent, size).cast("fpext", _F64) * math.log(2) + _log1p(fraction.cast("fpext", _F64), terms=6)
    exponent, rest = _split_exp((log * y.cast("fpext", _F64)).clamped(-110.0, 110.0), terms=9)
    result = ((rest + 1.0) * _power_of_two(exponent)).cast("fptrunc", _F32)

    count = _Lanes(y.e, y.operand(2.0**24)).replaced(abs(y) < 2.0**24, abs(y))  # from there on, all numbers are even
    whole = count.cast("fptosi", _I32)
    has_fraction = count.differs_from(whole.cast("sitofp", _F32))
    result = result.with_sign_bit((x.cast("bitcast", _I32) & whole << 31).replaced(has_fraction, 0))
    result = result.replaced(has_fraction & (x < 0.0) & (x > -math.inf), math.nan)
    return result.replaced(y.equals(0.0) | x.equals(1.0) | size.equals(1.0) & abs(y).equals(math.inf), 1.0)


def _split_exp(x: _Lanes, terms: int) -> tuple[_Lanes, _Lanes]:
    """Returns the whole number `n` and the `rest` for which exp(x) is 2**n * (1 + rest)."""
    n = _rounded(x * (1 / math.log(2)))
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return n, r + r * r * _polynomial(r, [1 / math.factorial(k) for k in range(2, terms + 1)])


def _split_log(x: _Lanes) -> tuple[_Lanes, _Lanes]:
    """Returns the whole number `n` and the smallest `f` for which a positive float32 is 2**n * (1 + f)."""
    is_denormal = x < 2.0**-126
    bits = x.replaced(is_denormal, x * 2.0**24).cast("bitcast", _I32)
    n = bits.minus(_ROOT_OF_HALF) >> 23
    fraction = bits.minus(n << 23).cast("bitcast", _F32) - 1.0
    return n.replaced(is_denormal, n.minus(24)).cast("sitofp", _F32), fraction


def _log1p(f: _Lanes, terms: int) -> _Lanes:
    """Sums the series of 2 atanh(s), arranged so that its largest term, `f`, has no error."""
    s = f / (f + 2.0)
    square = s * s
    return f - s * (f - square * _polynomial(square, [2 / (2 * k + 1) for k in range(1, terms + 1)]))


def _at_the_ends(logarithm: _Lanes, x: _Lanes) -> _Lanes:
    """Corrects the logarithm of a zero, an infinity or a NaN."""
    return x.replaced(x < math.inf, logarithm).replaced(x.equals(0.0), -math.inf)


def _polynomial(x: _Lanes, coefficients: Sequence[float]) -> _Lanes:
    """The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def _rounded(x: _Lanes) -> _Lanes:
    """Rounds to a whole number, for which SSE2 has no instruction."""
    leaves_no_fraction = 1.5 * 2.0 ** _FORMATS[x.element][1]
    return x + leaves_no_fraction - leaves_no_fraction


def _power_of_two(n: _Lanes) -> _Lanes:
    integer, fraction_bits, bias = _FORMATS[n.element]
    return ((n + (2.0**fraction_bits + bias)).cast("bitcast", integer) << fraction_bits).cast("bitcast", n.element)


FUNCTIONS: dict[Op, Callable[..., _Lanes]] = {Op.EXP: _exp, Op.LOG: _log, Op.TANH: _tanh, Op.POW: _pow}


def emit(e: Any, op: Op, *args: Any) -> Any:
    """Emits one of `FUNCTIONS` with an `Emitter`."""
    return FUNCTIONS[op](*(_Lanes(e, arg) for arg in args)).value
