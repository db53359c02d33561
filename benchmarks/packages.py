"""Every optimizer that timm and pytorch_optimizer have a name for, and which of them take kernels.

`python -m benchmarks.packages` writes the table of docs/any-optimizer.md. The tests run the same steps.
"""

import math
import random
import re
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fusestep
from benchmarks.layouts import filled, markdown
from benchmarks.references import in_training, timm_optimizers
from fusestep._runtime import records

Constructor = Callable[..., torch.optim.Optimizer]

PAGE = Path(__file__).parent.parent / "docs/any-optimizer.md"
PACKAGES = "timm", "pytorch_optimizer"
SHAPES = [(24, 20)] * 80 + [(12, 6, 3, 3)] * 32 + [(20,)] * 80
STEPS = 14  # RAdam changes its rule at the sixth, and Lookahead's period is up to six


@cache
def constructors(package: str) -> dict[str, Constructor]:
    """Returns them by name. Each takes groups and a learning rate."""
    if package == "timm":
        with timm_optimizers() as timm:
            names = timm.list_optimizers(exclude_filters=["bnb*", "fused*"])  # those are other packages' classes
            return {name: partial(of_timm, timm, name) for name in names}
    from pytorch_optimizer.optimizer import OPTIMIZERS

    return {name: partial(_of_pytorch_optimizer, kind) for name, kind in sorted(OPTIMIZERS.items())}


def of_timm(timm: Any, name: str, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
    return timm.create_optimizer_v2(groups, name, lr=lr, weight_decay=0.01)


def _of_pytorch_optimizer(kind: Any, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
    """Some classes need more than that. Those that need a model, a Hessian or a closure raise at some point."""
    needs = {"num_iterations": 1000} if kind.__name__ == "Ranger21" else {}
    for group in groups:
        group["lr"] = lr
        if "Muon" in kind.__name__ or kind.__name__ == "AdaGO":
            group["use_muon"] = all(param.dim() > 1 for param in group["params"])
    return in_training(kind(groups, lr=lr, **needs))


class Run(NamedTuple):
    """What some steps of an optimizer have left."""

    optimizer: Any
    first: torch.Tensor  # all weights before, in float64
    last: torch.Tensor
    steps_on_kernels: int

    @property
    def takes_kernels(self) -> bool:
        """The first step makes the state, and is the class's own."""
        return self.steps_on_kernels >= STEPS - 1


def run(constructor: Constructor, dtype: torch.dtype, is_converted: bool, values: torch.dtype | None = None) -> Run:
    """Takes steps under a scheduler, from weights and gradients that the dtype `values` holds exactly."""
    generator = torch.Generator("cpu").manual_seed(0)

    def drawn(scale: float) -> list[torch.Tensor]:
        sizes = list(map(math.prod, SHAPES))
        numbers = (torch.randn(sum(sizes), generator=generator, device="cpu") * scale).to(values or dtype)
        parts = numbers.to(torch.get_default_device(), dtype).split(sizes)
        return [part.view(shape).clone() for part, shape in zip(parts, SHAPES, strict=True)]

    def weights() -> torch.Tensor:
        return torch.cat([param.detach().cpu().double().flatten() for param in params])

    torch.manual_seed(0)
    random.seed(0)
    params = list(map(torch.nn.Parameter, drawn(0.1)))
    first, heard = weights(), list[records.Record]()
    optimizer = constructor([{"params": params[:-80]}, {"params": params[-80:], "weight_decay": 0.0}], 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step + 1, 4) / 4 * 0.95**step)
    if is_converted:
        fusestep.convert(optimizer)
    records.listeners.append(heard.append)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="timm|pytorch_optimizer|torch")
            for _ in range(STEPS):
                for param, grad in zip(params, drawn(0.03), strict=True):
                    param.grad = grad
                optimizer.step()
                scheduler.step()
    finally:
        records.listeners.remove(heard.append)
    return Run(optimizer, first, weights(), sum(record.on_kernels == len(params) for record in heard))


def listed(package: str) -> list[str]:
    """Returns the names that the manual says take kernels."""
    row = re.search(rf"^\| {package} .*? \| (.*?) \|", PAGE.read_text("utf-8"), re.MULTILINE)
    return row[1].split(", ") if row else []


def _row(package: str) -> list[str]:
    names: dict[bool | None, list[str]] = {True: [], False: [], None: []}
    for name, constructor in constructors(package).items():
        try:
            names[run(constructor, torch.float32, True).takes_kernels].append(name)
        except Exception:  # the tests show that it raises without fusestep too
            names[None].append(name)
    counts = f"{len(names[True])} of {len(constructors(package))}"
    return [f"{package} {metadata.version(package)}: {counts}", *map(", ".join, names.values())]


if __name__ == "__main__":
    heading = ["package", "take kernels", "run their own step", "not tried: they need a model, a closure or more"]
    PAGE.write_text(filled(PAGE, {"names": markdown([heading, *map(_row, PACKAGES)])}), "utf-8")
