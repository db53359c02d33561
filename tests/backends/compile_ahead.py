"""Drives the public API against a stand-in for a GPU's driver, and prints what Triton compiled, as JSON.

Usage: FUSESTEP_BACKEND=triton python compile_ahead.py TARGET [norms | brief]
"""

import json
import math
import sys

import torch
from support import ADAMW, FLOATS, SGD, TYPICAL, parameters

import fusestep
from benchmarks.stand_in import install_driver


def use_every_family(is_brief):
    for case in [ADAMW] if is_brief else TYPICAL:
        case.ours(parameters(3)).step()
    for dtype in FLOATS:  # with all that a step can add to a rule
        optimizer = SGD.ours(parameters(3, dtype=dtype), max_grad_norm=1, nonfinite="skip")
        optimizer.grad_scale = torch.ones(())
        optimizer.step()
    for precision, dtype in (("full", torch.bfloat16), ("full", torch.float16), ("stochastic", torch.bfloat16)):
        ADAMW.ours(parameters(3, dtype=dtype), precision=precision).step()
    small = ADAMW.ours(parameters(4096, dtype=torch.bfloat16), state_bits=8, nonfinite="skip")
    small.step()
    ADAMW.ours(parameters(4096), amsgrad=True, state_bits=8).step()  # three grids to choose
    fusestep.foreach(lambda x, scalar: x * scalar.exp() * scalar.log() * (scalar % 2))(parameters(3), 2.0)
    fusestep.optim.Adafactor(parameters((2, 3, 4)), nonfinite="skip").step()
    fusestep.optim.Lars(parameters(4096), momentum=0.9, always_adapt=True, state_bits=8).step()
    fusestep.get_norms(parameters(3), 3)
    (mixed,) = parameters(3, dtype=torch.bfloat16)
    mixed.grad, mixed.grad_dtype = None, torch.float32
    mixed.grad = torch.ones(3)
    ADAMW.ours([mixed]).step()
    fusestep.clip_grad_value_(parameters(3), 1)
    fusestep.clip_grad_norm_(parameters(3), 1)
    fusestep.zero_grad(parameters(3, dtype=torch.bfloat16), set_to_none=False)
    for order in (1, 3, math.inf):
        fusestep.get_total_norm(parameters(3), order)
    fusestep.get_total_norm([torch.ones(3, dtype=dtype) for dtype in FLOATS])


def use_norms():
    for order, dtype in ((2, torch.float32), (2, torch.bfloat16), (1, torch.float32), (math.inf, torch.float32)):
        fusestep.get_total_norm(torch.ones(3, dtype=dtype), order)


if __name__ == "__main__":
    found = install_driver(sys.argv[1])
    use_norms() if sys.argv[2:] == ["norms"] else use_every_family(sys.argv[2:] == ["brief"])
    json.dump([(stem.name, str(stem.parent)) for stem in found], sys.stdout)
