"""Loads the two libraries, and declares the functions that they have for Python."""

import ctypes
from ctypes import c_bool, c_int, c_int64, c_size_t, c_uint64, c_void_p

from simulator import build

DRIVER = build.driver()
_libraries = ctypes.CDLL(DRIVER, ctypes.RTLD_GLOBAL), ctypes.CDLL(build.backend())


def _function(name, result, *parameters):
    library = next(library for library in _libraries if hasattr(library, f"sim_{name}"))
    function = ctypes.CFUNCTYPE(result, *parameters)((f"sim_{name}", library))
    return lambda *arguments: function(*arguments)  # Dynamo hashes the functions of torch.cuda


# Counts since the start
launches = _function("launches", c_int64)  # of the kernels that have run
waits = _function("waits", c_int64)  # of the host: those that torch.cuda.set_sync_debug_mode reports

# Pinned memory. torch.cuda.memory_allocated and its kin count a device's.
pinned_bytes = _function("pinned_bytes", c_int64)
peak_pinned_bytes = _function("peak_pinned_bytes", c_int64)
reset_pinned_peak = _function("reset_pinned_peak", None)

# How kernels run
seed_order = _function("seed_order", None, c_uint64)  # of blocks and warps
run_last_blocks_only = _function("run_last_blocks_only", None, c_int)  # 0 for all

# For cuda.py and nccl.py
current_device = _function("current_device", c_int)
current_stream = _function("current_stream", c_int64, c_int)
advance = _function("advance", None, c_int)
submit_nothing = _function("submit_nothing", None)
are_waits_errors = _function("are_waits_errors", c_bool)
make_waits_errors = _function("make_waits_errors", None, c_bool)
is_capturing = _function("is_capturing", c_bool)
begin_capture = _function("begin_capture", c_void_p)
end_capture = _function("end_capture", None, c_void_p)
replay = _function("replay", None, c_void_p)
destroy_graph = _function("destroy_graph", None, c_void_p)
next_seed = _function("next_seed", c_uint64)
set_next_seed = _function("set_next_seed", None, c_uint64)
resize_storage = _function("resize_storage", None, c_void_p, c_size_t)
