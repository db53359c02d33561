"""The shapes of the parameters that are timed."""

import argparse
from itertools import pairwise

Shapes = list[tuple[int, ...]]


def mlp(*widths: int) -> Shapes:
    layers = pairwise(widths)
    return [shape for inputs, outputs in layers for shape in ((outputs, inputs), (outputs,))]


def resnet50() -> Shapes:
    def normalised(outputs: int, inputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, channels = normalised(64, 3, 7), 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        narrow, wide = 64 << stage, 256 << stage
        for _ in range(depth):
            shapes += normalised(narrow, channels, 1) + normalised(narrow, narrow, 3) + normalised(wide, narrow, 1)
            if channels != wide:
                shapes += normalised(wide, channels, 1)
            channels = wide
    return shapes + mlp(channels, 1000)


def transformer_layers(width: int, depth: int) -> Shapes:
    def linear(inputs: int, outputs: int) -> Shapes:
        return [(inputs, outputs), (outputs,)]

    norm: Shapes = [(width,), (width,)]
    attention = norm + linear(width, 3 * width) + linear(width, width)
    feed_forward = norm + linear(width, 4 * width) + linear(4 * width, width)
    return (attention + feed_forward) * depth


WORKLOADS: dict[str, Shapes] = {
    "mlp": mlp(784, 128, 64, 10),
    "1000x256": [(256,)] * 1000,
    "1200x16": [(16,)] * 1200,
    "lora": [(8, 768), (768, 8)] * 144,
    "resnet50": resnet50(),
    "gpt2": [(50257, 768), (1024, 768), *transformer_layers(768, 12), (768,), (768,)],
    "policy": mlp(17, 64, 64, 6),
}


def among(args: argparse.Namespace, *usual: str) -> list[str]:
    """Returns the workloads that were asked for, or else those that a table usually has."""
    return args.workloads or list(usual)
