"""Fills in the parts of `torch.cuda` that a CPU build lacks. Most are `torch.accelerator`'s, under another name."""

import contextlib
import weakref
from types import SimpleNamespace

import torch
from torch import accelerator

from simulator import native


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", index_of(device)), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        event.wait(self)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream=None):
        super().record(stream or current_stream())

    def wait(self, stream=None):
        super().wait(stream or current_stream())


class CUDAGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not current_stream().stream_id:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self._handle = native.begin_capture()
        weakref.finalize(self, native.destroy_graph, self._handle)

    def capture_end(self):
        native.end_capture(self._handle)

    def replay(self):
        native.replay(self._handle)


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    with torch.cuda.stream(stream or Stream()):
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()


def index_of(device) -> int:
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    return native.current_device() if index is None or index < 0 else index


def stream_at(index, stream_id):
    return Stream(stream_id=stream_id, device_index=index, device_type=int(torch._C._autograd.DeviceType.CUDA))


def current_stream(device=None):
    return stream_at(index := index_of(device), native.current_stream(index))


def synchronize(device=None):
    accelerator.synchronize(index_of(device))


def exchange_device(index):
    before = native.current_device()
    accelerator.set_device_index(index)
    return before if index >= 0 else -1


def manual_seed(seed):
    native.set_next_seed(int(seed) * 0x9E3779B1 % 2**63)  # spread out, since each operation takes the next


def with_index(function):
    return lambda device=None: function(index_of(device))


def install(capability: tuple[int, int]) -> None:
    major, minor = capability
    properties = SimpleNamespace(
        name=f"simulated sm_{major}{minor}", major=major, minor=minor, total_memory=16 << 30, multi_processor_count=1
    )
    # Dynamo wants each of these to be a function of its own.
    replacements = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_lazy_init": lambda: None,
        "device_count": lambda: 2,
        "get_device_properties": lambda device=None: properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "current_device": native.current_device,
        "set_device": with_index(accelerator.set_device_index),
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": lambda index: exchange_device(index),
        "Stream": Stream,
        "Event": Event,
        "current_stream": current_stream,
        "default_stream": with_index(lambda index: stream_at(index, 0)),
        "set_stream": lambda stream: stream and accelerator.set_stream(stream),
        "synchronize": synchronize,
        "_sleep": lambda cycles: native.submit_nothing(),
        "get_sync_debug_mode": lambda: 2 * native.are_waits_errors(),
        "set_sync_debug_mode": lambda mode: native.make_waits_errors(mode in (2, "error")),
        "CUDAGraph": CUDAGraph,
        "graph": graph,
        "is_current_stream_capturing": native.is_capturing,
        "manual_seed": manual_seed,
        "manual_seed_all": lambda seed: manual_seed(seed),
        "get_rng_state": lambda device=None: torch.tensor(native.next_seed(), device="cpu"),
        "set_rng_state": lambda state, device=None: native.set_next_seed(int(state)),
        "empty_cache": lambda: None,
    }
    for name in ("memory_stats", "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"):
        replacements[name] = with_index(getattr(accelerator, name))
    vars(torch.cuda).update(replacements)
    vars(torch.cuda.random).update({name: replacements[name] for name in ("get_rng_state", "set_rng_state")})
    torch._C._cuda_getCurrentRawStream = native.current_stream
    install_storages()


def install_storages() -> None:
    """`torch.load` and `copy.deepcopy` make storages on a device, and FSDP resizes them."""
    base = torch._C.StorageBase

    def new(cls, *args, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *args, device=device, **options)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(storage, size):
        if not storage.is_cuda:
            return base.resize_(storage, size)
        native.resize_storage(storage._cdata, size)
        return storage

    torch.UntypedStorage.__new__ = staticmethod(new)
    torch.UntypedStorage.resize_ = resize_
