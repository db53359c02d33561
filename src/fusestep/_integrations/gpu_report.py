"""What `python -m fusestep` does on a GPU: the contract in brief, and timings beside PyTorch's `fused=True`."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from fusestep import optim
from fusestep._backends.counters import counts
from fusestep._integrations.backward.offloading import offload_gradients
from fusestep._ops.norms import get_norms
from fusestep._runtime import device_support
from fusestep._runtime.options import DEFAULT_OPTIONS

STEPS, BAD_STEP = 4, 1
SHAPES = [(40, 130), (3, 5)]
_LAYER = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,), *[(768,)] * 6]
WORKLOADS: dict[str, list[tuple[int, ...]]] = {
    "6 small tensors": [(128, 64), (128,), (64, 128), (64,), (10, 64), (10,)],
    "GPT-2's 148 tensors": [(50257, 768), (1024, 768), (768,), (768,), *_LAYER * 12],
}


class Case:
    """An optimizer with some arguments. The tolerance is a share of the distance that the weights move."""

    def __init__(
        self,
        name: str,
        dtype: torch.dtype = torch.float32,
        *,
        tolerance: float | None = None,
        is_sparse: bool = False,
        **options: Any,
    ) -> None:
        self.name, self.dtype, self.is_sparse, self.options = name, dtype, is_sparse, options
        self.tolerance = tolerance or max(1e-4, 4 * torch.finfo(dtype).eps)

    def __str__(self) -> str:
        options = [f"{key}={value}" for key, value in self.options.items()]
        return " ".join([self.name, str(self.dtype).removeprefix("torch."), *["sparse"] * self.is_sparse, *options])


# One line for each optimizer or option.
CASES = [
    Case("SGD", momentum=0.9),
    Case("AdamW"),
    Case("AdamW", max_grad_norm=1.0, nonfinite="skip"),
    Case("AdamW", torch.bfloat16, max_grad_norm=1.0),
    Case("AdamW", torch.float16, eps=1e-2),
    Case("AdamW", torch.float64),
    Case("AdamW", torch.bfloat16, precision="full"),
    Case("AdamW", torch.float16, precision="full"),
    Case("AdamW", torch.bfloat16, precision="stochastic"),
    Case("AdamW", state_bits=16, tolerance=0.01),
    Case("AdamW", state_bits=8, tolerance=0.1),
    Case("Adagrad"),
    Case("RMSprop"),
    Case("Lion"),
    Case("Lamb"),
    Case("Lamb", state_bits=8, tolerance=0.1),
    Case("Adafactor"),
    Case("Prodigy", lr=1.0, d0=1e-3),
    Case("AdamWScheduleFree"),
    Case("Muon", tolerance=0.1),  # either side may multiply in bfloat16
    Case("SparseAdam", is_sparse=True),
    Case("RowWiseAdagrad", is_sparse=True),
]


def report(device: torch.device) -> bool:
    """Prints each line as it is known. Returns whether all cases agree, and no kernel has failed its own check."""
    print(f"\n{device}: {_describe(device)}\n{STEPS} steps against float64 on the CPU", flush=True)
    width = max(len(str(case)) for case in CASES)
    results = [_attempt(str(case).ljust(width), _compare, case, device) for case in CASES]
    results.append(_attempt("get_norms".ljust(width), _compare_norms, device))
    print("AdamW beside fused=True; clipped, beside clip_grad_norm_ and fused=True", flush=True)
    results += [_attempt(name, _time, shapes, device) for name, shapes in WORKLOADS.items()]
    name, shapes = list(WORKLOADS.items())[-1]
    print(f"Clipped AdamW on {name}, beside the same without offload; backward() and the step", flush=True)
    results += [
        _attempt(way.ljust(17), _compare_offload, shapes, device, way) for way in ("offload", "offload_gradients")
    ]
    if failure := device_support.first_failure(device):
        print(f"  FAILED: {failure}")
    return all(results) and not failure


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return "Triton's interpreter" if device.type == "cpu" else "no kernels run on this kind of device"
    chip = torch.cuda.get_device_properties(device)
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    tritons = [f"{name} {metadata.version(name)}" for name in metadata.packages_distributions().get("triton", [])]
    return ", ".join([f"{chip.name} ({chip.major}.{chip.minor})", runtime, *(tritons or ["no Triton"])])


def _attempt(title: str, function: Callable[..., tuple[bool, str]], *arguments: Any) -> bool:
    """Prints one line. An error in it does not hide the others."""
    try:
        is_good, text = function(*arguments)
    except torch.OutOfMemoryError:
        is_good, text = True, "left out, for lack of memory"
    except Exception as error:
        is_good, text = False, f"FAILED with {type(error).__name__}: {error}"
    print(f"  {title}  {text}", flush=True)
    return is_good


def _compare(case: Case, device: torch.device) -> tuple[bool, str]:
    """The reference is PyTorch's optimizer, or where it has none, fusestep's without kernels or step options."""
    if case.dtype is torch.float64 and device.type == "mps":
        return True, "left out, as the device has no float64"
    generator = torch.Generator().manual_seed(0)

    def draw(scale: float) -> list[Tensor]:
        return [(torch.randn(shape, generator=generator, device="cpu") * scale).to(case.dtype) for shape in SHAPES]

    starts, options = draw(0.01), {"lr": 0.01} | case.options
    params = [start.to(device, copy=True).requires_grad_() for start in starts]
    twins = [start.to(torch.float64, copy=True).requires_grad_() for start in starts]
    ours = getattr(optim, case.name)(params, **options)
    kind = getattr(torch.optim, case.name, None) or partial(getattr(optim, case.name), foreach=False)
    theirs = kind(twins, **{key: value for key, value in options.items() if key not in DEFAULT_OPTIONS})
    for optimizer in (ours, theirs) if hasattr(ours, "train") else ():
        optimizer.train()
    back_ends: set[str] = set()
    for step in range(STEPS):
        is_bad = step == BAD_STEP and ours.nonfinite == "skip"
        for param, twin, grad in zip(params, twins, draw(math.inf if is_bad else 1 + step), strict=True):
            given = _in_random_rows(grad, generator) if case.is_sparse else grad
            param.grad, twin.grad = given.to(device), given.to(torch.float64, copy=True)
        back_ends |= _back_ends_of(ours.step)
        if ours.step_skipped != is_bad:
            return False, f"DIFFERS: step {step} was {'not ' * is_bad}skipped"
        if not is_bad:
            if ours.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(twins, ours.max_grad_norm)
            theirs.step()
    # Each tensor is judged by itself, or the large one would hide the small one.
    shares = [
        (param.detach().cpu().double() - twin.detach()).norm() / (twin.detach() - start).norm()
        for param, twin, start in zip(params, twins, starts, strict=True)
    ]
    agrees, text = verdict(float(torch.stack(shares).max()), case.tolerance)
    return agrees, f"{text}  by {', '.join(sorted(back_ends))}"


def _back_ends_of(step: Callable[[], Any]) -> set[str]:
    """Takes a step, and returns what has measured or updated tensors in it."""
    before = dict(counts)
    step()
    return {name.removesuffix(" norm") for name, count in counts.items() if count > before.get(name, 0)}


def _in_random_rows(values: Tensor, generator: torch.Generator) -> Tensor:
    """Returns a gradient as an embedding's is: its rows are out of order, some come twice, and some never."""
    rows = torch.randint(len(values), (1, len(values)), generator=generator, device="cpu")
    return torch.sparse_coo_tensor(rows, values, values.shape, device="cpu", check_invariants=True)


def _compare_norms(device: torch.device) -> tuple[bool, str]:
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator, device="cpu") for shape in SHAPES]
    expected = torch.stack([tensor.double().norm() for tensor in tensors])
    found = get_norms([tensor.to(device) for tensor in tensors]).cpu()
    return verdict(float((found / expected - 1).abs().max()), 1e-6)


def verdict(difference: float, tolerance: float) -> tuple[bool, str]:
    """Returns whether a difference is within a tolerance, and that in words."""
    agrees = difference < tolerance
    return agrees, f"{'agrees' if agrees else 'DIFFERS'} ({difference:.0e})"


def _time(shapes: list[tuple[int, ...]], device: torch.device) -> tuple[bool, str]:
    params = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.full_like(param, 0.1)
    # Adam's state suits both, and sharing it saves a gigabyte.
    theirs, ours = torch.optim.AdamW(params, fused=True), optim.AdamW(params, fused=True)
    theirs.step()
    ours.state.update(theirs.state)

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        theirs.step()

    plain = _in_turns(ours.step, theirs.step, device)
    ours.max_grad_norm = 1.0
    return True, f"{plain}; clipped {_in_turns(ours.step, clip_and_step, device)}"


def _compare_offload(shapes: list[tuple[int, ...]], device: torch.device, way: str) -> tuple[bool, str]:
    """Each gradient depends on the last step's weights, so a copy that comes too early or too late shows."""

    def trained(offload: bool) -> tuple[list[Tensor], float]:
        params = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
        optimizer = optim.AdamW(params, 0.1, (0.0, 0.99), max_grad_norm=1.0, offload=offload)
        for step in range(STEPS):
            if step == STEPS // 2:  # the first ones compile, and pin memory
                began = now(device)
            for _ in range(2):
                with offload_gradients(optimizer) if offload and way == "offload_gradients" else nullcontext():
                    torch.stack([(param - step % 2).square().sum() for param in params]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [param.detach() - 1 for param in params], (now(device) - began) / (STEPS - STEPS // 2)

    (expected, peer), (found, seconds) = trained(False), trained(True)
    shares = [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(found, expected, strict=True)]
    agrees, text = verdict(float(torch.stack(shares).max()), 1e-4)
    return agrees, f"{text}  {seconds * 1e3:.0f} ms for two batches, against {peer * 1e3:.0f} ms"


def _in_turns(ours: Callable[[], Any], theirs: Callable[[], Any], device: torch.device) -> str:
    """Times bursts of calls, as a training loop does not wait for each step either."""
    rounds, burst = (2, 1) if device.type == "cpu" else (8, 10)  # the first round compiles
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for series, call in zip(times, (ours, theirs), strict=True):
            began = now(device)
            for _ in range(burst):
                call()
            series.append((now(device) - began) / burst)
    seconds, peer = (statistics.median(series[1:]) for series in times)
    return f"{seconds * 1e6:.0f} us, {peer / seconds:.2f}x as fast"


def now(device: torch.device) -> float:
    """Returns the time once the device is idle."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
