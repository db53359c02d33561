"""The time around the step, in a fine-tune that has far more modules than trainable numbers."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import fusestep
from benchmarks.measuring import Rows, cells_against_first, in_rounds
from benchmarks.probes import seconds

# The architecture of SmolLM2-135M. Its weights make no difference here, so they are random.
SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
TOKENS = 16


def around_step(args: argparse.Namespace) -> Rows:
    """LoRA of rank 8 on every linear layer of SmolLM2-135M, after a real backward(), against stock code."""
    import peft
    import transformers

    torch.manual_seed(0)
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2))
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    tokens = torch.randint(SMOLLM2["vocab_size"], (1, TOKENS))

    def after_backward(call: Callable[[], object]) -> float:
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        return seconds(call)

    yield ["work", "fusestep", "stock"]
    calls = {
        "`zero_grad(model)`": (partial(fusestep.zero_grad, model), model.zero_grad),
        "`clip_grad_norm_(model, 1.0)`": (
            partial(fusestep.clip_grad_norm_, model, 1.0),
            lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        ),
    }
    for work, pair in calls.items():
        timers = {side: partial(after_backward, call) for side, call in enumerate(pair)}
        yield [work, *cells_against_first(in_rounds(timers, args.seconds))]
    with tempfile.TemporaryDirectory() as folder:
        timers = {takes_over: _trainer_timer(model, tokens[0].tolist(), folder, takes_over) for takes_over in (1, 0)}
        yield ["all that follows `backward()` in the `Trainer`", *cells_against_first(in_rounds(timers, args.seconds))]


def _trainer_timer(model: nn.Module, tokens: list[int], folder: str, takes_over: int) -> Callable[[], float]:
    """Each turn trains for two steps, and times the second from the end of `backward()` to the end of the step."""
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
        folder, per_device_train_batch_size=1, max_steps=2, use_cpu=True, **quiet
    )
    trainer = Timed(
        model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 2, callbacks=[Stopwatch()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if takes_over:
        fusestep.take_over(trainer)

    def turn() -> float:
        trainer.train()
        return marks[-1] - marks[-2]

    return turn
