"""Checks each GPU kernel before its first use on a device, and takes its entries off it if it fails.

kernel_trials.py runs the comparisons. This file decides when, and remembers their results.
"""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor

from fusestep._backends.counters import counts
from fusestep._backends.triton import sweeps as triton_sweeps
from fusestep._compiler.ir import Domain, Graph
from fusestep._compiler.passes.matrix_calls import split_at_calls
from fusestep._compiler.passes.scaling import with_passes
from fusestep._compiler.schedule import schedule
from fusestep._native import Entry, Plan, devices, real_dtypes
from fusestep._runtime import device_support
from fusestep._runtime.kernel_trials import compare_map, compare_norm

_CAPTURED = "it was first needed while a CUDA graph was captured, when it cannot be checked: take such a step before"

# The results for each graph. A success holds for one GPU, dtypes, passes and number of dimensions. A failure holds
# for the GPU and dtypes, so that such a kernel is not tried again with other passes.
_passed: WeakKeyDictionary[Graph, set[tuple[int, bytes, int, int]]] = WeakKeyDictionary()
_failed: WeakKeyDictionary[Graph, dict[tuple[int, bytes], str]] = WeakKeyDictionary()
_norm_failures: dict[tuple[int, float, int], str | None] = {}


def admit_scheduled(plan: Plan, passes: int) -> None:
    """Checks the kernels of a plan's scheduled entries on GPUs. The entries of one that fails join `plan.flagged()`."""
    for gpu in devices.gpus_in(plan.scheduled_devices):
        for (graph, codes), shapes in triton_sweeps.shapes_by_kernel(plan, gpu).items():
            schedule(with_passes(graph, passes))  # an error here is the rule's, and no failure of a kernel
            admit(plan, gpu, passes, graph, codes, triton_sweeps.ndim_of(graph, shapes))


def can_measure(plan: Plan, gpu: int, order: float) -> bool:
    """Returns whether the norm's kernels for a plan's gradients work on a GPU."""
    key = gpu, order, plan.gradient_dtypes
    if key not in _norm_failures:
        if device_support.is_capturing(gpu):
            device_support.warn_of_fallback(gpu, f"a norm's kernel is left out, since {_CAPTURED}")
            return False
        _norm_failures[key] = _failure(gpu, "a norm's kernel", partial(compare_norm, *key))
    return not _norm_failures[key]


def failure_of(entry: Entry) -> str | None:
    """Returns why the kernel that would take an entry is not used, if it has failed."""
    for graph in split_at_calls(entry.graph).graphs if entry.graph.matrix_calls else [entry.graph]:
        for (gpu, codes), reason in _failed.get(graph, {}).items():
            if _has_dtypes(entry, codes) and devices.number_of(entry.param) == gpu:
                return reason
    return None


def admit(plan: Plan, gpu: int, passes: int, graph: Graph, codes: bytes, ndim: int = 1) -> bool:
    """Returns whether a kernel may run. If not, it has taken that kernel's entries off the plan's kernels."""
    if (gpu, codes, passes, ndim) in _passed.get(graph, ()):
        return True
    others = {entry.position for entry in plan.flagged()}
    entries = [e for e in plan.entries() if e.position not in others and e.graph is graph and _has_dtypes(e, codes)]
    if (gpu, codes) not in _failed.get(graph, ()):
        if device_support.is_capturing(gpu):
            device_support.warn_of_fallback(gpu, f"a kernel is left out, since {_CAPTURED}")
        elif reason := _failure(gpu, "a kernel", partial(compare_map, gpu, entries[0], passes, codes, ndim)):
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
    before = dict(counts)  # a check's entries are not the step's
    try:
        return device_support.failure_in(gpu, subject, compare)
    finally:
        counts.update({name: before.get(name, 0) for name in counts})
