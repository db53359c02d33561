"""Tables about all of training, in which gradients are fresh from `backward()`."""

import argparse
import copy
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fusestep
from benchmarks.contenders import optimizer, params_of
from benchmarks.measuring import Call, Rows, against_ours, cells_against_first, in_rounds
from benchmarks.probes import seconds
from benchmarks.steps import LR, is_right
from benchmarks.workloads import NAMES, among
from examples.gpt import GPT

Task = tuple[nn.Module, Callable[[], Tensor]]  # a model, and its loss on a batch
SIDES = {
    "ours": (fusestep.optim, {"max_grad_norm": 1.0}),
    "default": (torch.optim, {}),
    "fused": (torch.optim, {"fused": True}),
}


def mlp() -> Task:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
    inputs, labels = torch.randn(64, 784), torch.randint(10, (64,))
    return model, lambda: nn.functional.cross_entropy(model(inputs), labels, label_smoothing=0.1)


def gpt() -> Task:
    model, text = GPT(64), torch.randint(256, (8, 65))
    return model, lambda: model(text)


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.low_rank = nn.Sequential(nn.Linear(frozen.in_features, 8, False), nn.Linear(8, frozen.out_features, False))

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.low_rank(x)


def lora() -> Task:
    model, text = GPT(64, width=256, depth=12).requires_grad_(False), torch.randint(256, (2, 65))
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Adapted(child))
    return model, lambda: model(text)


def embedding() -> Task:
    model = nn.Sequential(nn.EmbeddingBag(250_000, 64), nn.Linear(64, 1))
    return model, lambda: model(torch.randint(250_000, (256, 16))).square().mean()


def words() -> Task:
    """A word's frequency is the inverse of its rank, as in text."""
    model = nn.Sequential(nn.EmbeddingBag(50_000, 64), nn.Linear(64, 1))
    return model, lambda: model((50_000 ** torch.rand(32, 16)).long() - 1).square().mean()


def iteration(args: argparse.Namespace) -> Rows:
    """Forward, backward, clip, AdamW and zero, against PyTorch's defaults and its fused=True."""
    yield ["model", "fusestep", "default", "fused"]
    for task in (mlp, gpt, lora, embedding):
        calls = {label: _iteration(task, optim, **options)[1] for label, (optim, options) in SIDES.items()}
        yield [task.__name__, *against_ours(calls, args.seconds * 2)]


def late(args: argparse.Namespace) -> Rows:
    """The same iterations on an embedding with rare rows, early in training and once their state has decayed."""
    yield ["after steps", "denormal", "fusestep", "default", "fused"]
    sides = {label: _iteration(words, optim, **options) for label, (optim, options) in SIDES.items()}
    for steps in (10, 3000):
        ours, train = _iteration(words, fusestep.optim, **SIDES["ours"][1])
        for _ in range(steps):
            train()
        means = ours.state[params_of(ours)[0]]["exp_avg"].abs()
        share = ((means > 0) & (means < torch.finfo().tiny)).float().mean()
        for opt, _ in sides.values():
            opt.load_state_dict(opt.state_dict() | {"state": copy.deepcopy(ours.state_dict()["state"])})
        calls = {label: call for label, (_, call) in sides.items()}
        yield [f"{steps:,}", f"{share:.0%}", *against_ours(calls, args.seconds)]


def _iteration(task: Callable[[], Task], optim: Any, **options: Any) -> tuple[torch.optim.Optimizer, Call]:
    torch.manual_seed(0)
    model, loss = task()
    params = [param for param in model.parameters() if param.requires_grad]
    opt = optim.AdamW(params, lr=1e-5, **options)

    def call() -> None:
        loss().backward()
        _finish(opt, params)

    return opt, call


def _clip_and_step(opt: torch.optim.Optimizer, params: list[Tensor]) -> None:
    if not isinstance(opt, fusestep.optim.Base):
        nn.utils.clip_grad_norm_(params, 1.0)
    opt.step()


def _finish(opt: torch.optim.Optimizer, params: list[Tensor]) -> None:
    _clip_and_step(opt, params)
    opt.zero_grad()


def after_backward(args: argparse.Namespace) -> Rows:
    """Clip, AdamW and zero on gradients that are fresh from backward(), which is not timed."""
    yield ["workload", "fusestep", "default", "fused"]
    for workload in among(args, "policy", "narrow", *NAMES):
        optimizers = [
            optimizer(optim, "AdamW", workload, args.dtype, lr=LR, **options) for optim, options in SIDES.values()
        ]
        for opt in optimizers:
            if not is_right(opt, partial(_clip_and_step, opt, params_of(opt)), "AdamW", clips=True):
                raise AssertionError(f"{opt} is wrong on {workload}")
            opt.zero_grad()
        turns = {opt: partial(_seconds_after_backward, opt) for opt in optimizers}
        yield [workload, *cells_against_first(in_rounds(turns, args.seconds))]


def _seconds_after_backward(opt: torch.optim.Optimizer) -> float:
    params = params_of(opt)
    torch.stack([param.square().sum() for param in params]).sum().backward()
    return seconds(partial(_finish, opt, params))


def whole_runs(args: argparse.Namespace) -> Rows:
    """The examples' whole training runs, against the stock run of each."""
    yield ["example", "gain"]
    for script, options in {"train_ppo.py": [], "finetune_distilgpt2.py": ["--steps", "10", "--rounds", "4"]}.items():
        command = [sys.executable, Path(__file__).parent.parent / "examples" / script, *options]
        output = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
        yield [" ".join([script, *options]), re.findall(r"(\S+)x as fast", output)[-1] + "×"]
