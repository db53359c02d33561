"""A tape lists the PyTorch calls of one recorded step, so that a later step can be followed without recording it.

Each call gets the result that it got before, and its arguments are laid end to end. If those differ from the tape's
only in numbers that the graphs read at run time, the step computes the same graphs.
"""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusestep._compiler.frontend.recording.expressions import Unrecordable
from fusestep._torch_internals.recording import Placeholder, runs_global_hooks

HostValues = dict[int, Tensor]
"""One-element CPU tensors that no element has gone into, such as step counts, by their identities.

They count as Python numbers: operations on them alone are really carried out.
"""

_USUAL_NUMBERS = frozenset({float, int})


class Call(NamedTuple):
    """One call on a tape."""

    function: Any
    result: Any
    is_flat: bool = True  # whether its arguments have no list and no host value
    runs: bool = False  # whether it has only host values, and is carried out


def is_host_value(value: Any) -> bool:
    """Returns whether a value can be one of the `HostValues`."""
    return type(value) is Tensor and value.numel() == 1 and value.is_cpu and not value.requires_grad


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Returns the function that gives a tuple of a list's items at some positions."""
    return itemgetter(*positions) if len(positions) > 1 else lambda items: tuple([items[at] for at in positions])


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors among some values, and in their lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class Tape:
    """A step's calls. `arguments` has each function and its arguments, and `free` the positions of scalars."""

    def __init__(self, calls: list[Call], arguments: list[Any], free: set[int]) -> None:
        self.calls, self.arguments = calls, arguments  # which keeps the tensors' identities taken
        tensors = [at for at, value in enumerate(arguments) if isinstance(value, Tensor)]
        self._tensors, self._numbers = picker(tensors), picker(sorted(free))
        self._others = picker(sorted(set(range(len(arguments))).difference(tensors, free)))
        self._identities, self._expected = list(map(id, self._tensors(arguments))), self._others(arguments)

    def matches(self, arguments: list[Any]) -> bool:
        """Returns whether a step with these arguments computes what the recorded one did."""
        if len(arguments) != len(self.arguments) or list(map(id, self._tensors(arguments))) != self._identities:
            return False
        numbers = self._numbers(arguments)
        are_numbers = _USUAL_NUMBERS.issuperset(map(type, numbers)) or all(isinstance(x, Real) for x in numbers)
        return are_numbers and self._others(arguments) == self._expected


class Player(TorchFunctionMode):
    """Answers a step's calls from a tape, and collects their arguments. No element is read or written."""

    def __init__(self, tape: Tape, host_values: HostValues) -> None:
        self.arguments: list[Any] = []
        self._calls, self._host_values = iter(tape.calls), host_values

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        expected, result, is_flat, runs = next(self._calls, _END)
        arguments = self.arguments
        arguments.append(function)
        if function != expected:
            raise Unrecordable("its operations have changed")
        if runs:
            return self._run(function, args, kwargs or {})
        if is_flat:
            arguments += args
            if kwargs:
                arguments += kwargs
                arguments += kwargs.values()
            return result
        self._spread(args)
        if kwargs:
            arguments += kwargs
            self._spread(kwargs.values())
        return result.copy() if type(result) is list else result

    def _spread(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self.arguments.append(len(value))
                self._spread(value)
            else:
                self.arguments.append(value.item() if id(value) in self._host_values else value)

    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if runs_global_hooks(args):
            raise Unrecordable("global hooks would run")
        for tensor in tensors_in([*args, *kwargs.values()]):
            if id(tensor) not in self._host_values:
                raise Unrecordable("its operations have changed")
        result = function(*args, **kwargs)
        for tensor in tensors_in([result]):
            if not is_host_value(tensor):
                raise Unrecordable("its operations have changed")
            self._host_values[id(tensor)] = tensor
        return result


class StandIn(Placeholder):
    """What the recorded code holds in place of a tensor. It has no memory."""

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unrecordable(f"it calls {operation} from compiled code")


_END = Call(None, None)
