"""A user's element-wise function, over lists of tensors."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from fusestep._compiler.frontend.captured import captured_by, warn_of_many_constants
from fusestep._compiler.frontend.shapes import FULL, KindNeeded, TensorKind
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.frontend.values import sign_of
from fusestep._compiler.ir import Graph, Operand, Role
from fusestep._native import HAS_COMPLEX, Number, Path, Plan, Signature
from fusestep._runtime import execution
from fusestep._runtime.arguments import read_scalar
from fusestep._runtime.distributed.lists import localize_alike
from fusestep._runtime.distributed.shards import is_distributed
from fusestep._runtime.planning import kind_of, plan_lists, signature_of
from fusestep._runtime.tensor_checks import element_error, write_error
from fusestep._torch_internals.modes import uncompiled

_MAX_LISTS = 16
_COMPILES_OFTEN = (
    "fusestep.foreach compiles this function anew for each value of a number that it captures. Pass the number as an "
    "argument: make `scale_ = foreach(lambda x, rate: x * rate)` once, and call `scale_(tensors, rate)`"
)
_LIST = object()
_SIGNS = {sign: object() for sign in (-1, 0, 1)}  # with `_LIST`, the kinds of argument that are not constants


def foreach(function: Callable[..., Any]) -> Callable[..., None]:
    """Turns a function of elements into an in-place operation on lists of tensors. Autograd does not record it.

    The result takes the same arguments. Where it is given a list of tensors, the function sees one element of each
    list at a time. A number or a one-element tensor is a scalar, read at run time. A bool, a string or None is passed
    as it is. The function's result is stored in the first list; a tuple fills the first few, and None skips one.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, but is {function!r}")
    operation = Operation(function)

    @functools.wraps(function)
    @uncompiled
    def apply(*args: Any, **kwargs: Any) -> None:
        plan = operation.plan(*args, **kwargs)
        _validate(plan)
        execution.run(plan)

    return apply


class Operation:
    """A function of elements, with a graph for each pattern of arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._signatures: dict[tuple[Any, ...], Signature | None] = {}
        self._captured = captured_by(function)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Plans a call with these arguments."""
        if self._captured and self._captured.have_changed():
            self._signatures, self._captured = {}, captured_by(self._function)
        kinds: list[Any] = []
        lists: list[list[Tensor]] = []
        scalars: list[Number] = []
        for key, value in self._in_order(args, kwargs):
            if value is None or isinstance(value, bool | str):
                kinds.append((key, value))
            elif isinstance(value, Tensor | Real):
                if isinstance(value, Tensor) and value.numel() != 1:
                    raise ValueError(
                        f"{self._name(key)} must be a list of tensors or a scalar: for one, write [tensor]"
                    )
                scalars.append(number := read_scalar(self._name(key), value))
                kinds.append((key, _SIGNS[sign_of(number)]))
            elif isinstance(value, Iterable):
                lists.append(listed(self._name(key), value))
                kinds.append((key, _LIST))
                if len(lists[-1]) != len(lists[0]):
                    count, expected = len(lists[-1]), len(lists[0])
                    raise ValueError(f"{self._name(key)} has {count} tensors, but the first list has {expected}")
            else:
                raise TypeError(f"{self._name(key)} must be a list of tensors or a scalar, but is {value!r}")
        pattern = tuple(kinds)
        signatures: Any = self._signature(pattern, None)
        if signatures is None:  # the function asks for its tensors' dimensions or dtype
            kinds = list(map(kind_of, lists[0]))
            signatures = list(map({kind: self._signature(pattern, kind) for kind in set(kinds)}.get, kinds))
        plan = plan_lists(signatures, lists, tuple(scalars))
        if plan.flagged_count and is_distributed():
            localize_alike(plan)
        return plan

    def _signature(self, pattern: tuple[Any, ...], kind: TensorKind | None) -> Signature | None:
        known = self._signatures  # another thread may replace it
        if (pattern, kind) not in known:
            try:
                known[pattern, kind] = signature_of(self._trace(pattern, kind))
            except KindNeeded:
                known[pattern, kind] = None
        return known[pattern, kind]

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
        """Returns the arguments in their declared order, so that a call's order does not decide which is written."""
        declared = {name: kwargs[name] for name in self._names if name in kwargs}
        return [*enumerate(args), *(declared | kwargs).items()]

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        try:
            return list(inspect.signature(self._function).parameters.values())
        except ValueError:  # a built-in function, such as torch.lerp
            return []

    @functools.cached_property
    def _names(self) -> list[str]:
        return [f"*{p.name}" if p.kind is p.VAR_POSITIONAL else p.name for p in self._parameters]

    def _name(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        is_named = key < len(self._names) and not any(name.startswith("*") for name in self._names[: key + 1])
        return self._names[key] if is_named else f"argument {key}"

    def _trace(self, pattern: tuple[tuple[Any, Any], ...], tensor_kind: TensorKind | None) -> Graph:
        tracer, signs = Tracer(tensor_kind), {kind: sign for sign, kind in _SIGNS.items()}
        operands = {key: Operand(Role.TENSOR, self._name(key)) for key, kind in pattern if kind is _LIST}
        lists = {key: tracer.load(operand) for key, operand in operands.items()}
        scalars = {key: tracer.scalar(self._name(key), signs[kind]) for key, kind in pattern if kind in signs}
        values = dict(pattern) | lists | scalars
        if not 0 < len(lists) <= _MAX_LISTS:
            raise TypeError(f"the operation needs 1 to {_MAX_LISTS} lists of tensors, but got {len(lists)}")
        given = set(map(self._name, values))
        for p in self._parameters:
            if p.name not in given and type(p.default) in (int, float) and p.kind is not p.POSITIONAL_ONLY:
                values[p.name] = tracer.value(p.default)

        args = [value for key, value in values.items() if isinstance(key, int)]
        returned = self._function(*args, **{key: value for key, value in values.items() if isinstance(key, str)})
        results = returned if isinstance(returned, tuple | list) else [returned]
        if len(results) > len(lists) or all(result is None for result in results):
            raise TypeError(f"the function must return a new value for the first list, or for up to {len(lists)}")
        changed = {key: x for key, x in zip(lists, results, strict=False) if x is not None and x is not lists[key]}
        for key, old in lists.items():
            if old.is_stale and key not in changed:
                raise TypeError(f"`+=` and the like make a new value and leave {self._name(key)} alone: return it too")
        outputs = {operands[key]: value for key, value in changed.items()}
        tracer.broadcast([FULL, *(tracer.value(value)._shape for value in changed.values())])
        graph = tracer.graph(list(operands.values()), map(self._name, scalars), outputs)
        warn_of_many_constants(self._function, graph, _COMPILES_OFTEN)
        return graph


def listed(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    """Returns the argument `name` as a list. Refuses a dict, and warns of an iterator that is used up."""
    if isinstance(tensors, Mapping):
        raise TypeError(f"{name} must be a list of tensors, but is a dict: pass its values()")
    result = list(tensors)
    if not result and isinstance(tensors, Iterator):
        warnings.warn(f"{name} is an empty iterator, so nothing is updated: was it already used up?", stacklevel=5)
    return result


def _validate(plan: Plan) -> None:
    # Kernels take complex tensors, but then all of an entry's are complex, the first included.
    for entry in plan.entries() if plan.gradient_dtypes & HAS_COMPLEX else plan.flagged():
        for position, (operand, tensor) in enumerate(zip(entry.graph.operands, entry.tensors, strict=True)):
            if error := _error(tensor, entry.local, entry.reasons, position in entry.graph.written):
                raise RuntimeError(f"{operand.key}[{entry.position}] {error}")


def _error(tensor: Any, first: Tensor, reasons: int, is_written: bool) -> str | None:
    if error := element_error(tensor, first, reasons, "the first list's"):
        return error
    if tensor.is_complex():
        return "is complex, but the function works on real numbers: pass torch.view_as_real of it"
    return write_error(tensor, Path.KERNEL) if is_written else None
