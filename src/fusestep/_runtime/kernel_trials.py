"""Compares a GPU kernel with PyTorch operations, on scratch tensors of ordinary and of extreme values.

The kernel runs on the device, and the ATen interpreter on copies on the host. Both get a plan's graph and nothing else,
so a new rule, codec or pass is compared like the others.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate, repeat
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep._backends import triton
from fusestep._backends.aten import interpreter
from fusestep._backends.aten import norm as operations
from fusestep._backends.aten.blocks import block_count
from fusestep._backends.dtypes import working_dtype
from fusestep._backends.triton.emitter import TILE
from fusestep._backends.triton.table import BLOCK
from fusestep._compiler.ir import Domain, Graph, Operand, Role
from fusestep._compiler.passes.scaling import Pass, Statistics, norm_graph, with_passes
from fusestep._native import DTYPES, Entry, Limit, Path, Plan, devices, real_dtypes
from fusestep._runtime import sweeps
from fusestep._runtime.planning import plan_lists, signature_of
from fusestep._runtime.program import Arguments, Batch, run_program

Shape = tuple[int, ...]
_Trial = tuple[dict[str, Tensor], dict[str, Tensor]]  # the kernel's results and the interpreter's, by name

_HOST = torch.device("cpu")
_GAP = 16  # elements between scratch tensors, which must stay as they are
_ROUNDINGS = 128  # by which a result may differ, in the dtype of its arithmetic
_EXTREME_TOLERANCE = 2.0**-10  # relative. Extreme values magnify roundings, and a real fault is far larger
_TRIALS = 6  # of random operands, before an element that still differs counts as wrong
_IS_BRIEF = devices.EMULATED  # Triton's interpreter would take seconds for a whole block and the extreme values

# For each kind of extreme value, given a dtype's limits: the factors by one of which each element is multiplied.
_EXTREMES: dict[str, Callable[[torch.finfo], list[float]]] = {
    "zeros": lambda limits: [0.0],
    "denormals": lambda limits: [limits.tiny / 8, math.sqrt(limits.tiny / 8), 0.0],
    "huge values": lambda limits: [limits.max**0.75] + [1.0] * 7,  # their squares overflow, and their sums do not
    "infinities": lambda limits: [math.inf] + [1.0] * 7,
    "NaN or infinities": lambda limits: [math.nan, math.inf] + [1.0] * 14,
}


@contextmanager
def _keeping_denormals() -> Iterator[None]:
    """Suspends `torch.set_flush_denormal`, under which the host's results would be the wrong ones."""
    is_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(is_flushing)


def _layouts(ndim: int = 1) -> list[tuple[Shape, int]]:
    """Returns each scratch entry's shape, and by how many elements it is off alignment.

    They reach whole tiles, a tail, the unaligned loop and, unless the check is brief, a second program. The first
    vector has whole blocks of codes, so that it can be repeated.
    """
    if ndim > 1:  # several tiles of rows and of columns, and then several partial results for each
        matrices = [((35, 37), 0), ((3, 5), 1), *([] if _IS_BRIEF else [((600, 33), 0), ((33, 600), 1)])]
        batch = (2,) * min(ndim - 2, 2) + (1,) * (ndim - 4)  # for the first two only, to keep the check short
        return [((batch if at < 2 else (1,) * (ndim - 2)) + last, shift) for at, (last, shift) in enumerate(matrices)]
    return [((TILE + TILE // 4,), 0), *([((53,), 1)] if _IS_BRIEF else [((TILE + 53,), 1), ((BLOCK + TILE + 1,), 0)])]


def _shape_of(operand: Operand, shape: Shape) -> Shape:
    """Returns an operand's shape in an entry of some shape."""
    if operand.domain is Domain.BLOCK:
        return (block_count(math.prod(shape), operand.block_size),)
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

    def first(self) -> "_Scratch":
        """Returns a view of the first entry and its gaps."""
        start, shape = self.places[0]
        return _Scratch(self.buffer[: start + math.prod(shape) + _GAP], self.places[:1])

    def tensors(self) -> list[Tensor]:
        return [self.buffer[start : start + math.prod(shape)].view(shape) for start, shape in self.places]


@_keeping_denormals()
def compare_map(gpu: int, sample: Entry, passes: int, codes: bytes, ndim: int) -> str | None:
    """Returns how a kernel's results differ from the interpreter's, or None."""
    graph, generator = sample.graph, torch.Generator().manual_seed(0)
    # These are no user's values, which could hide the update: a learning rate of 0, say.
    numbers = tuple(0.3 + 0.5 * math.sqrt((index + 0.5) / len(graph.scalars)) for index in range(len(graph.scalars)))
    statistics = Statistics(scale=2.0, probe=1.0, max_norm=0.75, norm=3.0, norm_scale=2.0)
    scalars = (*statistics, *numbers) if passes else numbers
    kernel = partial(_run_kernel, gpu, sample, passes)
    interpret = partial(_interpret, with_passes(graph, passes), scalars)
    drawn = cache(lambda trial: _random_operands(graph, real_dtypes(codes), ndim, numbers, generator))

    def ordinary_trial(trial: int) -> _Trial:
        return kernel(scalars, drawn(trial)), interpret([[scratch.copy(_HOST) for scratch in drawn(trial)]])[0]

    def skipped_trial(trial: int) -> _Trial:
        operands = [scratch.first() for scratch in drawn(trial)]
        return kernel((*statistics._replace(found_inf=1.0), *numbers), operands), _results(graph, operands)

    @cache
    def extreme_trials(trial: int) -> dict[str, _Trial]:
        cases = [_made_extreme(graph, drawn(trial), extreme) for extreme in extremes]
        found = [kernel(scalars, operands) for operands in cases]
        return dict(zip(extremes, zip(found, interpret(cases), strict=True), strict=True))

    if fault := _lasting_fault(map(ordinary_trial, range(_TRIALS))):
        return fault
    if passes & Pass.SKIP and (fault := _lasting_fault(map(skipped_trial, range(_TRIALS)))):
        return f"{fault}, for a skipped step"
    # Infinities need a trial of their own only in sums, where a NaN would hide them.
    extremes = [extreme for extreme in _EXTREMES if graph.needs_schedule or extreme != "infinities"]
    for extreme in () if _IS_BRIEF else extremes:
        if fault := _lasting_fault((extreme_trials(trial)[extreme] for trial in range(_TRIALS)), extreme):
            return f"{fault}, for {extreme}"
    return None


def _lasting_fault(trials: Iterator[_Trial], extreme: str | None = None) -> str | None:
    """Describes an element that is wrong in every trial, or one of many that are wrong in a single trial.

    A last bit can flip a sign or a rounding, so a few elements may differ by chance. They then move with the data,
    while a fault stays where it is.
    """
    suspects: dict[str, Tensor] = {}  # the elements that have differed in every trial
    for trial, (found, expected) in enumerate(trials):
        # A NaN's bits differ from chip to chip, and so do the integers that a codec makes of them.
        has_nan = extreme and any(result.isnan().any() for result in expected.values())
        for name, theirs in expected.items():
            if torch.equal(ours := found[name], theirs) or (has_nan and not ours.is_floating_point()):
                suspects[name] = torch.tensor(False, device=_HOST)
                continue
            is_wrong = _differ(ours, theirs, extreme)
            suspects[name] = is_wrong & suspects.get(name, is_wrong)
            are_many = is_wrong.sum() > max(len(is_wrong) / 8, Limit.MAX_TOTALS)
            if are_many or (trial == _TRIALS - 1 and suspects[name].any()):
                at = int((is_wrong if are_many else suspects[name]).int().argmax())
                return f"gives {ours[at]:.6g} in {name} where PyTorch gives {theirs[at]:.6g}"
        if not any(mask.any() for mask in suspects.values()):
            break
    return None


def _random_operands(
    graph: Graph, dtypes: tuple[torch.dtype, ...], ndim: int, scalars: tuple[float, ...], generator: torch.Generator
) -> list[_Scratch]:
    """Returns operands on the host. Their state has been through a step, so that what a codec stores fits together."""
    operands = []
    for operand, dtype in zip(graph.operands, dtypes, strict=True):
        scratch = _Scratch.of([(_shape_of(operand, shape), shift) for shape, shift in _layouts(ndim)], dtype)
        if operand.domain is Domain.TENSOR:
            scratch.buffer.random_(2, 9, generator=generator)  # it may be a count
        elif dtype.is_floating_point:
            scratch.buffer.uniform_(0.5 if operand.role is Role.STATE else -1.5, 1.5, generator=generator)
        operands.append(scratch)
    if any(operand.role is Role.STATE for operand in graph.operands):
        # To save time, only the first entry takes that step, and the others repeat it.
        _interpret(graph, scalars, [[scratch.first() for scratch in operands]])
        for operand, scratch in zip(graph.operands, operands, strict=True):
            if operand.role is Role.GRAD:
                scratch.buffer.uniform_(-1.5, 1.5, generator=generator)
            elif operand.domain in (Domain.ELEMENT, Domain.BLOCK):
                first, *others = (tensor.view(-1) for tensor in scratch.tensors())
                for tensor in others:
                    tensor.copy_(first.repeat(len(tensor) // len(first) + 1)[: len(tensor)])
    return operands


def _made_extreme(graph: Graph, operands: list[_Scratch], extreme: str) -> list[_Scratch]:
    """Returns a copy of the first entry in which some floats are extreme, in the same places for each trial."""
    generator, copies = torch.Generator().manual_seed(0), [scratch.first().copy(_HOST) for scratch in operands]
    for operand, (buffer, _) in zip(graph.operands, copies, strict=True):
        if operand.domain is not Domain.TENSOR and buffer.is_floating_point():
            factors = torch.tensor(_EXTREMES[extreme](torch.finfo(buffer.dtype)), dtype=torch.float64, device=_HOST)
            chosen = torch.randint(len(factors), buffer.shape, generator=generator, device=_HOST)
            buffer.copy_(buffer * factors[chosen] + 0.0)  # no -0.0, whose maximum with 0.0 may be either
    return copies


def _interpret(graph: Graph, scalars: tuple[float, ...], cases: list[list[_Scratch]]) -> list[dict[str, Tensor]]:
    """Updates the operands of some cases in place, and returns the results of each. They share their scalar state."""
    lists = [[scratch.tensors() for scratch in operands] for operands in cases]
    if graph.needs_schedule:
        plans = [plan_lists(signature_of(graph), tensors, scalars, Path.LOOP) for tensors in lists]
        return list(map(partial(_results, graph), cases, (_run_sweeps(plan, Arguments()) for plan in plans)))
    # The interpreter's time goes by operations rather than elements, so an entry's cases are laid end to end.
    for entry in range(len(cases[0][0].places)):
        columns = [[tensors[entry] for tensors in operand] for operand in zip(*lists, strict=True)]
        joined = [torch.cat(column) if column[0].dim() else column[0].clone() for column in columns]
        indices = torch.arange(len(columns[0][0]), dtype=torch.int32, device=_HOST).repeat(len(cases))
        interpreter.run(graph, scalars, joined, indices)
        for column, whole in zip(columns, joined, strict=True):
            for tensor, part in zip(column, whole.chunk(len(cases)) if whole.dim() else repeat(whole), strict=False):
                tensor.copy_(part)
    return [_results(graph, operands) for operands in cases]


def _run_kernel(
    gpu: int, sample: Entry, passes: int, scalars: tuple[float, ...], operands: list[_Scratch]
) -> dict[str, Tensor]:
    """Updates copies of the operands, and returns the results."""
    device = devices.device_at(gpu)
    copies = [scratch.copy(device) for scratch in operands]
    # Every other scalar is read from the device.
    given = tuple(torch.tensor(x, dtype=torch.float64, device=device) if at % 2 else x for at, x in enumerate(scalars))
    plan = plan_lists(sample.signature, [scratch.tensors() for scratch in copies], passes=passes)
    for number in devices.gpus_in(plan.mapped_devices):
        triton.prepare(plan, number, passes, given, lambda graph, codes: True)()
    return _results(
        sample.graph, copies, _run_sweeps(plan, Arguments(passes, given)) if plan.scheduled_devices else None
    )


def _run_sweeps(plan: Plan, arguments: Arguments) -> Tensor | None:
    batch = Batch(plan, arguments, plan.flagged())
    run_program(plan, [*sweeps.build_totals(batch), *sweeps.build(batch)])
    return plan.totals


def _results(graph: Graph, operands: list[_Scratch], totals: Tensor | None = None) -> dict[str, Tensor]:
    """Returns each operand's buffer by name, on the host, and the sums over all entries if there are any."""
    results = {operand.name: buffer.cpu() for operand, (buffer, _) in zip(graph.operands, operands, strict=True)}
    return results if totals is None else results | {"a sum over all tensors": totals.cpu().float()}


def _differ(found: Tensor, expected: Tensor, extreme: str | None) -> Tensor:
    """Returns which elements differ by more than roundings would explain."""
    if not found.is_floating_point():  # a code may be rounded the other way, and 16 bits may be the end of a float32
        return (found.long() - expected.long()).abs() > (_ROUNDINGS if found.dtype is torch.int16 else 1)
    stored, working = torch.finfo(found.dtype), torch.finfo(working_dtype([found.dtype]))
    slack = _ROUNDINGS * working.eps
    relative = (_EXTREME_TOLERANCE if extreme else slack) + stored.eps
    absolute = slack * (working.tiny if extreme == "denormals" else 1) + stored.eps * stored.tiny
    return ~torch.isclose(found.double(), expected.double(), relative, absolute, equal_nan=True)


@_keeping_denormals()
def compare_norm(gpu: int, order: float, codes: int) -> str | None:
    """Returns how the norm's kernels differ from PyTorch's operations, or None."""
    dtypes = [dtype.to_real() for code, dtype in DTYPES.items() if codes >> code & 1]
    for operands in _norm_operands(dtypes, order):
        tensors = [tensor for scratch in operands for tensor in scratch.tensors()]
        expected = float(operations.norm(tensors, order, _HOST, multi_tensor=False))
        copies = [tensor for scratch in operands for tensor in scratch.copy(devices.device_at(gpu)).tensors()]
        plan = plan_lists(signature_of(norm_graph(order, False)), [copies])
        (number,) = devices.gpus_in(plan.measured_devices)
        norm, probe, rounded = (result.cpu() for result in triton.norm(plan, number, order))
        is_right = math.isclose(norm, expected, rel_tol=1e-6 / min(order, 1)) and rounded == norm.to(rounded.dtype)
        if not (is_right or (norm.isnan() and rounded.isnan() and math.isnan(expected))):
            return f"gives {norm:.8g}, rounded to {rounded:.8g}, where PyTorch gives {expected:.8g}"
        are_finite = all(scratch.buffer.isfinite().all() for scratch in operands)
        if math.isfinite(probe) != are_finite:
            return "takes finite elements for non-finite ones" if are_finite else "misses a non-finite element"
    return None


def _norm_operands(dtypes: list[torch.dtype], order: float) -> Iterator[list[_Scratch]]:
    """Gives the tensors of each dtype for one trial after another, on the host."""
    generator = torch.Generator().manual_seed(0)
    in_a_tile, in_a_tail, unaligned = (0, 5), (0, -1), (1, -1)

    def filled(dtype: torch.dtype, entries: int | None, scale: float, place: tuple[int, int], odd: float) -> _Scratch:
        """Returns random values of about `scale`, with `odd` at one place: an entry, and an index in it."""
        scratch = _Scratch.of(_layouts()[:entries], dtype)
        scratch.buffer.fill_(100)  # in the gaps, so that a read outside a tensor changes the norm
        for tensor in (tensors := scratch.tensors()):
            tensor.uniform_(0.5, 1.5, generator=generator).mul_(scale)[::3].neg_()
        tensors[place[0]][place[1]] = odd
        return scratch

    # A high order sees little but the largest element, so that is put in each of the loops.
    for place in [in_a_tile, in_a_tail, unaligned][: 3 if order > 2 else 1]:
        yield [filled(dtype, None, 1.0, place, -2.0) for dtype in dtypes]
    zeros = [_Scratch.of(_layouts()[1:2], dtype) for dtype in dtypes]
    for at, dtype in enumerate([] if _IS_BRIEF else dtypes):  # one at a time, or the widest would hide the others
        limits = torch.finfo(dtype)
        cases = [(scale, in_a_tile, scale) for scale in (0.0, limits.tiny / 8, limits.max**0.75, limits.max / 2)]
        cases += [(1.0, place, odd) for place in (in_a_tile, in_a_tail) for odd in (-math.inf, math.nan)]
        for case in cases:
            yield [filled(dtype, 2, *case), *zeros[:at], *zeros[at + 1 :]]
