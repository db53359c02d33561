"""The time around the step, in a fine-tune that has far more modules than trainable numbers."""

import argparse
import copy
import tempfile
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fusestep
from benchmarks import models
from benchmarks.measuring import each_after
from benchmarks.races import OURS, Contender, Rows, checked, fill_with_noise, on_gradients, sample, timed


def around_step(args: argparse.Namespace) -> Rows:
    """LoRA of rank 8 on every linear layer of SmolLM2-135M, after a real backward(), against stock code."""
    torch.manual_seed(0)
    model, loss = models.smollm2_with_lora()
    params = models.trainable(model)

    def on_fresh_gradients(call: Any) -> Contender:
        for index, param in enumerate(params):
            param.grad = fill_with_noise(torch.empty_like(param), index, 1.0)
        return Contender(params, call)

    def backward() -> None:
        model.zero_grad()
        loss().backward()

    races = {
        "`zero_grad(model)`": (_freed, partial(fusestep.zero_grad, model), model.zero_grad),
        "`clip_grad_norm_(model, 1.0)`": (
            on_gradients,
            partial(fusestep.clip_grad_norm_, model, 1.0),
            lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        ),
    }
    for work, (trial, own, stock) in races.items():
        steps = checked({OURS: partial(on_fresh_gradients, own), "stock": partial(on_fresh_gradients, stock)}, trial)
        yield {"work": work, "seconds": timed(steps, args.seconds, partial(each_after, backward))}

    model.zero_grad()
    with tempfile.TemporaryDirectory() as folder:
        steps = checked({label: partial(_trainer, model, folder, label == OURS) for label in (OURS, "stock")}, _trained)
        times = timed(steps, args.seconds, lambda train: train())
    yield {"work": "all that follows `backward()` in the `Trainer`", "seconds": times}


def _freed(contender: Contender) -> Tensor:
    contender.step()
    return torch.tensor([float(all(param.grad is None for param in contender.params))])


def _trained(contender: Contender) -> Tensor:
    before = sample(contender.params)
    contender.step()
    return sample(contender.params) - before


def _trainer(model: nn.Module, folder: str, takes_over: bool) -> Contender:
    """Its step trains a copy of the model twice, and returns the seconds from the last `backward()` to the end."""
    import transformers

    marks: list[float] = []

    class Timed(transformers.Trainer):
        def training_step(self, *args: Any, **kwargs: Any) -> Any:
            loss = super().training_step(*args, **kwargs)
            marks.append(time.perf_counter())
            return loss

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=1, max_steps=2, use_cpu=True, remove_unused_columns=False, **quiet
    )
    model, tokens = copy.deepcopy(model), list(range(models.TOKENS))
    trainer = Timed(
        model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 2, callbacks=[Stopwatch()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if takes_over:
        fusestep.take_over(trainer)

    def train() -> float:
        trainer.train()
        return marks[-1] - marks[-2]

    return Contender(models.trainable(model), train)
