"""How a 16-bit parameter and its state are stored. Each way is traced around the rule, which knows of none."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fusestep._compiler import Value
from fusestep._runtime.state import PerElement, Scalar, Slot

Precision = Literal["full", "stochastic"] | None
Values = dict[Any, Value]

_PERIOD = 2**24  # float32 counts exactly up to here
_FIRST_COUNT = "the first rounding_counter"


@dataclass(frozen=True)
class Typed(PerElement):
    """State of a dtype that does not follow the parameter's."""

    dtype: torch.dtype = torch.float32

    def dtype_for(self, param: Tensor, grad_dtype: torch.dtype | None) -> torch.dtype:
        return self.dtype

    def fault(self, tensor: Tensor, param: Tensor, role: str = "the parameter") -> str | None:
        if holds_integers(self) and tensor.dtype is not torch.int16:
            return f"must be int16, but is {tensor.dtype}: an optimizer of PyTorch's casts it when loading"
        return super().fault(tensor, param, role)


def holds_integers(slot: Slot) -> bool:
    return isinstance(slot, Typed) and slot.dtype is torch.int16


class _Copy(Typed):
    def start(self, param: Tensor, grad: Tensor | None, group: Mapping[str, Any]) -> Tensor:
        return super().start(param, grad, group).copy_(param)


class Storage:
    """PyTorch's way: state has the parameter's dtype, and all is rounded to nearest."""

    slots: Mapping[str, Slot] = {}  # its own state
    state_dtype: torch.dtype | None = None

    def all_slots(self, declared: Mapping[str, Slot]) -> dict[str, Slot]:
        dtype = self.state_dtype
        typed = {key: Typed(s.first, dtype) for key, s in declared.items() if dtype and isinstance(s, PerElement)}
        return {**declared, **typed, **self.slots}

    def load(self, param: Value, state: Values) -> Value:
        """The weight that the rule sees."""
        return param

    def store(self, param: Value, new: Values, old: Values) -> tuple[Value, Values]:
        """What to store, given the rule's results and all old values."""
        return param, new


class _WithRemainder(Storage):
    slots = {"remainder": Typed(dtype=torch.int16)}
    state_dtype = torch.float32

    def load(self, param: Value, state: Values) -> Value:
        return param.tracer.on_bits("join", param, state["remainder"])

    def store(self, param: Value, new: Values, old: Values) -> tuple[Value, Values]:
        return param.tracer.on_bits("high", param), new | {"remainder": param.tracer.on_bits("low", param)}


class _WithMaster(Storage):
    """float16 lacks range as well as digits, so no 16 bits could make up for it."""

    slots = {"master_weight": _Copy()}
    state_dtype = torch.float32

    def load(self, param: Value, state: Values) -> Value:
        return param.tracer.on_bits("resume", param, state["master_weight"])

    def store(self, param: Value, new: Values, old: Values) -> tuple[Value, Values]:
        return param, new | {"master_weight": param}


class _Stochastic(Storage):
    slots = {"rounding_counter": Scalar(_FIRST_COUNT)}
    state_dtype = torch.bfloat16

    def store(self, param: Value, new: Values, old: Values) -> tuple[Value, Values]:
        tracer, count = param.tracer, old["rounding_counter"]
        columns = [key for key, value in old.items() if key in new and tracer.nodes[value.node].per_element]
        dithered = {key: tracer.on_bits("dither", new[key], count, place=place) for place, key in enumerate(columns, 1)}
        following = (count + 1).where(count < _PERIOD - 1, 0)
        return tracer.on_bits("dither", param, count), new | dithered | {"rounding_counter": following}


AS_IN_PYTORCH, STOCHASTIC = Storage(), _Stochastic()

STORAGES: dict[Any, dict[torch.dtype, Storage]] = {
    None: {},
    "full": {torch.bfloat16: _WithRemainder(), torch.float16: _WithMaster()},
    "stochastic": {torch.bfloat16: STOCHASTIC},
}
"""For each precision, the dtypes that it stores otherwise than PyTorch does."""

STORAGE_KEYS = frozenset(key for kinds in STORAGES.values() for kind in kinds.values() for key in kind.slots)
WEIGHT_KEYS = {"remainder": torch.bfloat16, "master_weight": torch.float16}  # these hold a part of such weights


def check_precision(precision: Any) -> None:
    if precision not in tuple(STORAGES):
        raise ValueError(f"precision must be None, 'full' or 'stochastic', but is {precision!r}")


def storage_of(precision: Precision, dtype: torch.dtype) -> Storage:
    check_precision(precision)  # it may have been assigned since the constructor
    return STORAGES[precision].get(dtype, AS_IN_PYTORCH)


def storage_fault(precision: Precision, dtype: torch.dtype, group: Mapping[str, Any]) -> str | None:
    if precision == "stochastic" and dtype is torch.float16:
        return "it is float16, whose range is too small for state: precision='stochastic' needs bfloat16; use 'full'"
    if storage_of(precision, dtype) is not AS_IN_PYTORCH and group.get("differentiable"):
        return f"precision={precision!r} works on bits, which autograd cannot follow for differentiable=True"
    return None


def with_first_count(group: Mapping[str, Any], position: int) -> dict[str, Any]:
    """Parameters start far apart on one cycle of random bits, by their place in the optimizer."""
    golden_section = 10368889
    return {**group, _FIRST_COUNT: position * golden_section % _PERIOD}
