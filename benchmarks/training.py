"""Tables about real models, whose gradients are fresh from `backward()`."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fusestep
from benchmarks import embeddings, models
from benchmarks.contenders import (
    Kind,
    bitsandbytes_optimizer,
    clip_of,
    deepspeed_adamw,
    in_turn,
    muon_peers,
    ours,
    state_bytes,
    theirs,
    torchao_optimizer,
)
from benchmarks.measuring import Call, each_after
from benchmarks.models import Task, trainable
from benchmarks.races import EXACT, OURS, ROUNDED, Contender, Rows, checked, on_noise, timed

ALL = "AdamW", "SGD", "AdamW, 8-bit", "Adafactor", "Muon"
MODELS: dict[str, tuple[Callable[[], Task], tuple[str, ...]]] = {
    "policy network": (models.policy, ALL),
    "narrow GPT": (models.narrow_gpt, ("AdamW",)),
    "LoRA on GPT-2": (models.gpt2_with_lora, ALL),
    "GPT-2": (models.gpt2, ALL),
}
ITERATED = {
    "policy network": models.policy,
    "the demo's GPT": models.small_gpt,
    "LoRA on GPT-2": models.gpt2_with_lora,
}
STEPS_BEFORE = 10, 3000

# Compiling takes a minute or more for a hundred tensors, once for clipping and once for the step.
MOST_IN_COMPILED_CLIP = 16
NOT_COMPILED = ("narrow GPT",)

Finish = Callable[[list[Tensor]], Call]  # takes parameters, and returns all that follows backward()


def after_backward(args: argparse.Namespace) -> Rows:
    """Clipping, the step and zero_grad, timed between real backward passes."""
    for label, (task, names) in MODELS.items():
        torch.manual_seed(0)
        model, loss = task()
        for name in names:
            if name in (args.optimizers or names):
                yield {"model": label, "optimizer": name} | _race(
                    name, model, loss, label not in NOT_COMPILED, args.seconds
                )
    if not args.optimizers:
        yield embeddings.after_sparse_backward(args.seconds)


def _race(name: str, model: nn.Module, loss: Callable[[], Tensor], compiles: bool, seconds: float) -> dict[str, Any]:
    """All contenders train the one model, and each starts its trial from the same weights."""
    torch.compiler.reset()
    params = trainable(model)
    start = [param.detach().clone() for param in params]

    def restore() -> None:
        for param, weights in zip(params, start, strict=True):
            param.detach().copy_(weights)

    def make(finish: Finish) -> Contender:
        restore()
        return Contender(params, finish(params))

    optimizer, peers = _contenders(name, model)
    if not compiles:
        peers["torch.compile"] = None
    finishes = {OURS: lambda params: in_turn(optimizer.step, optimizer.zero_grad)} | peers
    makers = {label: finish and partial(make, finish) for label, finish in finishes.items()}
    steps = checked(makers, tolerance=ROUNDED if name in ("AdamW, 8-bit", "Muon") else EXACT)
    steps.pop("reference", None)
    model.zero_grad()
    times = timed(steps, 2 * seconds, partial(each_after, lambda: loss().backward()))
    restore()
    return {"seconds": times, "bytes a parameter": 8 + state_bytes(optimizer)}


def _contenders(name: str, model: nn.Module) -> tuple[torch.optim.Optimizer, dict[str, Finish | None]]:
    """Returns fusestep's optimizer, and its peers. One called "reference" is for the check alone."""
    params = trainable(model)
    if name == "Muon":
        split = fusestep.optim.MuonAdamW(model).param_groups  # which has the frozen parameters too
        hidden = {param for group in split if group["use_muon"] for param in group["params"]}
        groups = [{"params": [p for p in params if (p in hidden) is flag], "use_muon": flag} for flag in (True, False)]
        optimizer = fusestep.optim.MuonAdamW(groups, max_grad_norm=1.0)
        peers = muon_peers([param.shape for param in params if param in hidden])
        return optimizer, {label: kind and partial(_with_adamw, kind, hidden) for label, kind in peers.items()}
    if name == "AdamW, 8-bit":
        kinds = {"reference": theirs("AdamW", fused=True)}
        kinds |= {"bitsandbytes": partial(bitsandbytes_optimizer, "AdamW8bit")}
        kinds |= {"torchao": partial(torchao_optimizer, "AdamW8bit")}
        optimizer = ours("AdamW", state_bits=8, max_grad_norm=1.0)(params)
        return optimizer, {label: partial(_stock, kind) for label, kind in kinds.items()}
    peers = {"default": partial(_stock, theirs(name))}
    if name == "Adafactor":
        peers["foreach"] = partial(_stock, theirs(name, foreach=True))
    else:
        peers |= {"fused": partial(_stock, theirs(name, fused=True)), "torch.compile": partial(_compiled, theirs(name))}
    if name == "AdamW":
        peers["DeepSpeed"] = partial(_stock, deepspeed_adamw)
    return ours(name, max_grad_norm=1.0)(params), peers


def _stock(kind: Kind, params: list[Tensor]) -> Call:
    optimizer = kind(params)
    return in_turn(clip_of(params), optimizer.step, optimizer.zero_grad)


def _compiled(kind: Kind, params: list[Tensor]) -> Call:
    optimizer = kind(params)
    if len(params) > MOST_IN_COMPILED_CLIP:
        return in_turn(clip_of(params), torch.compile(optimizer.step), optimizer.zero_grad)

    @torch.compile
    def clip_and_step() -> None:
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return in_turn(clip_and_step, optimizer.zero_grad)


def _with_adamw(muon: Kind, hidden: set[Tensor], params: list[Tensor]) -> Call:
    optimizers = [muon([param for param in params if param in hidden])]
    if rest := [param for param in params if param not in hidden]:
        optimizers.append(torch.optim.AdamW(rest, fused=True))
    return in_turn(clip_of(params), *(call for each in optimizers for call in (each.step, each.zero_grad)))


def iteration(args: argparse.Namespace) -> Rows:
    """Forward, backward, clipping, AdamW and zero_grad."""
    for label, task in ITERATED.items():
        yield {"model": label, "seconds": timed(_iterations(task)[0], 4 * args.seconds)}


def late(args: argparse.Namespace) -> Rows:
    """The same iterations on an embedding with rare rows, early in training and once their state has decayed."""
    for count in STEPS_BEFORE:
        steps, optimizers = _iterations(models.words)
        for optimizer in optimizers.values():
            optimizer.state.clear()  # of the trial, in which every row had a gradient
        for _ in range(count):
            steps[OURS]()
        state = optimizers.pop(OURS).state_dict()["state"]
        for optimizer in optimizers.values():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(state)})
        means = state[0]["exp_avg"].abs()
        share = ((means > 0) & (means < torch.finfo().tiny)).float().mean().item()
        yield {"after steps": f"{count:,}", "denormal": share, "seconds": timed(steps, args.seconds)}


def _iterations(task: Callable[[], Task]) -> tuple[dict[str, Call | str], dict[str, torch.optim.Optimizer]]:
    """Returns each contender's whole iteration, on a model of its own, and its optimizer."""
    optimizers, losses = {}, {}

    def make(label: str, kind: Kind) -> Contender:
        torch.manual_seed(0)
        model, losses[label] = task()
        params = trainable(model)
        optimizer = optimizers[label] = kind(params)
        clipping = [] if label == OURS else [clip_of(params)]
        return Contender(params, in_turn(*clipping, optimizer.step, optimizer.zero_grad))

    kinds = {OURS: ours("AdamW", max_grad_norm=1.0), "default": theirs("AdamW"), "fused": theirs("AdamW", fused=True)}
    steps = checked({label: partial(make, label, kind) for label, kind in kinds.items()}, on_noise)
    for label, step in steps.items():
        if callable(step):
            steps[label] = in_turn(lambda loss=losses[label]: loss().backward(), step)
    return steps, optimizers
