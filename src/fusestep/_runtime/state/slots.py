"""The kinds of stored state. Each class makes, checks, converts, loads and saves its own kind."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fusestep._backends.aten.blocks import block_count
from fusestep._backends.aten.tensors import as_real, dense_of, outline
from fusestep._backends.dtypes import working_dtype
from fusestep._compiler.frontend import slots as declared
from fusestep._compiler.frontend.hyperparameters import FINITE
from fusestep._compiler.frontend.rule import Rule, cached_in_rule
from fusestep._compiler.passes.block_codes import BlockCode
from fusestep._compiler.passes.codecs import COUNTER, first_count
from fusestep._compiler.specialization import Specialization
from fusestep._native import PLAIN_TYPES, Entry, Number, Path, Reason, pages
from fusestep._runtime import pytorch_step
from fusestep._runtime.device_support import has_gpu_kernels
from fusestep._runtime.distributed import reductions
from fusestep._runtime.distributed.shards import Layout, any_sharded, describe, layouts_of, locals_of
from fusestep._runtime.groups import Groups, params_of, read_in_range, stays_on_device
from fusestep._runtime.state import packing
from fusestep._runtime.state.coded import CodedTensor, Decoding, encode, follows_layout
from fusestep._runtime.tensor_checks import element_error, freed_error, shape_error, tensor_error
from fusestep._torch_internals.tensors import base_of, has_no_values, is_flattened_by_fsdp

Positions = Callable[[], Mapping[int, int]]  # gives each parameter's position in its optimizer, by its identity

_MAY_GAIN_FROM_A_COPY = Reason.LAYOUT | Reason.OPAQUE | Reason.DEVICE | Reason.HOST_SCALAR


def positions_in(groups: Groups) -> Positions:
    """Returns a function that numbers the parameters when it is first needed."""
    return cache(lambda: {id(param): position for position, param in enumerate(params_of(groups))})


class Owner(NamedTuple):
    """The parameter that some state belongs to."""

    param: Tensor
    group: Mapping[str, Any]
    positions: Positions
    grad: Tensor | None = None  # during a step
    is_lazy: bool = False
    is_fused: bool = False  # by a GPU's kernel or by PyTorch, which need scalar state on the parameter's device


@dataclass(frozen=True)
class Slot:
    """One piece of a parameter's state. Slots that store alike are equal."""

    key: str
    declared: Any  # as the rule declared it, or as a codec has changed that

    operand_count: ClassVar = 1  # of a graph
    is_optional: ClassVar = False  # whether it starts anew if it is missing beside other state
    is_hidden: ClassVar = False  # whether it is kept outside `optimizer.state`

    def make(self, owner: Owner) -> Tensor:
        """Returns its first value."""
        raise NotImplementedError

    def operands(self, value: Any) -> list[Any]:
        """Returns the tensors that a graph reads of a value."""
        return [value]

    def sharding_error(self, operand: Any, param: Tensor) -> str | None:
        """Returns how its first operand is sharded otherwise than it must be, or None."""
        found, wanted = layouts_of([operand, param])
        is_suitable = found == self._layout_beside(wanted, param)
        return None if is_suitable else f"is {describe(found)}, but the parameter is {describe(wanted)}"

    def step_error(self, operand: Any, param: Tensor, reasons: int) -> str | None:
        """Returns why a step can neither use nor convert its first operand, or None."""
        if not isinstance(operand, Tensor):
            return tensor_error(operand, reasons)
        return self._place_error(operand, param) or self.load_error(operand, param) or freed_error(operand, reasons)

    def is_stale(self, value: Any, entry: Entry, group: Mapping[str, Any]) -> bool:
        """Returns whether a step has to convert a value, or would gain a faster path from that."""
        raise NotImplementedError

    def convert(self, value: Any, owner: Owner) -> Tensor:
        """Returns what a step uses in place of a stale value."""
        return self._copy(value, owner)

    def load_error(self, value: Tensor, param: Tensor) -> str | None:
        """Returns why a tensor cannot be loaded, or None."""
        return shape_error(value, param)

    def load(self, value: Any, owner: Owner) -> Any:
        """Returns a copy of a value that was stored in any way, which suits the parameter. Raises if none does."""
        if not isinstance(value, Tensor):
            cause: str | None = f"must be a tensor, but is {type(value).__name__}"
        elif value.is_meta and not has_no_values(owner.param):
            cause = "is on the meta device, and so has no values"
        else:
            cause = self.load_error(value, owner.param)
        if cause:
            raise packing.BadState(self.key, cause)
        return self._copy(value, owner)

    def save(self, value: Any, owner: Owner) -> dict[str, Any]:
        """Returns what a checkpoint has for it, in plain tensors."""
        return {self.key: value.decoded() if isinstance(value, Decoding) else value}

    def is_saved_on_host(self, group: Mapping[str, Any]) -> bool:
        """Returns whether `save` wants a GPU's value copied to the host."""
        return False

    def _copy(self, value: Tensor, owner: Owner) -> Tensor:
        raise NotImplementedError

    def _place_error(self, operand: Tensor, param: Tensor) -> str | None:
        is_beside = (operand.device, operand.layout) == (param.device, param.layout)
        return None if is_beside else f"must be a dense tensor on {param.device}"

    def _layout_beside(self, layout: Layout, param: Tensor) -> Layout:
        return layout

    def _first_number(self, owner: Owner) -> Number:
        first = self.declared.first
        if isinstance(first, str):
            first = read_in_range(first, FINITE, owner.group.get(first), owner.group)
        return first.reshape(()) if isinstance(first, Tensor) else first or 0.0

    def _filled(self, zeros: Tensor, owner: Owner) -> Tensor:
        if isinstance(first := self._first_number(owner), Tensor) or first:
            as_real(zeros).fill_(first)
        return zeros


class ElementSlot(Slot):
    """A float for each element. Unless a codec has chosen its dtype, it may have any."""

    @property
    def chosen_dtype(self) -> torch.dtype | None:
        return self.declared.dtype if isinstance(self.declared, declared.Typed) else None

    def make(self, owner: Owner) -> Tensor:
        param, grad, first = owner.param, owner.grad, self.declared.first
        dtype = self._dtype(param, None if grad is None else grad.dtype)
        if first is None and grad is not None and grad.is_sparse and not owner.is_lazy:  # growing would cost too much
            return torch.zeros_like(grad, dtype=dtype)
        # A subclass may offer no more than the calls that PyTorch's optimizers make.
        is_plain = type(param) in PLAIN_TYPES
        zeros = pages.empty_like(param, dtype).zero_() if is_plain else torch.zeros_like(param).to(dtype)
        is_copy = first == declared.FROM_PARAM and first not in owner.group
        return zeros.copy_(param.resolve_neg() if is_plain else param) if is_copy else self._filled(zeros, owner)

    def step_error(self, operand: Any, param: Tensor, reasons: int) -> str | None:
        return element_error(operand, param, reasons)

    def is_stale(self, value: Any, entry: Entry, group: Mapping[str, Any]) -> bool:
        param, grad, is_lazy = entry.param, entry.grad, entry.specialization.is_lazy
        if isinstance(value, Decoding) or self.chosen_dtype not in (None, value.dtype) or (is_lazy and value.is_sparse):
            return True
        if not _may_gain_from_a_copy(entry) or type(value) not in PLAIN_TYPES or type(param) not in PLAIN_TYPES:
            return False
        if param.is_sparse or (isinstance(grad, Tensor) and grad.is_sparse and not is_lazy):
            return False
        return value.is_sparse or (value.stride() != param.stride() == outline(param).stride() and _is_unshared(value))

    def convert(self, value: Any, owner: Owner) -> Tensor:
        dtype = self.chosen_dtype or value.dtype
        stays_sparse = owner.grad is not None and owner.grad.is_sparse and not owner.is_lazy
        return _copy_like(owner.param, dense_of(value) if value.is_sparse and not stays_sparse else value, dtype)

    def _copy(self, value: Tensor, owner: Owner) -> Tensor:
        param = owner.param
        return _copy_like(
            param, value, self._dtype(param, (param.grad_dtype or value.dtype) if param.is_leaf else None)
        )

    def _dtype(self, param: Tensor, grad_dtype: torch.dtype | None) -> torch.dtype:
        if isinstance(self.declared, declared.Widened):
            return working_dtype([param.dtype])
        follows_gradient = self.declared.first is None and grad_dtype
        return self.chosen_dtype or (torch.promote_types(param.dtype, grad_dtype) if follows_gradient else param.dtype)  # type: ignore[arg-type]


class WeightPartSlot(ElementSlot):
    """The bits that a 16-bit weight lacks. Where users have reshaped the weight alone, it starts again."""

    is_optional = True

    def step_error(self, operand: Any, param: Tensor, reasons: int) -> str | None:
        return freed_error(operand, reasons) if isinstance(operand, Tensor) else tensor_error(operand, reasons)

    def is_stale(self, value: Any, entry: Entry, group: Mapping[str, Any]) -> bool:
        return not _fits(value, entry.param) or super().is_stale(value, entry, group)

    def convert(self, value: Any, owner: Owner) -> Tensor:
        return super().convert(self._in_range(value), owner) if _fits(value, owner.param) else self.make(owner)

    def save(self, value: Any, owner: Owner) -> dict[str, Any]:
        has_shape = isinstance(value, Tensor) and value.shape == owner.param.shape  # it may be offloaded
        value = self._in_range(value) if has_shape else self.make(owner)
        is_gathered = any_sharded([owner.param]) or is_flattened_by_fsdp(owner.param)
        is_widened = is_gathered and self.chosen_dtype is torch.int16  # which neither gloo nor NCCL can send
        return {self.key: value.to(torch.int32 if is_widened else self.chosen_dtype)}

    def _in_range(self, value: Tensor) -> Tensor:
        """Concatenating with bfloat16 zeros rounds the largest remainders up to 2**15, which would change sign."""
        is_rounded = self.chosen_dtype is torch.int16 and value.is_floating_point()
        return value.float().clamp(max=torch.iinfo(torch.int16).max) if is_rounded else value


@dataclass(frozen=True)
class CodedSlot(Slot):
    """A byte for each element and a grid for each block, in a `CodedTensor`. Any other tensor is encoded first."""

    code: BlockCode

    operand_count = 2

    def make(self, owner: Owner) -> Tensor:
        codes = pages.empty_like(owner.param, self.code.dtype).zero_()
        grids = torch.full((self._grid_count(codes),), self.code.first_grid, dtype=torch.int32, device=codes.device)
        return CodedTensor(codes, grids, owner.param.dtype)

    def operands(self, value: Any) -> list[Any]:
        return [value.codes, value.grids] if isinstance(value, CodedTensor) else [value, value]

    def step_error(self, operand: Any, param: Tensor, reasons: int) -> str | None:
        if not isinstance(operand, Tensor) or operand.dtype not in (torch.int8, torch.uint8):
            return element_error(operand, param, reasons)
        if operand.device != param.device:
            return f"is on {operand.device}, but the parameter is on {param.device}"
        return shape_error(operand, param) or freed_error(operand, reasons)

    def is_stale(self, value: Any, entry: Entry, group: Mapping[str, Any]) -> bool:
        return not self._keeps_codes(value, entry.param) or len(value.grids) != self._grid_count(entry.param)

    def _copy(self, value: Any, owner: Owner) -> Tensor:
        param = owner.param
        if not self._keeps_codes(value, param):
            return CodedTensor(*encode(value, self.code, param), param.dtype)
        codes = pages.empty_like(param, self.code.dtype)
        locals_of([codes])[0].copy_(locals_of([value.codes])[0])
        # Where blocks are split, each part keeps the whole's grid, and so no value changes.
        grids = value.grids.to(param.device).repeat_interleave(value.code.block_size // self.code.block_size)
        return CodedTensor(codes, grids[: self._grid_count(param)], param.dtype)

    def load_error(self, value: Tensor, param: Tensor) -> str | None:
        return shape_error(value, param) or self.sharding_error(self.operands(value)[0], param)

    def save(self, value: Any, owner: Owner) -> dict[str, Any]:
        if not isinstance(value, CodedTensor) and isinstance(value, Tensor) and not self.load_error(value, owner.param):
            value = self.convert(value, owner)
        return packing.portable(self.key, value) if isinstance(value, CodedTensor) else super().save(value, owner)

    def _keeps_codes(self, value: Any, param: Tensor) -> bool:
        """Returns whether a value's codes can stay as they are."""
        if not (isinstance(value, CodedTensor) and value.shape == param.shape and follows_layout(value.codes, param)):
            return False
        return value.code.dtype is self.code.dtype and value.code.block_size >= self.code.block_size

    def _grid_count(self, like: Tensor) -> int:
        return block_count(locals_of([like])[0].numel(), self.code.block_size)


class ReducedSlot(Slot):
    """A float for each row or column, in contiguous memory and in at least float32."""

    def make(self, owner: Owner) -> Tensor:
        param = owner.param
        shape = self.declared.shape_for(locals_of([param])[0].shape)
        zeros = torch.zeros(shape, dtype=working_dtype([param.dtype]), device=param.device)
        return self._filled(reductions.as_state_of(param, self.declared, zeros), owner)

    def _layout_beside(self, layout: Layout, param: Tensor) -> Layout:
        return reductions.layout_beside(layout, param.dim(), self.declared)

    def is_stale(self, value: Any, entry: Entry, group: Mapping[str, Any]) -> bool:
        may_gain = _may_gain_from_a_copy(entry) and type(value) in PLAIN_TYPES
        return may_gain and not value.is_contiguous() and _is_unshared(value)

    def load_error(self, value: Tensor, param: Tensor) -> str | None:
        shape = self.declared.shape_for(param.shape)
        is_suitable = value.shape == shape and value.is_floating_point()
        return None if is_suitable else f"must be real with shape {shape}, but is {value.dtype} {tuple(value.shape)}"

    def _copy(self, value: Tensor, owner: Owner) -> Tensor:
        dtype = working_dtype([owner.param.dtype])
        return value.to(owner.param.device, dtype, copy=True, memory_format=torch.contiguous_format)


class ScalarSlot(Slot):
    """One number, in the dtype and on the device that PyTorch would choose, unless a GPU's kernel reads it."""

    def make(self, owner: Owner) -> Tensor:
        return self._holding(self._first_number(owner), owner)

    def sharding_error(self, operand: Any, param: Tensor) -> str | None:
        return None

    def _place_error(self, operand: Tensor, param: Tensor) -> str | None:
        return "is on the meta device, and so has no value" if operand.is_meta and not has_no_values(param) else None

    def is_stale(self, value: Any, entry: Entry, group: Mapping[str, Any]) -> bool:
        param = entry.param
        if value.device == param.device or not _is_unshared(value):
            return False
        is_fused = value.is_cpu and pytorch_step.may_fuse(entry, group)
        return bool(is_fused or (_may_gain_from_a_copy(entry) and has_gpu_kernels(param)))

    def convert(self, value: Any, owner: Owner) -> Tensor:
        is_number = not isinstance(value, Tensor)
        return self._holding(value, owner) if is_number else value.to(owner.param.device, non_blocking=True)

    def _holding(self, value: Number, owner: Owner) -> Tensor:
        is_wide = torch.get_default_dtype() is torch.float64 and not owner.group.get("fused")
        dtype = torch.float64 if is_wide else torch.float32
        device = _home(owner.param, owner.group, owner.is_fused)
        return torch.empty((), dtype=dtype, device=device).fill_(value)

    def load_error(self, value: Tensor, param: Tensor) -> str | None:
        is_real_number = value.numel() == 1 and not value.is_complex() and value.layout is torch.strided
        return (
            None if is_real_number else f"must be one real number, but is {value.dtype} of shape {tuple(value.shape)}"
        )

    def load(self, value: Any, owner: Owner) -> Any:
        return self.convert(value, owner) if isinstance(value, int | float) else super().load(value, owner)

    def is_saved_on_host(self, group: Mapping[str, Any]) -> bool:
        """With counts on a GPU, PyTorch's default path would wait for each at each step."""
        return not (group.get("capturable") or group.get("fused"))

    def _copy(self, value: Tensor, owner: Owner) -> Tensor:
        dtype = torch.float64 if value.dtype is torch.float64 else torch.float32
        return value.to(
            value.device if value.is_meta else _home(owner.param, owner.group, owner.is_fused), dtype, copy=True
        )


class CountSlot(ScalarSlot):
    """A step count that PyTorch keeps as a Python int. A step makes a tensor of one, and a checkpoint has the int."""

    def step_error(self, operand: Any, param: Tensor, reasons: int) -> str | None:
        return None if isinstance(operand, int) else super().step_error(operand, param, reasons)

    def is_stale(self, value: Any, entry: Entry, group: Mapping[str, Any]) -> bool:
        return isinstance(value, int) or super().is_stale(value, entry, group)

    def save(self, value: Any, owner: Owner) -> dict[str, Any]:
        return {self.key: int(value) if isinstance(value, Tensor) and not value.is_meta else value}

    def is_saved_on_host(self, group: Mapping[str, Any]) -> bool:
        return True


class CounterSlot(ScalarSlot):
    """Counts steps for the random bits of a rule that has no count. Code that edits every key must not meet it."""

    is_optional = is_hidden = True

    def is_stale(self, value: Any, entry: Entry, group: Mapping[str, Any]) -> bool:
        # Users who move their state cannot see it.
        return bool(value.device != _home(entry.param, group, takes_gpu_kernel(entry)))

    def convert(self, value: Any, owner: Owner) -> Tensor:
        return self._copy(value, owner) if isinstance(value, Tensor) else super().convert(value, owner)

    def is_saved_on_host(self, group: Mapping[str, Any]) -> bool:
        return True

    def _first_number(self, owner: Owner) -> Number:
        return first_count(owner.positions()[id(owner.param)])


COUNTER_SLOT = CounterSlot(COUNTER, declared.Scalar())

_KINDS = (
    (declared.Count, CountSlot),
    (declared.Scalar, ScalarSlot),
    (declared.Reduced, ReducedSlot),
    (declared.PerElement, ElementSlot),
)


def slots_of(specialization: Specialization) -> Mapping[str, Slot]:
    """Returns the slots that a step uses, by their keys and in the order of its operands."""
    return _slots_of(specialization.rule, specialization)


@cached_in_rule
def _slots_of(rule: Rule, specialization: Specialization) -> dict[str, Slot]:
    slots: dict[str, Slot] = {}
    for key, slot in specialization.declared.items():
        code = specialization.encoding.state.get(key)
        is_coded = isinstance(code, BlockCode)
        slots[key] = CodedSlot(key, slot, code) if is_coded else _slot_for(key, specialization.slots[key])  # type: ignore[arg-type]
    slots |= {key: WeightPartSlot(key, slot) for key, slot in specialization.encoding.weight.buffers().items()}
    return slots | ({COUNTER: COUNTER_SLOT} if COUNTER in specialization.slots else {})


@cached_in_rule
def plain_slots(rule: Rule, ndim: int) -> Mapping[str, Slot]:
    """Returns all of a rule's slots, stored as in PyTorch, for a parameter with so many dimensions."""
    return {key: _slot_for(key, slot) for key, slot in rule.slots_for(ndim).items()}


def with_operands(entry: Entry) -> list[tuple[Slot, Sequence[Any]]]:
    """Returns each of an entry's slots with its part of the entry's tensors."""
    found: list[tuple[Slot, Sequence[Any]]] = []
    start = 2
    for slot in slots_of(entry.specialization).values():
        found.append((slot, entry.tensors[start : (start := start + slot.operand_count)]))
    return found


def _slot_for(key: str, slot: declared.Slot) -> Slot:
    return next(kind for declaration, kind in _KINDS if isinstance(slot, declaration))(key, slot)


def _copy_like(param: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a copy on the parameter's device and, if both are plain and dense, in its order of elements."""
    if isinstance(value, Decoding):
        value = value.decoded()
        if (value.dtype, value.device, value.stride()) == (dtype, param.device, param.stride()):
            return value
    if type(value) not in PLAIN_TYPES or type(param) not in PLAIN_TYPES or value.is_sparse or param.is_sparse:
        return value.to(param.device, dtype, copy=True)
    return pages.empty_like(param, dtype).copy_(value.resolve_neg())  # from float16, PyTorch would drop the sign


def _fits(value: Any, param: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.shape, value.device) == (param.shape, param.device)


def takes_gpu_kernel(entry: Entry) -> bool:
    """Returns whether an entry's path and device are those of a GPU's kernel, whatever its group's flags say."""
    return entry.path is Path.KERNEL and has_gpu_kernels(entry.param)


def _home(param: Tensor, group: Mapping[str, Any], is_fused: bool) -> torch.device:
    """Returns the device of a parameter's scalar state."""
    return param.device if is_fused or stays_on_device(param, group) else torch.device("cpu")


def _may_gain_from_a_copy(entry: Entry) -> bool:
    return bool(entry.reasons & _MAY_GAIN_FROM_A_COPY) and entry.path is Path.KERNEL


def _is_unshared(state: Tensor) -> bool:
    """Returns False for state that other code holds on to: a view, or one in shared memory."""
    return base_of(state) is state and not (state.is_cpu and state.is_shared())
