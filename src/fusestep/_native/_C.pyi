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

class Extent:
    PER_TENSOR: int
    PER_ELEMENT: int
    PER_BLOCK: int

class Structure:
    FLAT: int
    SCHEDULED: int
    MATRIX_CALL: int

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
        # Its source; its `Extent`; whether it is written; its dtype or -1; and a bit for each dimension that it lacks,
        # or the size of its blocks.
        # A source is a state key, a key and an attribute, `...` for the parameter's counter, or None.
        operands: tuple[tuple[Any, int, bool, int, int], ...],
        gradient: int,  # the operand that norms measure
        structure: int,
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
    def revise(self, changes: list[tuple[int, list[Any], Signature | None]], allowed_devices: int, /) -> None:
        """Gives some entries other tensors, and maybe another signature, and checks the plan again.

        `...` stands for a tensor that will be made to suit. A plan that has one can be looked at, but not run.
        """

    def select(self, positions: list[int], /) -> Plan:
        """Returns a new plan of some entries."""

    def refuse(self, device: int, positions: list[int], /) -> None:
        """Sends those of some entries that are on a GPU off the kernels, for good. A norm still reads them."""

    def mark_written(self, device: int, needs_schedule: bool = False, /) -> None:
        """Bumps autograd's versions of what kernels write on a device."""

    def map(
        self, kernel_for: Callable[[Graph, int, bytes, bool], Any], passes: int, shared: tuple[Any, ...] = ..., /
    ) -> None:
        """Runs the host's flat kernels, on `shared` followed by each entry's scalars. Without that, only finds them.

        `kernel_for(graph, passes, dtype codes, on_rows)` returns a tuple that keeps the code alive, and that begins
        with the addresses of the prologue and the element loop, and the prologue's number of results.
        """

    def scheduled(self, device: int, /) -> tuple[list[int], list[tuple[Graph, bytes, bytes]]]:
        """Returns the positions of a device's scheduled entries, and their graphs, dtypes, sizes and strides."""

    def host_schedules(self, schedule_for: Callable[[Graph, bytes, bytes, int], Any], /) -> tuple[list[int], list[Any]]:
        """Returns the positions of the host's scheduled entries, and each `schedule_for(graph, codes, order, width)`.

        `order` has the axes whose size is not 1, innermost in memory first. They count from the last dimension.
        `width` is the size of the first of them if that is short, and else 0.
        """

    def scheduled_graphs(self) -> set[Graph]: ...
    def run_sweeps(
        self,
        schedules: list[Any],  # for each scheduled entry on the host, a tuple that begins with its bytes (sweeps.c)
        shared: tuple[Any, ...],
        totals: tuple[float, ...],
        terms: int,  # the address of MAX_TOTALS float64 numbers for each entry, or 0 if the schedules write tensors
        shards: list[tuple[bytearray, bytes]] | None,  # each entry's lasting workspace, and its whole ndim and sizes
        sweep: int,  # or -1 for all
        /,
    ) -> None: ...
    def norm(self, kernel_for: Callable[[int], Any], order: float, /) -> float | None:
        """Returns the norm of the host's gradients. None if it has no kernel, or its sum leaves float64's range."""

    def run(
        self,
        compilers: tuple[Any, ...],  # as `map` takes, as `host_schedules` for terms and for updates, and as `norm`
        passes: int,
        shared: tuple[Any, ...],
        order: float | None,  # of a norm to take first, and to put into `shared`
        largest_norm: float,
        # From the sums over all entries, it makes pairs of a group and the values to store there at the end.
        group_state_after: Callable[[tuple[float, ...]], list[Any]] | None,
        /,
    ) -> float | None:
        """Runs all stages of a plan that `is_on_host`, and returns the norm.

        It writes nothing unless the norm is at most `largest_norm`, and the graphs agree in their number of totals.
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
    allowed_devices: int,
    writes_gradients: bool,
    chosen: Mapping[int, Sequence[Tensor]] | None,  # in place of the groups' own parameters
    includes_all: bool,  # or only the parameters that have a gradient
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
    allowed_devices: int,
    writes_gradients: bool,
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
    allowed_devices: int,
    writes_gradients: bool,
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
