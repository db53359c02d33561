"""Tables about all of training, in which gradients are fresh from `backward()`."""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fusestep
from benchmarks.measuring import Call, Rows, against_ours
from examples.gpt import GPT

Task = tuple[nn.Module, Callable[[], Tensor]]  # a model, and its loss on a batch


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


def iteration(args: argparse.Namespace) -> Rows:
    """Forward, backward, clip, AdamW and zero, against PyTorch's defaults and its fused=True."""
    yield ["model", "fusestep", "default", "fused"]
    for task in (mlp, gpt, lora, embedding):
        calls = {"ours": _iteration(task, fusestep.optim, max_grad_norm=1.0)}
        calls |= {"default": _iteration(task, torch.optim), "fused": _iteration(task, torch.optim, fused=True)}
        yield [task.__name__, *against_ours(calls, args.seconds * 2)]


def _iteration(task: Callable[[], Task], optim: Any, **options: Any) -> Call:
    torch.manual_seed(0)
    model, loss = task()
    params = [param for param in model.parameters() if param.requires_grad]
    opt = optim.AdamW(params, lr=1e-5, **options)

    def call() -> None:
        loss().backward()
        if optim is torch.optim:
            nn.utils.clip_grad_norm_(params, 1.0)
        opt.step()
        opt.zero_grad()

    return call


def whole_runs(args: argparse.Namespace) -> Rows:
    """The examples' whole training runs, against the stock run of each."""
    yield ["example", "gain"]
    for script, options in {"train_ppo.py": [], "finetune_distilgpt2.py": ["--steps", "10", "--rounds", "4"]}.items():
        command = [sys.executable, Path(__file__).parent.parent / "examples" / script, *options]
        output = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
        yield [" ".join([script, *options]), re.findall(r"(\S+)x as fast", output)[-1] + "×"]
