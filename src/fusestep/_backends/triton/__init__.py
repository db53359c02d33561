"""The GPU back end: Triton kernels that find their tensors in a table on the device. Nothing here waits for it."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep._backends.precision import working_dtype
from fusestep._backends.triton import jit, map_kernel, norm_kernel
from fusestep._backends.triton.table import BLOCK, KINDS, upload
from fusestep._compiler import Graph, Tracer
from fusestep._native import Batch, Number, Path, Table, devices, norm_dtype, real_dtypes
from fusestep._torch_internals import untransformed


class Measurement(NamedTuple):
    """0-dim tensors that the kernels will fill."""

    norm: Tensor  # in float64
    probe: Tensor  # finite exactly if all elements are
    rounded: Tensor  # the norm in float32, unless an element is wider


@untransformed
def run(table: Table, gpu: int, shared: tuple[Number, ...]) -> None:
    """Applies each batch's graph to the table's rows on one GPU."""
    device = devices.device_at(gpu)
    with jit.selected(device):
        launches, _copies = _plan(table, gpu, shared)
        jit.run(launches, device)


@untransformed
def prepare(table: Table, gpu: int, shared: tuple[Number, ...]) -> None:
    """Loads the kernels that `run` would launch."""
    device = devices.device_at(gpu)
    with jit.selected(device):
        jit.prepare(_plan(table, gpu, shared)[0], device)


def _plan(table: Table, gpu: int, shared: tuple[Number, ...]) -> tuple[list[jit.Launch], object]:
    """The launches, and copies of numbers that must live until they have started."""
    device, located = devices.device_at(gpu), {}

    def locate(number: Tensor) -> tuple[int, int]:
        if id(number) not in located:
            located[id(number)] = number.to(device, working_dtype([number.dtype])).resolve_neg()
        return KINDS[located[id(number)].dtype], located[id(number)].data_ptr()

    groups, numbers = table.pack(gpu, BLOCK, shared, locate)
    numbers_there, launches = upload(numbers, device), []
    for graph, formats, (words, rows, blocks) in groups:
        scalar_stage, element_stage = _map_kernels(graph, formats)
        words_there, stride = upload(words, device), len(words) // 8 // rows
        bridge = torch.empty(rows * max(len(graph.bridge), 1), dtype=torch.float64, device=device)
        programs = -(-rows // map_kernel.ROWS_A_PROGRAM)
        launches.append(jit.Launch(scalar_stage, programs, (words_there, rows, stride, numbers_there, bridge)))
        launches.append(jit.Launch(element_stage, blocks, (words_there, rows, stride, blocks, bridge)))
    return launches, located


@untransformed
def norm(table: Table, gpu: int, column: int, order: float) -> Measurement:
    """The norm, of a positive order, of one GPU's part of a column."""
    device, formats = devices.device_at(gpu), table.formats(column)
    first, second = _norm_kernels(order, formats)
    with jit.selected(device):
        words, rows, blocks = table.pack_column(gpu, BLOCK, column)
        parts = torch.empty(2 * blocks, dtype=torch.float64, device=device)
        dtypes = torch.float64, torch.float64, norm_dtype(formats)
        result = Measurement(*(torch.empty((), dtype=dtype, device=device) for dtype in dtypes))
        arguments = upload(words, device), rows, len(words) // 8 // rows, blocks, parts
        jit.run([jit.Launch(first, blocks, arguments), jit.Launch(second, 1, (parts, blocks, *result))], device)
    return result


@untransformed
def try_out(gpu: int) -> None:
    """Raises whatever keeps Triton from the device: it may lack a C compiler, say, or not know the chip."""
    tracer = Tracer()
    graph = tracer.graph([tracer.column()], {0: 0.0})
    scratch = torch.empty(1, dtype=torch.float32, device=devices.device_at(gpu))
    run(Table([Batch(graph, (), [[scratch]], Path.KERNEL)], devices.ALL, None), gpu, ())


@cache
def _map_kernels(graph: Graph, formats: int) -> tuple[jit.Kernel, jit.Kernel]:
    dtypes = real_dtypes(formats, graph.elements)
    return jit.load(map_kernel.scalar_stage(graph), one_warp=True), jit.load(map_kernel.element_stage(graph, dtypes))


@cache
def _norm_kernels(order: float, formats: int) -> tuple[jit.Kernel, jit.Kernel]:
    dtypes = {real_dtypes(format_, 1)[0] for format_ in range(formats.bit_length()) if formats >> format_ & 1}
    return jit.load(norm_kernel.parts(order, dtypes)), jit.load(norm_kernel.total(order, dtypes))
