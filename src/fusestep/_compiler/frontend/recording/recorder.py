"""Intercepts the PyTorch calls of a step, and records what they compute."""

import inspect
import math
import os
from collections import Counter
from enum import Enum, auto
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._compiler.frontend.recording.operations.factories import FACTORIES
from fusestep._compiler.frontend.recording.operations.table import (
    ELEMENTWISE,
    OPERATIONS,
    TapeFloat,
    TapeInt,
    expression_of,
)
from fusestep._compiler.frontend.recording.products import PRODUCTS
from fusestep._compiler.frontend.recording.stacks import ON_STACKS, applies_to_members, as_stack
from fusestep._compiler.frontend.recording.symbols import Cell, Stack, Symbol, loaded
from fusestep._compiler.frontend.recording.tapes import Call, HostValues, StandIn, Tape, is_host_value, tensors_in
from fusestep._compiler.ir import GRAD, PARAM
from fusestep._torch_internals.recording import NoRandomNumbers, is_bookkeeping, name_of, runs_global_hooks

_READ_LAYOUT = frozenset({"is_contiguous", "stride"})
_READ_SIZES = _READ_LAYOUT | {"shape", "size", "numel", "nelement", "len", "nbytes"}
_READ_FACTS = _READ_SIZES | {"dtype", "device", "layout", "dim", "ndim", "ndimension", "element_size", "itemsize"}
_READ_FACTS |= {"requires_grad", "is_leaf", "grad_fn", "is_complex", "is_floating_point", "is_nested", "is_quantized"}
_READ_FACTS |= {"get_device", "is_sparse", "is_sparse_csr", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xla"}
_READ_VALUES = frozenset({"item", "tolist", "numpy", "array", "bool()", "float()", "int()", "index", "equal", "format"})
_OPERATIONS = OPERATIONS | PRODUCTS
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Form(Enum):
    """How the recorded code has called an operation, which decides what that costs it."""

    SINGLE = auto()
    FOREACH = auto()
    STACKED = auto()


class Restart(BaseException):
    """Asks for a new recording, since a tensor that was taken for a host value has turned out to be none."""


class Recorder(TorchFunctionMode):
    """Records a step on the tensors that it is told of, and raises `Unrecordable` before any call that it cannot.

    If it `executes`, each call is then carried out. Otherwise the step gets stand-ins, and no element is touched.
    `varying` has the state keys and lines of code whose one-element tensors are no host values, and may gain more.
    """

    def __init__(self, varying: set[Any], executes: bool = False) -> None:
        self.varying, self.executes = varying, executes
        self.host_values: HostValues = {}
        self.symbols: dict[int, Symbol | Stack] = {}  # by their tensors' identities
        self.gradients: dict[int, Symbol | None] = {}  # by their parameters'
        self.reads_sizes = False
        self.operations: Counter[tuple[int | None, Form, int]] = Counter()  # by their parameter, form and size
        self.refusal: Unrecordable | Restart | None = None  # in case the recorded code catches everything
        self.calls: list[Call] = []
        self.arguments: list[Any] = []
        self._free: set[int] = set()
        self._origins: dict[int, Any] = {}  # of host values: a state key or a line, or None for any other's
        self._is_flat = True

    def add_parameter(self, owner: int, param: Tensor) -> None:
        """Makes a parameter and its gradient known."""
        symbol = loaded(PARAM.name, owner, param, param, param.dtype)
        symbol.tensor, symbol.cell.is_weight = param, True
        self.symbols[id(param)] = symbol
        grad = param.grad
        self.gradients[id(param)] = None if grad is None else self.add(GRAD.name, owner, grad, param, grad.dtype)

    def add(self, name: str, owner: int, tensor: Tensor, param: Tensor, dtype: torch.dtype) -> Symbol:
        """Makes one of a parameter's tensors known. The step is to get the result's `tensor` in its place."""
        symbol = loaded(name, owner, tensor, param, dtype)
        self._bind(symbol, tensor)
        return symbol

    def add_host_value(self, tensor: Tensor, origin: Any = None) -> None:
        self.host_values[id(tensor)] = tensor
        self._origins.setdefault(id(tensor), origin)

    def tape(self) -> Tape:
        return Tape(self.calls, self.arguments, self._free)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._record(function, args, kwargs or {})
        except (Unrecordable, Restart) as refusal:
            if isinstance(refusal, Unrecordable):
                refusal.place = "{}:{}".format(*_calling_line())
            self.refusal = self.refusal or refusal
            raise

    def _record(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, writes, is_foreach = name_of(function)
        if runs_global_hooks(args):
            raise Unrecordable("it calls a base class's step, around which global hooks run")
        self.arguments.append(function)
        tensors = tensors_in([*args, *kwargs.values()])
        if all(id(tensor) in self.host_values for tensor in tensors) and self._may_run(function, name, args, kwargs):
            # A draw could not be taken back, and one parameter's would serve all of its kind.
            with NoRandomNumbers(Unrecordable(f"it calls {name}, which draws random numbers")):
                result = function(*args, **kwargs)
            if all(map(is_host_value, made := tensors_in([result]))):
                for tensor in made:
                    self.add_host_value(tensor, _calling_line())
                self.calls.append(Call(function, None, runs=True))
                return result

        self._is_flat = True
        operands = self._converted(args)
        self.arguments += kwargs
        options = dict(zip(kwargs, self._converted(kwargs.values()), strict=True))
        if name in _READ_FACTS:
            self.reads_sizes |= name in _READ_SIZES
            result = _layout_of(name, *operands, **options) if name in _READ_LAYOUT else function(*args, **kwargs)
        else:
            for tensor in tensors_in([args[:1] * (writes or name == "setitem"), kwargs.get("out")]):
                self._check_is_symbol(tensor)
            try:
                symbolic = self._apply(name, writes, is_foreach, operands, options)
            except (TypeError, AttributeError, LookupError, ValueError) as error:
                raise Unrecordable(f"it calls {function.__name__} with arguments that kernels lack") from error
            result = self._bind(symbolic, function(*args, **kwargs) if self.executes else None)
        self.calls.append(Call(function, result.copy() if type(result) is list else result, self._is_flat))
        return result

    def _may_run(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        """Returns whether a call that has no tensors but host values is to be carried out."""
        if is_bookkeeping(function):
            return True
        if name in FACTORIES and not tensors_in(args):
            try:
                made = FACTORIES[name](*args, **kwargs)
            except TypeError:
                return False
            if isinstance(made, Stack) and len(made.members) > 1 and _calling_line() not in self.varying:
                self.varying.add(_calling_line())  # a number for each parameter, even where there is only one
                raise Restart
            if math.prod(made.shape) != 1 or made.device.type != "cpu":
                return False
        elif not tensors_in([*args, *kwargs.values()]):
            return False
        return name in _READ_FACTS or name in _READ_VALUES or _calling_line() not in self.varying

    def _check_is_symbol(self, written: Tensor) -> None:
        if id(written) in self.host_values:
            if (origin := self._origins[id(written)]) is None or origin in self.varying:
                raise Unrecordable("it keeps a result in a tensor outside its parameters' state")
            self.varying.add(origin)
            raise Restart

    def _converted(self, values: Any) -> list[Any]:
        """Puts some arguments on the tape, and returns them with symbols for their tensors."""
        converted: list[Any] = []
        for value in values:
            if isinstance(value, list | tuple):
                self._is_flat = False
                self.arguments.append(len(value))
                converted.append(tuple(self._converted(value)))
                continue
            if id(value) in self.host_values:
                self._is_flat = False
                cell = Cell(expression_of(self._number(number := value.item())), ())
                converted.append(Symbol(cell, tuple(value.shape), ((),) * value.dim(), value.dtype, value.device))
                converted[-1].tensor, value = value, number
            elif isinstance(value, Tensor):
                if id(value) not in self.symbols:
                    raise Unrecordable("it uses a tensor that is none of this parameter's, nor in its state")
                converted.append(self.symbols[id(value)])
            else:
                converted.append(self._number(value) if type(value) is not bool and isinstance(value, Real) else value)
            self.arguments.append(value)
        return converted

    def _number(self, value: Any) -> TapeInt | TapeFloat:
        number = TapeInt(value) if isinstance(value, Integral) else TapeFloat(value)
        number.position, number.free = len(self.arguments), self._free
        return number

    def _apply(self, name: str, writes: bool, is_foreach: bool, operands: list[Any], options: dict[str, Any]) -> Any:
        if name == "grad":
            return self.gradients.get(id(operands[0].tensor))
        if name in ("grad=", "data="):
            return self._assign(name, *operands)
        if name not in _OPERATIONS:
            raise Unrecordable(f"it reads a tensor's value with {name}" if name in _READ_VALUES else f"it calls {name}")
        if is_foreach:
            count = len(next(x for x in operands if isinstance(x, tuple)))
            results = self._for_each(name, writes, operands, options, count, tuple)
            return list(operands[0]) if writes else tuple(results)
        if name == "getitem" and isinstance(operands[0], Symbol) and (empty := as_stack(operands[0])):
            operands[0] = self.symbols[id(empty.tensor)] = empty
        stack = next((x for x in (*operands, *options.values()) if isinstance(x, Stack)), None)
        if stack and name in ON_STACKS:
            return ON_STACKS[name](*operands, **options)
        if not (stack and applies_to_members(name, operands, options)):
            return self._apply_once(name, writes, operands, options, Form.SINGLE)
        members = self._for_each(name, writes, operands, options, len(stack.members), Stack)
        is_same = isinstance(operands[0], Stack) and members == operands[0].members
        return options.get("out") or (operands[0] if is_same else Stack(members))

    def _for_each(
        self, name: str, writes: bool, operands: list[Any], options: dict[str, Any], count: int, kind: type
    ) -> list[Any]:
        """Applies an operation to each member of its lists, or of its stacks."""

        def member(value: Any, index: int) -> Any:
            if isinstance(value, Symbol) and value.count > 1:
                raise TypeError("a list of tensors pairs with single numbers only")
            if isinstance(value, Stack) and kind is Stack:
                return value.members[index]
            return value[index] if isinstance(value, tuple) and kind is tuple else value

        # The foreach forms name some arguments in the plural.
        options = {{"scalars": "value", "weights": "weight"}.get(key, key): value for key, value in options.items()}
        form, results = Form.STACKED if kind is Stack else Form.FOREACH, []
        for index in range(count):
            chosen = {key: member(value, index) for key, value in options.items()}
            results.append(self._apply_once(name, writes, [member(x, index) for x in operands], chosen, form))
        return results

    def _apply_once(self, name: str, writes: bool, operands: list[Any], options: dict[str, Any], form: Form) -> Any:
        target = options.pop("out", None) or (operands[0] if writes else None)
        result = _OPERATIONS[name](*operands, **options)
        if isinstance(result, Symbol):
            is_view = bool(operands) and result.cell is getattr(operands[0], "cell", None)
            self.operations[result.expression.owner, form, 0 if is_view else result.count] += 1
            if result.dtype is torch.float64 and result.count > 1 and not self._has_float64:
                raise Unrecordable("it computes in float64")
        if target is None:
            return result
        if result.cell is target.cell and name not in ELEMENTWISE:  # as for `unsqueeze_`
            if target.cell.has_views and target.expression.op.name == "LOAD":
                raise TypeError("a parameter's tensors keep their shapes")
            target.shape, target.dims = result.shape, result.dims
            if not self.executes:
                target.tensor.reshape_to(result.shape)
            return target
        return target.write(result)

    @property
    def _has_float64(self) -> bool:
        return all(self.symbols[identity].dtype is torch.float64 for identity in self.gradients)

    def _assign(self, name: str, target: Symbol, value: Any) -> None:
        """Records `p.data = value` or `p.grad = value`. Kernels write the value into the memory that was there."""
        old = self.gradients.get(id(target.tensor)) if name == "grad=" else target
        if not (isinstance(value, Symbol) and old and (value.shape, value.dtype) == (old.shape, old.dtype)):
            raise Unrecordable(f"it assigns something of another kind to .{name[:-1]}")
        if name == "grad=":
            self.gradients[id(target.tensor)] = value
        else:
            value.cell.is_weight |= target.cell.is_weight
            target.cell, target.dims = value.cell, value.dims

    def _bind(self, symbolic: Any, real: Any) -> Any:
        """Returns what the step gets for a symbolic result."""
        if isinstance(symbolic, list | tuple):
            reals = real if self.executes and real is not None else [None] * len(symbolic)
            return type(symbolic)(map(self._bind, symbolic, reals))
        if symbolic is None:
            return None
        if symbolic.tensor is None:
            if not self.executes:
                real = StandIn.of(symbolic.shape, symbolic.dtype, symbolic.device)
            elif (real.shape, real.dtype) != (symbolic.shape, symbolic.dtype):
                raise Unrecordable(f"it makes a tensor of {real.dtype} {tuple(real.shape)}, which was not foreseen")
            elif id(real) in self.symbols:  # some calls return their argument, where a view would do
                return real
            symbolic.tensor = real
            self.symbols[id(real)] = symbolic
        return symbolic.tensor


def _layout_of(name: str, symbol: Any, dim: int | None = None, memory_format: Any = None) -> Any:
    """Answers for a tensor's strides, which a stand-in does not have."""
    if isinstance(symbol, Stack) or (symbol.count > 1 and not symbol.cell.order):
        raise Unrecordable(f"it calls {name} on a tensor that is not laid out by its parameter")
    if name == "stride":
        return symbol.strides if dim is None else symbol.strides[dim]
    if memory_format in (None, torch.contiguous_format):
        return symbol.is_contiguous
    ndim = 4 if memory_format is torch.channels_last else 5
    return len(symbol.shape) == ndim and symbol.permuted([0, *range(2, ndim), 1]).is_contiguous


def _calling_line() -> tuple[str, int]:
    """Returns the file and line of the recorded code that is running."""
    frame: Any = inspect.currentframe()
    while frame.f_back and (frame.f_code.co_filename == __file__ or frame.f_code.co_filename.startswith(_TORCH)):
        if frame.f_code.co_filename.startswith(os.path.join(_TORCH, "optim")):
            break
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
