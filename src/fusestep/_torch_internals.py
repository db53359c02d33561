"""Every use of PyTorch's private API."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import torch
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Step = TypeVar("_Step", bound=Callable[..., Any])

_optimizer_module = import_module("torch.optim.optimizer")
_global_pre_hooks = _optimizer_module._global_optimizer_pre_hooks
_global_post_hooks = _optimizer_module._global_optimizer_post_hooks
_dispatch_mode, _PROXY = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.PROXY
_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback

increment_versions: Callable[[list[torch.Tensor]], None] = torch._C._increment_version
is_transformed: Callable[[torch.Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
without_subclass_handlers: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
flattened: Callable[[Any], list[Any]] = import_module("torch.utils._pytree").tree_leaves


def is_recording() -> bool:
    """Whether a tracer or forward-mode autograd is following operations. A kernel would go unseen."""
    return forward_ad._current_level >= 0 or _dispatch_mode(_PROXY) is not None


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_pre_hooks
        or _global_post_hooks
    )


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or _global_pre_hooks)


def note_step_for_schedulers(optimizer: Optimizer) -> None:
    """Or they warn that they were stepped before it."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def hooked_on_demand(step: _Step) -> _Step:
    """Enters PyTorch's wrapper for hooks and profiling only when needed: it costs as much as a small step."""
    hooked = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # PyTorch wraps a subclass's own `step` and marks it True. The hooks have then run already.
        if (has_step_hooks(self) or is_profiling()) and getattr(type(self).step, "hooked", None) is not True:
            return hooked(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper.hooked = "on demand"  # type: ignore[attr-defined]
    return cast(_Step, wrapper)


def unwrapped_step(optimizer: Optimizer) -> Any:
    """The function that `optimizer.step` calls, seen through a scheduler's wrapper, which only notes the call."""
    own = vars(optimizer).get("step", type(optimizer).step)
    if getattr(own, "__self__", None) is optimizer:  # put back by code that had replaced it for a while
        return own.__func__
    # `functools.wraps` copies the mark to a wrapper around that one, so look exactly one level down.
    return own.__wrapped__ if hasattr(own, "_wrapped_by_lr_sched") and hasattr(own, "__wrapped__") else own


def renew_step_wrapper(optimizer: Optimizer) -> None:
    """After a change of class, since a scheduler's wrapper keeps the function that the class had before."""
    old, reference = vars(optimizer).pop("step", None), weakref.ref(optimizer)
    if hasattr(old, "_wrapped_by_lr_sched"):
        function = type(optimizer).step

        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            owner = cast(Optimizer, reference())
            note_step_for_schedulers(owner)
            return function(owner, *args, **kwargs)

        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        vars(optimizer)["step"] = step


def has_own_step(kind: type[Optimizer], base: type[Optimizer]) -> bool:
    """PyTorch gives a subclass a wrapper for hooks if the base has none yet. That one does not count."""

    def bare(step: Any) -> Any:
        return step.__wrapped__ if step.__code__ is _HOOKS_CODE else step

    return bare(kind.step) is not bare(base.step) or kind._init_group is not base._init_group  # type: ignore[attr-defined]


_HOOKS_CODE = Optimizer.profile_hook_step(lambda: None).__code__


def loss_scale(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """None until the scaler has scaled a loss."""
    return scaler._scale


def scalar_factors(loss: torch.Tensor, depth: int = 6) -> list[torch.Tensor]:
    """The 0-dim tensors by which a loss was multiplied in its last few operations."""
    factors = []
    nodes: list[Any] = [loss.grad_fn]
    for _ in range(depth):
        nodes = [node for node in nodes if node is not None and node.name().startswith(_SCALAR_NODES)]
        for node in nodes:
            saved = getattr(node, "_raw_saved_other", None) if node.name() == "MulBackward0" else None
            # A hook would unpack a copy, or start a recomputation.
            factor = node._saved_other if saved is not None and saved.unpack_hook is None else None
            if factor is not None and factor.dim() == 0 and factor.dtype is torch.float32 and not factor.requires_grad:
                factors.append(factor)
        nodes = [following for node in nodes for following, _ in node.next_functions]
    return factors


_SCALAR_NODES = ("Mul", "Div", "Add", "Sub", "Neg", "Sum", "Mean", "ToCopy")


def scaler_record(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> dict[str, Any]:
    """This iteration's `stage` and `found_inf_per_device`, which `scaler.update()` reads."""
    return scaler._per_optimizer_states[id(optimizer)]


def is_called_on_overflow(optimizer: Optimizer) -> bool:
    """Whether PyTorch's scaler leaves skipping to the optimizer, as it does for `fused=True`."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def leave_overflows_to(optimizer: Optimizer) -> None:
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]


def uncompiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keeps `torch.compile` out of a function. Outside compiled code, Dynamo is neither entered nor imported."""
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_dynamo_compiling() or _frame_callback():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def untransformed(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Inside `torch.func`'s transforms, even a new tensor would be a wrapper with no memory."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with torch._C._DisableFuncTorch():
            return function(*args, **kwargs)

    return wrapper


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def shares_storage(tensor: torch.Tensor) -> bool:
    """Whether another tensor holds any of the same storage."""
    holders = 2  # the tensor, and the object for its storage
    return tensor.layout is torch.strided and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > holders


def is_immutable_zero(tensor: torch.Tensor) -> bool:
    """Autograd has zero tensors without memory, which cannot be written."""
    return tensor._is_zerotensor()


def has_no_values(tensor: torch.Tensor) -> bool:
    """Meta and fake tensors have shapes only."""
    return tensor.is_meta or (type(tensor) is not torch.Tensor and is_fake(tensor))


def foreach_operation(name: str) -> Callable[..., Any]:
    return cast(Callable[..., Any], getattr(torch, f"_foreach_{name}"))


def stored_indices(sparse: torch.Tensor) -> torch.Tensor:
    return sparse._indices()


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """The values of a sparse tensor, in place, whether or not its indices repeat."""
    return sparse._values() if sparse.is_sparse else sparse.values()


layout_of: Callable[[torch.Tensor], tuple[Any, tuple[Any, ...]]] = attrgetter("_spec.mesh", "_spec.placements")
local_of: Callable[[torch.Tensor], torch.Tensor] = attrgetter("_local_tensor")  # `to_local()` costs microseconds


def is_flattened_by_fsdp(param: torch.Tensor) -> bool:
    """The older FSDP's shards look like plain parameters."""
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


@functools.cache
def sharding_placements() -> tuple[type, ...]:
    """Those under which each rank of a mesh's dimension holds another part."""
    module = import_module("torch.distributed.tensor.placement_types")
    return module.Shard, module._StridedShard


def library() -> ctypes.CDLL:
    """A handle that finds PyTorch's stable C functions."""
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)


class TensorLayout(NamedTuple):
    """Where C finds a tensor's handle and its dispatch keys, and which keys it may meet.

    The keys tell in one word whether memory holds the tensor's values as they are. Asking through Python
    costs more than the rest of a small tensor's step.
    """

    handle_offset: int  # in the Python object
    keys_offset: int  # in the C++ object that the handle points to
    counter_offset: int  # there too: the pointer to its counter of versions
    version_offset: int  # in that counter
    host_keys: int  # of plain CPU tensors
    gpu_keys: int  # of plain CUDA tensors, which ROCm's are too
    visible_keys: int  # of all tensors whose address and extent mean something


def tensor_layout() -> TensorLayout:
    """Finds the offsets by looking for known values in sample tensors. Raises LookupError if it cannot."""
    with torch.inference_mode(False):
        plain = torch.empty(2, dtype=torch.complex64, device="cpu")
        samples = [plain, plain.conj(), plain.conj().imag, torch.nn.Parameter(plain)]
    keys = [_raw(torch._C._dispatch_keys(sample)) for sample in samples]
    if len(set(keys[:3])) != 3:
        raise LookupError("dispatch keys do not show lazy conjugation and negation")
    implementations = [sample._cdata for sample in samples]
    gpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    for name in ("AutogradCUDA", "AutocastCUDA", "ADInplaceOrView"):
        gpu = gpu.add(getattr(torch._C.DispatchKey, name))
    counter_offset, version_offset = _version_offsets()
    return TensorLayout(
        handle_offset=_offset_of(implementations, [id(sample) for sample in samples], limit=48),
        keys_offset=_offset_of(keys, implementations, limit=192),
        counter_offset=counter_offset,
        version_offset=version_offset,
        host_keys=keys[0],
        gpu_keys=_raw(gpu),
        visible_keys=keys[0] | keys[1] | keys[2] | _raw(gpu),
    )


def _version_offsets() -> tuple[int, int]:
    """The counter is the one thing that a tensor shares with its `detach()`, and not with its `data`."""
    with torch.inference_mode(False):
        tensor = torch.empty(2, device="cpu")
        views = tensor, tensor.detach(), tensor.detach(), tensor.data, tensor.data
    words = [(ctypes.c_uint64 * 16).from_address(view._cdata) for view in views]
    places = [at for at, (a, b, c, d, e) in enumerate(zip(*words, strict=True)) if a == b == c and len({a, d, e}) == 3]
    if len(places) != 1:
        raise LookupError("a tensor's counter of versions is not where it was expected")
    counter = (ctypes.c_uint32 * 6).from_address(words[0][places[0]])
    increment_versions([tensor] * 37)
    before = list(counter)
    increment_versions([tensor])
    found = [at for at, pair in enumerate(zip(before, counter, strict=True)) if pair == (37, 38)]
    if len(found) != 1 or tensor._version != 38:
        raise LookupError("a tensor's version is not where it was expected")
    return 8 * places[0], 4 * found[0]


def _raw(keys: Any) -> int:
    return int(keys.raw_repr())


def _offset_of(words: Sequence[int], objects: Sequence[int], limit: int) -> int:
    for offset in range(0, limit, 8):
        if [ctypes.c_uint64.from_address(address + offset).value for address in objects] == words:
            return offset
    raise LookupError("a tensor's fields are not where they were expected")
