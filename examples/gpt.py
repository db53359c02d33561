"""A small GPT that predicts the next byte, and text to train it on."""

from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

BYTE_VALUES = 256
CONTEXT, BATCH = 64, 8
TEXT = "\n".join(topics.values()).encode()  # Python's help on the language, which needs no download


def batches(text: bytes, steps: Iterable[int]) -> Iterator[Tensor]:
    """Random windows of the text, for each step."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
    return (windows[torch.randint(len(windows), (BATCH,))].long() for _ in steps)


class Float32Products(TorchFunctionMode):
    """Multiplies bfloat16 matrices in float32 and rounds the result, as hardware does. Most CPUs lack that hardware."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (functional.linear, functional.scaled_dot_product_attention):
            return function(*args, **kwargs or {})
        return function(*(tensor.float() for tensor in args), **kwargs or {}).to(args[0].dtype)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_queries_keys_values = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_attention = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        projected = self.to_queries_keys_values(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*projected, is_causal=True)
        x = x + self.from_attention(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    def __init__(self, context: int, width: int = 128, depth: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES))
        for table in (self.embedding.weight, self.positions):
            nn.init.normal_(table, std=0.1)

    def forward(self, text: Tensor) -> Tensor:
        """The loss on a batch of `context + 1` bytes a row."""
        logits = self.head(self.blocks(self.embedding(text[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())
