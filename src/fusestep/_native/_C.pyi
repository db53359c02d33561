"""The C extension. The values of its constants, and what they mean, are in csrc/shared.h."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any

from torch import Tensor

from fusestep._compiler.ir import Graph

DTYPE_CODES: dict[str, int]

class Reason:
    MISSING: int
    OPAQUE: int
    INDIRECT: int
    MISMATCH: int
    LAYOUT: int
    STORAGE: int
    OVERLAP: int
    DEVICE: int
    NO_KERNEL: int
    HOST_SCALAR: int
    UNSUPPORTED: int

class Path(IntEnum):
    KERNEL = ...
    FOREACH = ...
    LOOP = ...
    DIFFERENTIABLE = ...

class Reading:
    NUMBER: int
    FLAG: int
    NUMBER_OR_NONE: int
    IS_NOT_NONE: int
    IS_CHOSEN: int
    AS_IS: int

class HostStage:
    NORM: int
    TERMS: int
    COMPILE: int
    MAP: int
    SWEEPS: int
    GROUP_STATE: int

class Word:
    FIRST_BLOCK: int
    COUNT: int
    DTYPE: int
    SCALARS: int
    POINTERS: int

class Access:
    CONSTANT: int
    TOTAL: int
    TERM: int
    SCALAR: int
    READ: int
    WRITE: int
    SUM: int
    MAXIMUM: int

class Limit:
    CACHE_LINE: int
    MAX_TOTALS: int
    NORM_PLACE: int
    MAX_TEMPORARIES: int
    MAX_DIMS: int
    MAX_OPERANDS: int
    MAX_SCALARS: int
    CODE_BLOCK: int
    LEAST_BLOCK: int
    LARGE_TENSOR: int

class Signature:
    """A graph's operands, in the form that C reads. An entry whose signature has an error takes no kernel."""

    graph: Graph
    specialization: Any

    def __init__(
        self,
        graph: Graph,
        specialization: Any,
        error: str | None,
        # Its source; whether it has more than one value; whether it is written; its dtype or -1; a bit for each
        # dimension that it lacks; and the size of its blocks, or 0.
        # A source is a state key, a key and an attribute, `...` for the parameter's counter, or None.
        operands: tuple[tuple[Any, bool, bool, int, int, int], ...],
        gradient: int,  # the operand that norms measure
        needs_schedule: bool,
        calls_on_matrices: bool,
        total_count: int,  # of sums over all entries
        sparse: int = 0,  # a bit for each operand that may be sparse, that one included: see csrc/rows.c
        /,
    ) -> None: ...

class GroupReader:
    """Reads one rule's hyperparameters from groups.

    `read(group, index)` returns the group's scalars, its path, a function from a parameter to its signature, and
    whether that depends on the parameter's dtype, number of dimensions, rows or being large: None if it may differ
    even among such. It is called only for a group whose values are not plain numbers in range, and once for each
    pattern of signs and choices.
    """

    def __init__(
        self,
        # Its key, how it is read, tuple length, index, range, and its strings or the constants met so far.
        scalars: tuple[tuple[str, int, int, int, float, float, Sequence[Any]], ...],
        choices: tuple[Any, ...],  # by turns, the key of an option and a tuple of its usual values
        read: Callable[[Mapping[str, Any], int], tuple[tuple[Any, ...], Path, Callable[[Tensor], Signature], bool]],
        /,
    ) -> None: ...
    def read(
        self, group: Mapping[str, Any], index: int, /
    ) -> tuple[tuple[Any, ...], Path, Callable[[Tensor], Signature]]: ...

class Entry:
    """One parameter with its gradient and state, or one tensor from each list of an operation."""

    position: int  # in the plan
    graph: Graph
    specialization: Any  # None for an operation on lists
    error: str | None
    param: Tensor  # or the first list's tensor. It stays as it was collected, whatever `revise` does to `tensors`
    tensors: list[Any]  # one for each of the graph's operands; None where one is missing
    local: Any  # the first of them: the parameter, or this rank's part of it
    grad: Any  # the one that norms measure: a step's gradient, or else the first
    state: list[Any]  # in a step, those after the gradient
    scalars: tuple[Any, ...]
    group: int  # its group's index. In a plan of gradients, the parameter's position
    path: Path
    reasons: int  # why no kernel takes it, as bits of `Reason`
    signature: Signature

class Plan:
    """Checked entries, and which of them kernels take. It holds their memory, so use it at once and drop it."""

    size: int
    host_count: int  # the entries that the host's flat kernels take
    flagged_count: int  # those that no kernel takes as they are: they may be bad, lack state, or need another route
    matrix_count: int  # those with a call on matrices, which take other plans' kernels if they take any
    devices: int  # a bit for each device on which kernels take some
    mapped_devices: int  # the same for flat graphs alone,
    scheduled_devices: int  # and for those with reductions
    measured_count: int  # the entries whose gradient a norm's kernel can read, whatever their state is like
    measured_host_count: int
    measured_devices: int
    gradient_dtypes: int  # a bit for each dtype code among those gradients
    is_on_host: bool  # whether the host's kernels take every entry
    totals: Tensor | None  # the sums over all entries, once a stage in Python has taken them
    has_written: bool
    is_half_done: bool  # whether its program has stopped between its first write and its end

    def entries(self) -> list[Entry]: ...
    def flagged(self) -> list[Entry]: ...
    def unmeasured(self) -> list[Entry]: ...
    def params_and_gradients(self) -> tuple[list[Tensor], list[Tensor]]: ...
    def revise(self, changes: list[tuple[int, list[Any], Signature | None]], allowed_devices: int, /) -> Plan:
        """Gives some entries other tensors, and maybe another signature, and returns this plan, checked again.

        `...` stands for a tensor that will be made to suit. A plan that has one can be looked at, but not run.
        """

    def select(self, positions: list[int], /) -> Plan:
        """Returns a new plan of some entries."""

    def refuse(self, device: int, positions: list[int], /) -> None:
        """Sends those of some entries that are on a GPU off the kernels, for good. A norm still reads them."""

    def mark_written(self, device: int, needs_schedule: bool = False, /) -> None:
        """Bumps autograd's versions of what kernels write on a device."""

    def scheduled(self, device: int, schedule_for: Callable[..., Any] = ..., /) -> tuple[list[int], list[Any]]:
        """Returns the positions of a device's scheduled entries, and their graphs, dtype codes, sizes and strides.

        Or it returns `schedule_for(graph, codes, order, width)` for each, a tuple that begins with bytes for sweeps.c.
        `order` has the axes whose size is not 1, innermost in memory first. They count from the last dimension.
        `width` is the size of the first of them if that is short, and else 0.
        """

    def scheduled_graphs(self) -> set[Graph]:
        """Returns the graphs that need a schedule, whether or not kernels take their entries."""

    def run(self, stages: tuple[tuple[Any, ...], ...], shared: tuple[Any, ...], /) -> float | None:
        """Runs stages on the host's entries, and returns the norm if one takes it. `shared` are the first scalars.

        Whatever can fail or stop comes before the first write, provided that `MAP` is the first stage that writes.
        A stage is a tuple of a `HostStage` and its arguments:

        - `NORM, kernel_for(dtype code), order, largest` puts the gradients' norm into `shared`. It stops all stages
          unless that is at most `largest`. The norm is None if it has no kernel, or its sum leaves float64's range.
        - `MAP, kernel_for(graph, passes, dtype codes, on_rows), passes` runs the flat kernels, and `COMPILE` only
          finds them. A kernel is a tuple that keeps its code alive. It begins with the addresses of its prologue and
          its element loop, and the prologue's number of results. A norm's begins with its element loop.
        - `SWEEPS, schedule_for` runs the scheduled entries. In place of the function it takes the list that `scheduled`
          gave. It may go on with the totals; the address of MAX_TOTALS float64 terms for each entry; None, or each
          entry's lasting workspace and its whole ndim and sizes; and the number of one sweep, or -1 for all.
        - `TERMS` has the same arguments, and sums the totals. It stops all stages if graphs disagree in their number.
        - `GROUP_STATE, after(totals)` stores what that function gives: pairs of a group and its new values.
        """

    def pack(
        self,
        device: int,
        block: int,
        shared: tuple[Any, ...],
        locate: Callable[[Tensor], tuple[int, int]],
        needs_schedule: bool = False,
        /,
    ) -> tuple[list[tuple[Graph, bytes, tuple[bytes, int, int]]], bytes]:
        """Returns a GPU's table for each graph and dtypes, and all of their scalars.

        A table comes with its numbers of entries and of blocks. `locate` gives the two words of a scalar in a tensor.
        """

    def pack_gradients(self, device: int, block: int, /) -> tuple[bytes, int, int]:
        """Returns a GPU's table of gradients."""

def plan_groups(
    # Or a key, the reader for each value that a group may have there, and a function that raises for any other group.
    # Those readers may be such tuples again, or None to leave the group out.
    reader: GroupReader | tuple[str, dict[Any, Any], Callable[[Any], object]],
    groups: Iterable[Mapping[str, Any]],
    state: Mapping[Tensor, Any],
    counters: Mapping[Tensor, Tensor] | None,
    chosen: Mapping[int, Sequence[Tensor]] | None,  # in place of the groups' own parameters
    includes_all: bool,  # or only the parameters that have a gradient
    writes_gradients: bool,
    allowed_devices: int,
    /,
) -> Plan: ...
def plan_gradients(
    signature: Signature, params: Iterable[Tensor], scalars: tuple[Any, ...], path: Path, allowed_devices: int, /
) -> Plan: ...
def plan_kinds(
    params: list[Tensor],
    kind_numbers: list[int],  # for each parameter, its place in `kinds`
    kinds: list[tuple[Signature, tuple[Any, ...], int] | None],  # with its scalars and its group; None is left out
    state: Mapping[Tensor, Any],
    counters: Mapping[Tensor, Tensor] | None,
    writes_gradients: bool,
    allowed_devices: int,
    /,
) -> Plan: ...
def fingerprint(params: list[Tensor], state: Mapping[Tensor, Any], /) -> tuple[int, list[Any]]:
    """Returns a hash of some parameters, and the state of each, or None for one that has none.

    It covers their identities, their state's keys, and the dtypes, devices, shapes and strides of all of their tensors.
    """

def plan_lists(
    signature: Signature | list[Signature],  # for all entries, or for each
    lists: list[list[Any]],
    scalars: tuple[Any, ...] | list[tuple[Any, ...]],  # likewise
    path: Path,
    writes_gradients: bool,
    allowed_devices: int,
    /,
) -> Plan: ...
def free_gradients(params: Iterable[Tensor], /) -> None:
    """Sets each `.grad` to None."""

def connect(
    *,
    address_of: Callable[[str], int | None],
    number_of_dtype: Callable[[str], int],
    layout: Any,
    shortcuts: Any,
    plain_types: tuple[type, type],
    grad_getter: object,
    has_function_mode: Callable[[], bool],
    release_storage: Callable[[int], None],
    is_forked: bool,
    emulates_gpu: bool,
) -> None:
    """Tells C where the running PyTorch has its functions and its tensors' fields."""

def module_tensors(
    root: Any, tensors_name: str, children_name: str, method_name: str, method: Any, outline: list[Any] | None, /
) -> list[Tensor] | None:
    """Lists the tensors in each module's dict `tensors_name`, each once and in PyTorch's order.

    Returns None if a module overrides `method`, or lacks those dicts. `outline` gets the key of each tensor and child,
    and None at the end of each dict.
    """

def dicts_hold(dicts: list[dict[str, Any]], values: list[Any], /) -> bool:
    """Whether the dicts' values, one dict after the other, are these very objects."""
