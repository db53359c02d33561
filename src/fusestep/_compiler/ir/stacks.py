"""What a `MatrixCall` means for real tensors: it finds their matrices, and replaces those with its results."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusestep._compiler.ir.graph import MatrixCall, MatrixView

_LARGEST_THIN_SIDE = 64


def split_error(view: MatrixView, shape: torch.Size) -> str | None:
    """Returns why a tensor of this shape does not hold such matrices, or None."""
    sides = (shape[0], shape[1:].numel()) if view.flatten else shape[-2:]
    if sides[view.transposed] % view.splits == 0:
        return None
    name = "columns" if view.transposed else "rows"
    return f"its {sides[view.transposed]} {name} cannot be cut into splits={view.splits} equal matrices"


def call_in_place(call: MatrixCall, stacks: Sequence[Tensor], inputs: int, most: int | None = None) -> None:
    """Calls the function on the first `inputs` stacks, and writes its results over the first stacks.

    Each stack has a first dimension more than the parameter. With `most`, the function gets about so many elements of
    each at a time.
    """
    if error := split_error(call.view, stacks[0].shape[1:]):
        raise ValueError(error)
    if not stacks[0].numel():
        return
    wholes = [stack.flatten(2) if call.view.flatten else stack.flatten(0, -3) for stack in stacks]
    wholes = [whole.mT for whole in wholes] if call.view.transposed else wholes
    count, rows, columns = wholes[0].shape
    length = max(most // (rows * columns), 1) if most else count
    for start in range(0, count, length):
        parts = [whole[start : start + length] for whole in wholes] if length < count else wholes
        _replace(call, parts, inputs)
    for stack, whole in zip(stacks[: call.outputs], wholes, strict=False):
        if whole.untyped_storage() is not stack.untyped_storage():  # its strides allowed no view
            stack.copy_((whole.mT if call.view.transposed else whole).reshape(stack.shape))


def _replace(call: MatrixCall, wholes: list[Tensor], inputs: int) -> None:
    count, rows, columns = wholes[0].shape
    shape = (count * call.view.splits, rows // call.view.splits, columns)
    given = [whole.reshape(shape) for whole in wholes[:inputs]]
    results = _checked(call.function(*given, *call.arguments), call.outputs, shape)
    # A result may be a view of a stack that is about to be overwritten.
    memory = [whole.untyped_storage() for whole in wholes]
    results = [result.clone() if result.untyped_storage() in memory else result for result in results]
    for whole, result in zip(wholes, results, strict=False):
        whole.copy_(result.reshape(whole.shape))


def _checked(returned: Any, outputs: int, shape: tuple[int, ...]) -> list[Tensor]:
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(results) != outputs:
        raise ValueError(f"the function of map_matrices has outputs={outputs}, but gave {len(results)}")
    for result in results:
        if not (isinstance(result, Tensor) and result.shape == shape):
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"the function of map_matrices must return its stack's shape {shape}, but gave {found}")
    return results


def is_thin(stack: Tensor) -> bool:
    """Returns whether a CPU multiplies these matrices faster in float32 than in bfloat16, which has more overhead."""
    return stack.is_cpu and min(stack.shape[1:]) <= _LARGEST_THIN_SIDE


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Returns whether a device multiplies bfloat16 matrices in hardware. An unknown one is taken to."""
    if device.type == "cpu":
        features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        return torch.backends.mkldnn.is_available() and any(map(features.get, ("avx512_bf16", "amx_bf16", "bf16")))
    if device.type == "cuda" and not torch.version.hip:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return True
