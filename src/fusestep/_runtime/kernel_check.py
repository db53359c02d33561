"""Checks each GPU kernel before its first use on a device, and takes its entries off it if it fails.

The kernel runs on scratch tensors, and the ATen interpreter on copies of them on the host. Both get a plan's graph and
nothing else, so a new rule, codec or pass is checked like the others.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fusestep._backends import triton
from fusestep._backends.aten import interpreter
from fusestep._backends.aten import norm as operations
from fusestep._backends.aten.blocks import block_count
from fusestep._backends.counters import counts
from fusestep._backends.dtypes import working_dtype
from fusestep._backends.triton import stages as triton_stages
from fusestep._backends.triton.emitter import TILE
from fusestep._backends.triton.table import BLOCK
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.ir import Domain, Graph, Operand, Role
from fusestep._compiler.passes.matrix_calls import split_at_call
from fusestep._compiler.passes.scaling import Pass, Statistics, with_passes
from fusestep._compiler.schedule import schedule
from fusestep._native import DTYPES, Entry, Limit, Number, Path, Plan, devices, real_dtypes
from fusestep._runtime import device_support, staged
from fusestep._runtime.planning import plan_lists, signature_of

Shape = tuple[int, ...]

_GAP = 16  # elements between scratch tensors, which must stay as they are
_ROUNDINGS = 128  # by which a result may differ, in the dtype of its arithmetic
_TRIALS = 6
_IS_BRIEF = devices.EMULATED  # Triton's interpreter would take a second for a whole block
_CAPTURED = "it was first needed while a CUDA graph was captured, when it cannot be checked: take such a step before"

# The results for each graph. A success holds for one GPU, dtypes, passes and number of dimensions. A failure holds
# for the GPU and dtypes, so that such a kernel is not tried again with other passes.
_passed: WeakKeyDictionary[Graph, set[tuple[int, bytes, int, int]]] = WeakKeyDictionary()
_failed: WeakKeyDictionary[Graph, dict[tuple[int, bytes], str]] = WeakKeyDictionary()
_norm_failures: dict[tuple[int, float, int], str | None] = {}


def prepare(plan: Plan, gpu: int, passes: int, shared: tuple[Number, ...]) -> Callable[[], None]:
    """Returns the function that launches one GPU's kernels. The entries of one that fails join `plan.fallback()`."""
    return triton.prepare(plan, gpu, passes, shared, partial(_admit, plan, gpu, passes))


def admit_staged(plan: Plan, passes: int) -> None:
    """Checks the programs of a plan's staged entries on GPUs. The entries of one that fails join `plan.fallback()`."""
    for gpu in devices.gpus_in(plan.staged_devices):
        for (graph, codes), ndim in triton_stages.programs_of(plan, gpu).items():
            schedule(with_passes(graph, passes))  # an error here is the rule's, and no failure of a kernel
            _admit(plan, gpu, passes, graph, codes, ndim)


def can_measure(plan: Plan, gpu: int, order: float) -> bool:
    """Returns whether the norm's kernels for a plan's gradients work on a GPU."""
    key = gpu, order, plan.gradient_dtypes
    if key not in _norm_failures:
        if device_support.is_capturing(gpu):
            device_support.warn_of_fallback(gpu, f"a norm's kernel is left out, since {_CAPTURED}")
            return False
        _norm_failures[key] = _failure(gpu, "a norm's kernel", partial(_compare_norm, *key))
    return not _norm_failures[key]


def failure_of(entry: Entry) -> str | None:
    """Returns why the kernel that would take an entry is not used, if it has failed."""
    for graph in split_at_call(entry.graph) if entry.graph.matrix_call else [entry.graph]:
        for (gpu, codes), reason in _failed.get(graph, {}).items():
            if _has_dtypes(entry, codes) and devices.number_of(entry.param) == gpu:
                return reason
    return None


def _admit(plan: Plan, gpu: int, passes: int, graph: Graph, codes: bytes, ndim: int = 1) -> bool:
    """Returns whether a kernel may run. If not, it has taken that kernel's entries off the plan's kernels."""
    if (gpu, codes, passes, ndim) in _passed.get(graph, ()):
        return True
    others = {entry.position for entry in plan.fallback()}
    entries = [e for e in plan.entries() if e.position not in others and e.graph is graph and _has_dtypes(e, codes)]
    if (gpu, codes) not in _failed.get(graph, ()):
        if device_support.is_capturing(gpu):
            device_support.warn_of_fallback(gpu, f"a kernel is left out, since {_CAPTURED}")
        elif reason := _failure(gpu, "a kernel", partial(_compare_map, gpu, entries[0], passes, codes, ndim)):
            _failed.setdefault(graph, {})[gpu, codes] = reason
        else:
            _passed.setdefault(graph, set()).add((gpu, codes, passes, ndim))
            return True
    plan.refuse(gpu, [entry.position for entry in entries])
    return False


def _has_dtypes(entry: Entry, codes: bytes) -> bool:
    """Returns whether an entry's tensors suit a kernel. Around a matrix call, that has the workspace as well."""
    return all(
        operand.domain is Domain.TENSOR or not isinstance(tensor, Tensor) or tensor.dtype.to_real() is dtype
        for operand, tensor, dtype in zip(entry.graph.operands, entry.tensors, real_dtypes(codes), strict=False)
    )


def _failure(gpu: int, subject: str, compare: Callable[[], str | None]) -> str | None:
    with _uncounted():
        return device_support.failure_in(gpu, subject, compare)


@contextmanager
def _uncounted() -> Iterator[None]:
    before = dict(counts)
    try:
        yield
    finally:
        counts.update({name: before.get(name, 0) for name in counts})


def _layouts(ndim: int = 1) -> list[tuple[Shape, int]]:
    """Returns each scratch entry's shape, and by how many elements it is off alignment.

    They reach whole tiles, a tail, the unaligned loop and, unless the check is brief, a second block.
    """
    if ndim > 1:  # several tiles of rows and of columns, and then several partial results for each
        matrices = [((35, 37), 0), ((3, 5), 1), *([] if _IS_BRIEF else [((600, 33), 0), ((33, 600), 1)])]
        batch = (2,) * min(ndim - 2, 2) + (1,) * (ndim - 4)  # for the first two only, to keep the check short
        return [((batch if at < 2 else (1,) * (ndim - 2)) + own, shift) for at, (own, shift) in enumerate(matrices)]
    return [((TILE + 37,), 0), ((53,), 1), *([] if _IS_BRIEF else [((BLOCK + TILE + 1,), 0), ((TILE + 3,), 1)])]


def _shape_of(operand: Operand, shape: Shape) -> Shape:
    """Returns an operand's shape in an entry of some shape."""
    if operand.domain is Domain.BLOCK:
        return (block_count(math.prod(shape)),)
    if operand.domain.is_partial:
        return tuple(size if operand.domain >> len(shape) - 1 - dim & 1 else 1 for dim, size in enumerate(shape))
    return () if operand.domain is Domain.TENSOR else shape


class _Scratch(NamedTuple):
    """One operand's tensors for all scratch entries. They are views of one buffer, with gaps between them."""

    buffer: Tensor
    places: list[tuple[int, Shape]]

    @staticmethod
    def of(layouts: list[tuple[Shape, int]], dtype: torch.dtype) -> "_Scratch":
        """Returns zeros, on the host."""
        rooms = [(math.prod(shape) // _GAP + 3) * _GAP for shape, _ in layouts]
        starts = accumulate(rooms, initial=_GAP)
        places = [(start + shift, shape) for start, (shape, shift) in zip(starts, layouts, strict=False)]
        return _Scratch(torch.zeros(_GAP + sum(rooms), dtype=dtype, device="cpu"), places)

    def copy(self, device: torch.device) -> "_Scratch":
        return self._replace(buffer=self.buffer.to(device, copy=True))

    def tensors(self) -> list[Tensor]:
        return [self.buffer[start : start + math.prod(shape)].view(shape) for start, shape in self.places]


def _compare_map(gpu: int, sample: Entry, passes: int, codes: bytes, ndim: int) -> str | None:
    """Returns how a kernel's results differ from the interpreter's, or None.

    A last bit can flip a sign or a rounding, so a few elements may differ by chance. They then move with the data,
    while a fault stays where it is.
    """
    graph, generator = sample.graph, torch.Generator().manual_seed(0)
    # These are no user's values, which could hide the update: a learning rate of 0, say.
    own = tuple(0.3 + 0.5 * math.sqrt((index + 0.5) / len(graph.scalars)) for index in range(len(graph.scalars)))
    statistics = Statistics(scale=2.0, probe=1.0, max_norm=0.75, norm=3.0, norm_scale=2.0)
    steps = [(*statistics, *own) if passes else own]
    steps += [(*statistics._replace(found_inf=1.0), *own)] if passes & Pass.SKIP else []
    for scalars in steps:
        suspects: dict[str, Tensor] = {}  # the elements that have differed in every trial
        for trial in range(_TRIALS):
            scratch = _random_operands(graph, real_dtypes(codes), _layouts(ndim), own, generator)
            found = _run_kernel(gpu, sample, passes, scalars, scratch)
            expected = _run_interpreter(with_passes(graph, passes), scalars, scratch)
            for (name, ours), theirs in zip(found.items(), expected.values(), strict=True):
                is_wrong = _differ(ours, theirs)
                suspects[name] = is_wrong & suspects.get(name, is_wrong)
                is_last = trial == _TRIALS - 1
                are_many = is_wrong.sum() > max(len(is_wrong) / 8, Limit.MAX_TOTALS)
                if are_many or (is_last and suspects[name].any()):
                    at = int((is_wrong if are_many else suspects[name]).int().argmax())
                    return f"gives {ours[at]:.6g} in {name} where PyTorch gives {theirs[at]:.6g}"
            if not any(mask.any() for mask in suspects.values()):
                break
    return None


def _random_operands(
    graph: Graph,
    dtypes: tuple[torch.dtype, ...],
    layouts: list[tuple[Shape, int]],
    scalars: tuple[float, ...],
    generator: torch.Generator,
) -> list[_Scratch]:
    """Returns operands on the host. Their state has been through a step, so that what a codec stores fits together."""
    operands = []
    for operand, dtype in zip(graph.operands, dtypes, strict=True):
        scratch = _Scratch.of([(_shape_of(operand, shape), shift) for shape, shift in layouts], dtype)
        if operand.domain is Domain.TENSOR:
            scratch.buffer.random_(2, 9, generator=generator)  # it may be a count
        elif dtype.is_floating_point:
            scratch.buffer.uniform_(0.5 if operand.role is Role.STATE else -1.5, 1.5, generator=generator)
        operands.append(scratch)
    if any(operand.role is Role.STATE for operand in graph.operands):
        _run_interpreter(graph, scalars, operands)
        for operand, scratch in zip(graph.operands, operands, strict=True):
            if operand.role is Role.GRAD:
                scratch.buffer.uniform_(-1.5, 1.5, generator=generator)
    return operands


def _run_interpreter(graph: Graph, scalars: tuple[float, ...], operands: list[_Scratch]) -> dict[str, Tensor]:
    """Updates the operands in place, and returns the results."""
    totals = None
    if graph.is_staged:
        plan = plan_lists(signature_of(graph), [scratch.tensors() for scratch in operands], scalars, Path.LOOP)
        write, totals = staged.prepare(plan, plan.fallback(), 0, ())
        write()
    else:
        for tensors in zip(*(scratch.tensors() for scratch in operands), strict=True):
            interpreter.run(graph, scalars, tensors)
    return _results(graph, operands, totals)


def _run_kernel(
    gpu: int, sample: Entry, passes: int, scalars: tuple[float, ...], operands: list[_Scratch]
) -> dict[str, Tensor]:
    """Updates copies of the operands, and returns the results."""
    device, totals = devices.device_at(gpu), None
    copies = [scratch.copy(device) for scratch in operands]
    # Every other scalar is read from the device.
    given = tuple(torch.tensor(x, dtype=torch.float64, device=device) if at % 2 else x for at, x in enumerate(scalars))
    plan = plan_lists(sample.signature, [scratch.tensors() for scratch in copies], passes=passes)
    if plan.staged_devices:
        write, totals = staged.prepare(plan, [], passes, given)
        write()
    for number in devices.gpus_in(plan.mapped_devices):
        triton.prepare(plan, number, passes, given, lambda graph, codes: True)()
    return _results(sample.graph, copies, totals)


def _results(graph: Graph, operands: list[_Scratch], totals: Tensor | None) -> dict[str, Tensor]:
    """Returns each operand's buffer by name, on the host, and the sums over all entries if there are any."""
    results = {own.name: scratch.buffer.cpu() for own, scratch in zip(graph.operands, operands, strict=True)}
    return results if totals is None else results | {"a sum over all tensors": totals.cpu().float()}


def _differ(found: Tensor, expected: Tensor) -> Tensor:
    """Returns which elements differ by more than roundings would explain."""
    if not found.is_floating_point():  # a code may be rounded the other way, and 16 bits may be the end of a float32
        return (found.long() - expected.long()).abs() > (_ROUNDINGS if found.dtype is torch.int16 else 1)
    slack = _ROUNDINGS * torch.finfo(working_dtype([found.dtype])).eps
    relative = slack + torch.finfo(found.dtype).eps
    return ~torch.isclose(found.double(), expected.double(), relative, slack, equal_nan=True)


_READ = Tracer().graph([Operand(Role.TENSOR)], (), {})


def _compare_norm(gpu: int, order: float, codes: int) -> str | None:
    """Returns how the norm's kernels differ from PyTorch's operations, or None."""
    host, generator = torch.device("cpu"), torch.Generator().manual_seed(0)
    dtypes = [dtype.to_real() for code, dtype in DTYPES.items() if codes >> code & 1]
    operands = [_Scratch.of(_layouts(), dtype) for dtype in dtypes]
    # A high order sees little but the largest element, so that is put in a whole tile, a tail and an unaligned tensor.
    for entry, element in [(0, 5), (0, -1), (1, -1)][: 3 if order > 2 else 1]:
        for scratch in operands:
            scratch.buffer.fill_(100)
            for tensor in scratch.tensors():
                tensor.uniform_(0.5, 1.5, generator=generator)[::3].neg_()
            scratch.tensors()[entry][element] = -2
        tensors = [tensor for scratch in operands for tensor in scratch.tensors()]
        expected = float(operations.norm(tensors, order, host, multi_tensor=False))
        copies = [tensor for scratch in operands for tensor in scratch.copy(devices.device_at(gpu)).tensors()]
        plan = plan_lists(signature_of(_READ), [copies])
        (number,) = devices.gpus_in(plan.measured_devices)
        norm, probe, rounded = (result.cpu() for result in triton.norm(plan, number, order))
        if not (math.isclose(norm, expected, rel_tol=1e-6 / min(order, 1)) and rounded == norm.to(rounded.dtype)):
            return f"gives {norm:.8g}, rounded to {rounded:.8g}, where PyTorch gives {expected:.8g}"
        if not probe.isfinite():
            return "takes finite elements for non-finite ones"
    return None
