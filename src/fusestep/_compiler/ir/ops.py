"""The operations of a graph, and their types. This is the only list of them."""

from enum import Enum, auto
from typing import NamedTuple


class DType(Enum):
    """The type of a node's value."""

    FLOAT = auto()  # float64 for scalars; for elements float32, or float64 if one of the entry's tensors is
    INT = auto()  # 32 bits in two's complement, which wrap


class OpType(NamedTuple):
    """What an operation takes and gives. A dtype of None stands for one that those arguments and the result share."""

    args: tuple[DType | None, ...]
    result: DType | None
    on_elements: bool = True  # or on scalars only


_F, _I = DType.FLOAT, DType.INT


class Op(Enum):
    """An operation. Where PyTorch has a function of the same name, it means the same. Comparisons give 1 or 0."""

    type: OpType
    __hash__ = object.__hash__  # an Enum's own is a Python call, which shows in the interpreter

    def __new__(cls, *op_type: object) -> "Op":
        op = object.__new__(cls)
        op._value_ = len(cls.__members__)  # operations of one type would otherwise be aliases
        op.type = OpType(*op_type)  # type: ignore[arg-type]
        return op

    # Leaves. A node's `label` says which.
    LOAD = (), None  # an operand's old value
    SCALAR = (), _F  # a scalar argument, known at run time
    CONSTANT = (), None
    INDEX = (), _I  # the element's position in its tensor's memory
    SIZE = (), _F  # how many values the domain in its label has, in the whole of a sharded tensor

    ADD = (None, None), None
    SUB = (None, None), None
    MUL = (None, None), None
    DIV = (_F, _F), _F
    NEG = (_F,), _F
    ABS = (_F,), _F
    SIGN = (_F,), _F
    SQRT = (_F,), _F
    LERP = (_F, _F, _F), _F
    MAXIMUM = (None, None), None
    MINIMUM = (None, None), None
    DETACH = (_F,), _F
    POW = (_F, _F), _F
    EXP = (_F,), _F
    LOG = (_F,), _F
    TANH = (_F,), _F
    ATAN2 = (_F, _F), _F
    FMOD = (_F, _F), _F, False

    # Reductions, from their argument's domain to their own. They accumulate in float64.
    SUM = (_F,), _F
    SUM_SQUARES = (_F,), _F
    AMAX = (_F,), _F
    TOTAL = (_F,), _F, False  # the sum of a scalar over all of a step's entries; its label counts a rule's totals

    MATRIX_CALL = (_F,), _F  # a result of the node's `call`, which may take any number of arguments

    LT = (None, None), None
    LE = (None, None), None
    EQ = (None, None), None
    NE = (None, None), None
    WHERE = (None, None, None), None  # the second argument where the first is not zero, and else the third

    AND = (_I, _I), _I
    OR = (_I, _I), _I
    XOR = (_I, _I), _I
    SHIFT_LEFT = (_I, _I), _I
    SHIFT_RIGHT = (_I, _I), _I  # fills with zeros
    BLOCK_MAXIMUM = (_I,), _I  # the largest of each block's elements

    TO_INT = (_F,), _I  # of a whole number
    TO_BITS = (_F,), _I  # of the value rounded to float32
    FROM_BITS = (_I,), _F
    ROUND_TO_FLOAT16 = (_F,), _F

    def __str__(self) -> str:
        return self.name.lower()


REDUCTIONS = (Op.SUM, Op.SUM_SQUARES, Op.AMAX)
