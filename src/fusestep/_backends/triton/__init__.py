"""The GPU back end: Triton kernels that find their tensors in a table on the device. Nothing here waits for it."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from fusestep._backends.counters import counts
from fusestep._backends.dtypes import NORM_DTYPES, working_dtype
from fusestep._backends.triton import jit, norm_kernel, sweep_kernels
from fusestep._backends.triton.table import BLOCK, KINDS, upload
from fusestep._compiler.ir import CACHE_SIZE, Domain, Graph
from fusestep._compiler.passes.scaling import needs_scaling, with_passes
from fusestep._compiler.schedule import Sweep
from fusestep._native import DTYPES, Number, Plan, devices, real_dtypes
from fusestep._torch_internals.modes import untransformed


@untransformed
def prepare(
    plan: Plan, gpu: int, passes: int, shared: tuple[Number, ...], admit: Callable[[Graph, bytes], bool]
) -> Callable[[], None]:
    """Uploads one GPU's tables and loads its kernels. Returns the function that launches them.

    `admit(graph, dtype codes)` is asked about each kernel first. One that it refuses is left out.
    """
    device = devices.device_at(gpu)
    locate = scalar_locator(device)
    with jit.selected(device):
        tables, scalars = plan.pack(gpu, BLOCK, shared, locate)
        tables = [table for table in tables if admit(*table[:2])]
        launches = []
        for graph, codes, table in tables:
            launches += launches_of(
                Sweep(Domain.ELEMENT, with_passes(graph, passes), ()), codes, table, scalars, device
            )
    return partial(_launch, plan, gpu, launches, sum(entries for _, _, (_, entries, _) in tables), locate)


def launches_of(
    sweep: Sweep,
    codes: bytes,
    table: tuple[bytes, int, int],
    scalars: bytes,
    device: torch.device,
    ndim: int = 0,
    more: tuple[Tensor, ...] = (),
) -> list[jit.Launch]:
    """Uploads what `Plan.pack` gave, and loads a sweep's kernels. `more` has the further arguments of a schedule's."""
    (words, entries, blocks), (prologue, *others) = table, _sweep_kernels(sweep, codes, ndim)
    uniforms = torch.empty(entries * max(len(sweep.graph.uniforms), 1), dtype=torch.float64, device=device)
    tables = upload(words, device), entries, len(words) // 8 // entries, blocks, upload(scalars, device)
    arguments = *tables, uniforms, *more
    launches = [jit.Launch(prologue, -(-entries // sweep_kernels.ENTRIES_A_PROGRAM), arguments)]
    launches += [jit.Launch(kernel, blocks, arguments) for kernel in others]
    jit.prepare(launches, device)
    return launches


def scalar_locator(device: torch.device) -> Callable[[Tensor], tuple[int, int]]:
    """Returns the function that gives a scalar tensor's two words. It keeps the copies that it makes on the device."""
    copies: dict[int, Tensor] = {}

    def locate(scalar: Tensor) -> tuple[int, int]:
        if id(scalar) not in copies:
            copies[id(scalar)] = scalar.to(device, working_dtype([scalar.dtype])).resolve_neg()
        return KINDS[copies[id(scalar)].dtype], copies[id(scalar)].data_ptr()

    return locate


@untransformed
def _launch(plan: Plan, gpu: int, launches: list[jit.Launch], entries: int, _kept_alive: object) -> None:
    device = devices.device_at(gpu)
    plan.mark_written(gpu)
    with jit.selected(device):
        jit.run(launches, device)
    counts["gpu kernel"] += entries


@untransformed
def norm(plan: Plan, gpu: int, order: float) -> tuple[Tensor, Tensor, Tensor]:
    """Starts the norm, of a positive order, of one GPU's gradients. Returns the 0-dim tensors that it will fill."""
    device = devices.device_at(gpu)
    first, second, has_probe = _norm_kernels(order, plan.gradient_dtypes, jit.has_fast_float64(device))
    with jit.selected(device):
        words, entries, blocks = plan.pack_gradients(gpu, BLOCK)
        parts = torch.empty(2 * blocks, dtype=torch.float64, device=device)
        total = torch.empty((), dtype=torch.float64, device=device)
        rounded = torch.empty((), dtype=NORM_DTYPES[plan.gradient_dtypes], device=device)
        probe = torch.empty((), dtype=torch.float64, device=device) if has_probe else total
        result = total, probe, rounded
        arguments = upload(words, device), entries, len(words) // 8 // entries, blocks, parts
        jit.run([jit.Launch(first, blocks, arguments), jit.Launch(second, 1, (parts, blocks, *result))], device)
    counts["gpu kernel norm"] += entries
    return result


def probe(gpu: int) -> str | None:
    """Launches the smallest of kernels. Returns what is wrong with the result, or None."""
    device = devices.device_at(gpu)
    kernel = jit.load("def fusestep_probe(word):\n    tl.store(word, tl.load(word) + 1)\n", one_warp=True)
    word = torch.tensor(6, device=device)
    with jit.selected(device):
        jit.run([jit.Launch(kernel, 1, (word,))], device)
    return None if word.item() == 7 else "launches kernels that do not do what they say"


@lru_cache(CACHE_SIZE)
def _sweep_kernels(sweep: Sweep, codes: bytes, ndim: int) -> list[jit.Kernel]:
    prologue = jit.load(sweep_kernels.prologue(sweep, ndim), one_warp=True)
    return [prologue, *map(jit.load, sweep_kernels.element_loops(sweep, real_dtypes(codes), ndim))]


@lru_cache(CACHE_SIZE)
def _norm_kernels(order: float, codes: int, has_fast_float64: bool) -> tuple[jit.Kernel, jit.Kernel, bool]:
    """Returns the two kernels, and whether the probe is another number than the norm."""
    dtypes = {dtype.to_real() for code, dtype in DTYPES.items() if codes >> code & 1}
    first, second = norm_kernel.parts(order, dtypes, has_fast_float64), norm_kernel.total(order, dtypes)
    return jit.load(first), jit.load(second), needs_scaling(order, dtypes)
