"""The models that are trained, with random weights. Each function returns a model, and its loss on a random batch."""

from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from examples.gpt import GPT
from examples.train_recommender import Recommender, Tables, clicks

Task = tuple[nn.Module, Callable[[], Tensor]]

GPT2: dict[str, Any] = {}  # changes to the configuration of GPT-2, for tests
SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
TOKENS = 16  # in a batch of those two. The time after backward() does not depend on it
RECOMMENDER = 26, 100_000, 32  # its tables, and their rows and width


def trainable(model: nn.Module) -> list[Tensor]:
    return [param for param in model.parameters() if param.requires_grad]


def policy() -> Task:
    model = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
    return model, lambda: nn.functional.mse_loss(model(torch.randn(64, 17)), torch.randn(64, 6))


def small_gpt(**sizes: int) -> Task:
    model = GPT(64, **sizes)
    return model, lambda: model(torch.randint(256, (8, 65)))


def narrow_gpt() -> Task:
    return small_gpt(width=32, depth=12)


def gpt2() -> Task:
    import transformers

    return _predicting_text(transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT2)))


def gpt2_with_lora() -> Task:
    return _predicting_text(_with_lora(gpt2()[0], fan_in_fan_out=True))


def smollm2_with_lora() -> Task:
    import transformers

    return _predicting_text(_with_lora(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2))))


def _with_lora(model: nn.Module, **options: Any) -> nn.Module:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", **options))


def _predicting_text(model: Any) -> Task:
    def loss() -> Tensor:
        tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
        return model(tokens, labels=tokens).loss

    return model, loss


def words() -> Task:
    """An embedding with dense gradients. A word's frequency is the inverse of its rank, as in text."""
    model = nn.Sequential(nn.EmbeddingBag(50_000, 64), nn.Linear(64, 1))
    return model, lambda: model((50_000 ** torch.rand(32, 16)).long() - 1).square().mean()


def recommender(batch: int = 512, tables: Callable[..., nn.Module] = Tables) -> Task:
    count, rows, width = RECOMMENDER
    model = Recommender(tables(count, rows, width), count * width)
    batches = cycle(list(islice(clicks(count, rows, batch), 32)))

    def loss() -> Tensor:
        ids, labels = next(batches)
        return nn.functional.binary_cross_entropy_with_logits(model(ids), labels)

    return model, loss
