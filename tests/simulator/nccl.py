"""Makes `init_process_group("nccl")` work on simulated devices, and refuse what NCCL refuses.

The group has a back end for `cuda` only, so PyTorch itself refuses CPU tensors. Gloo moves the bytes, during the call.
The results reach the device later, on the current stream or, for an asynchronous call, on a stream of the group's own.
"""

import warnings
from functools import cache, partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from simulator import cuda, native

DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}

# Each writes its first argument.
COLLECTIVES = ["allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_", "barrier"]
COLLECTIVES += ["allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_", "alltoall_base_"]
COLLECTIVES += ["reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"]

_library = torch.library.Library("c10d", "IMPL")


class _MakesGloo(type):
    def __call__(cls, store, rank, size, options):
        return dist.ProcessGroupGloo(store, rank, size, options._timeout)

    def __instancecheck__(cls, backend):
        return isinstance(backend, dist.ProcessGroupGloo)


class ProcessGroupNCCL(metaclass=_MakesGloo):
    Options = SimpleNamespace


@cache
def stream_of(group_name, device):
    return cuda.Stream(device)


def check(tensor):
    if not (tensor.is_cuda and torch.ops.aten.is_non_overlapping_and_dense(tensor)):
        raise ValueError("Tensors must be CUDA and contiguous")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")


def on_the_host(group):
    """Returns a group that gives CPU tensors to the same Gloo."""
    twin = dist.ProcessGroup(group.get_group_store(), group.rank(), group.size())
    gloo = group._get_backend(torch.device("cuda"))
    twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return twin


def run(operation, *given):
    """Runs one of c10d's operations on copies on the host, and submits the copies back."""
    parameters = operation._schema.arguments
    named = {p.name: p.default_value for p in parameters} | dict(zip((p.name for p in parameters), given, strict=False))
    group, written = dist.ProcessGroup.unbox(named["process_group"]), tree_leaves(given[0])
    tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
    for tensor in tensors:
        check(tensor)
    device = tensors[0].device
    stream = caller = cuda.current_stream(device)
    if named.get("async_op", True):
        (stream := stream_of(group.group_name, device)).wait_stream(caller)
    with torch.cuda.stream(stream), torch.no_grad():
        twins = tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", non_blocking=True), named)
        native.advance(device.index)
        twins["process_group"] = on_the_host(group).boxed()
        result = operation(*twins.values())
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        for tensor, twin in zip(written, tree_leaves(twins[parameters[0].name]), strict=True):
            tensor.data.copy_(twin, non_blocking=True)
        for tensor in tensors:
            tensor.record_stream(stream)
        future = torch.futures.Future(devices=[device])
        future.set_result(written)
    work = _create_work_from_future(future).boxed()
    return (given[0], work) if isinstance(result, tuple) else work


def install() -> None:
    distributed_c10d.ProcessGroupNCCL, distributed_c10d._NCCL_AVAILABLE = ProcessGroupNCCL, True
    distributed_c10d.default_pg_nccl_timeout = distributed_c10d.default_pg_timeout
    torch.cuda.nccl.version = lambda: (2, 0, 0)  # for the log of a failed call
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in COLLECTIVES:
            _library.impl(name, partial(run, getattr(torch.ops.c10d, name).default), "CUDA", allow_override=True)
