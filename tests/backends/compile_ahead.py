"""Drives the public API against a stand-in for a GPU's driver, and prints what Triton compiled, as JSON.

Usage: FUSESTEP_BACKEND=triton python compile_ahead.py TARGET. Launches go through Triton's own binding of arguments,
and stop short of the device.
"""

import json
import math
import sys
from types import SimpleNamespace

import torch
import triton
from support import FLOATS, SGD, TYPICAL, parameters
from triton.backends.compiler import GPUTarget

import fusestep
from fusestep._runtime import device_support


def stand_in(name, compiled):
    def launcher(source, metadata):
        compiled.append((metadata.name, metadata.hash))
        return lambda *arguments: None

    target = GPUTarget("hip", name, 64) if name.startswith("gfx") else GPUTarget("cuda", int(name[3:]), 32)
    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=launcher,
        utils=SimpleNamespace(
            load_binary=lambda *arguments: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        ),
    )


def use_every_family():
    for case in TYPICAL:
        case.ours(parameters(3)).step()
    for dtype in FLOATS:  # with all that a step can add to a rule
        optimizer = SGD.ours(parameters(3, dtype=dtype), max_grad_norm=1, nonfinite="skip")
        optimizer.grad_scale = torch.ones(())
        optimizer.step()
    for precision, dtype in (("full", torch.bfloat16), ("full", torch.float16), ("stochastic", torch.bfloat16)):
        TYPICAL[3].ours(parameters(3, dtype=dtype), precision=precision).step()
    fusestep.foreach(lambda x, scalar: x * scalar.exp() * scalar.log())(parameters(3), 2.0)
    (mixed,) = parameters(3, dtype=torch.bfloat16)
    mixed.grad, mixed.grad_dtype = None, torch.float32
    mixed.grad = torch.ones(3)
    TYPICAL[3].ours([mixed]).step()
    fusestep.clip_grad_value_(parameters(3), 1)
    fusestep.clip_grad_norm_(parameters(3), 1)
    fusestep.zero_grad(parameters(3, dtype=torch.bfloat16), set_to_none=False)
    for order in (1, 3, math.inf):
        fusestep.get_total_norm(parameters(3), order)
    fusestep.get_total_norm([torch.ones(3, dtype=dtype) for dtype in FLOATS])


if __name__ == "__main__":
    found = []
    triton.runtime.driver.set_active(stand_in(sys.argv[1], found))
    device_support.failure_in = lambda *arguments: None  # no check would pass, since no kernel runs
    use_every_family()
    json.dump([(name, triton.runtime.cache.get_cache_manager(key).cache_dir) for name, key in found], sys.stdout)
