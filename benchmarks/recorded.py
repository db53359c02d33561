"""Tables about other packages' optimizers, whose own step is recorded."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fusestep
from benchmarks import packages
from benchmarks.contenders import on_shapes, parameters, stepping
from benchmarks.measuring import seconds_of
from benchmarks.races import FACTORS, MISSING, OURS, ROUNDED, Contender, Rows, checked, timed
from benchmarks.references import timm_optimizers
from benchmarks.workloads import WORKLOADS, Shapes, among, mlp, transformer_layers
from fusestep._integrations.recorded import Recorded, reason_of

CHOSEN: dict[str, list[str]] = {}  # names in place of all that the manual lists
COMPILED = "lion", "adabelief", "lamb"
TRANSFORMER = transformer_layers(384, 1)
_RESNET_20 = [(16, 3), *[(16, 16)] * 6, (32, 16), *[(32, 32)] * 5, (64, 32), *[(64, 64)] * 5]
WITH_PRODUCTS = {
    "lora": WORKLOADS["lora"],
    "ResNet-20": [shape for sides in _RESNET_20 for shape in ((*sides, 3, 3), sides[:1], sides[:1])] + mlp(64, 10),
}
RATE, SETTLING = 1e-4, 8  # by so many steps, every rule has shown its usual forms


def recorded(args: argparse.Namespace) -> Rows:
    """Each recorded name of timm and pytorch_optimizer, against the faster of its own loop and foreach paths."""
    names = CHOSEN or {package: packages.listed(package) for package in packages.PACKAGES}
    every = [(package, name) for package, listed in names.items() for name in listed]
    for workload in among(args, "lora", "resnet50", "mlp"):
        is_whole = workload == "lora" or args.workloads
        for package, name in every if is_whole else [pair for pair in every[::3] if "muon" not in pair[1]]:
            kind = partial(_made, packages.constructors(package)[name])
            if row := _race(kind, WORKLOADS[workload], args.seconds / 5):
                yield {"optimizer": f"{package}'s {name}", "workload": workload} | row


def _made(constructor: packages.Constructor, params: list[torch.Tensor], **flags: bool) -> Any:
    optimizer = constructor([{"params": params}], RATE)
    for group in optimizer.param_groups:
        group.update(flags)
    return optimizer


def _race(kind: Callable[..., Any], shapes: Shapes, seconds: float) -> dict[str, Any] | None:
    """Returns None for a class that fusestep has a rule for. `make test-packages` compares the results."""
    ours = kind(parameters(shapes))
    converting = seconds_of(partial(fusestep.convert, ours))
    if not isinstance(ours, Recorded):
        return None
    first = [seconds_of(ours.step) for _ in range(SETTLING)]
    usual = statistics.median(first)
    paths = {"loop": False, "foreach": True} if "foreach" in ours.defaults else {"own": None}
    peers = {label: kind(parameters(shapes), foreach=flag) for label, flag in paths.items()}
    for peer in peers.values():
        peer.step()
        _catch_up(peer)
    row = {"seconds": timed({OURS: ours.step} | {label: peer.step for label, peer in peers.items()}, seconds)}
    return row | {"adopting": converting + sum(first) - SETTLING * usual, "on kernels": reason_of(ours) is None}


def _catch_up(optimizer: Any) -> None:
    """Sets its step counts as if it had settled too, which on a large model would take longer than the race."""
    for holder in (*optimizer.param_groups, *optimizer.state.values()):
        if isinstance(holder, dict) and "step" in holder:
            holder["step"] += SETTLING - 1


def _converted(kind: Callable[..., Any], params: list[torch.Tensor]) -> Any:
    return fusestep.convert(kind(params))


def _compiled(kind: Callable[..., Any], params: list[torch.Tensor]) -> Contender:
    return Contender(params, torch.compile(kind(params).step))


def recorded_compiled(args: argparse.Namespace) -> Rows:
    """Three of timm's, against their own step and torch.compile, with what each takes before it is fast."""
    with timm_optimizers() as timm:  # which Dynamo imports by name
        for name in COMPILED:
            yield {"optimizer": name} | _race_compiled(
                partial(_made, partial(packages.of_timm, timm, name)), args.seconds
            )


def _race_compiled(kind: Callable[..., Any], seconds: float) -> dict[str, Any]:
    torch.compiler.reset()
    waits: dict[str, float] = {}
    builders = {
        OURS: stepping(partial(_converted, kind)),
        "loop": stepping(partial(kind, foreach=False)),
        "foreach": stepping(partial(kind, foreach=True)),
        "torch.compile": partial(_compiled, kind),
    }
    steps = checked(on_shapes(TRANSFORMER, {x: partial(_timing, build, waits, x) for x, build in builders.items()}))
    for step in (step for step in steps.values() if callable(step) for _ in range(SETTLING - len(FACTORS))):
        step()
    waited = {"adopting": waits[OURS], "compiling": waits.get("torch.compile", MISSING)}
    return {"seconds": timed(steps, seconds)} | waited


def _timing(build: Any, waits: dict[str, float], label: str, params: list[torch.Tensor]) -> Contender:
    """Builds a contender that adds the time of its first steps to `waits`."""
    step, left = build(params).step, SETTLING

    def counted() -> None:
        nonlocal left
        if (left := left - 1) < 0:
            step()
        else:
            waits[label] = waits.get(label, 0.0) + seconds_of(step)

    return Contender(params, counted)


def recorded_products(args: argparse.Namespace) -> Rows:
    """timm's Muon, whose Newton-Schulz iteration is recorded too, against its own step."""
    kind = partial(_made, packages.constructors("timm")["muon"])
    for workload, shapes in WITH_PRODUCTS.items():
        makers = on_shapes(shapes, {OURS: stepping(partial(_converted, kind)), "timm": stepping(kind)})
        times = timed(checked(makers, tolerance=ROUNDED), args.seconds)
        yield {"optimizer": "timm's Muon", "workload": workload, "seconds": times}
