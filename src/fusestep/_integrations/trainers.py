"""One line for each framework that builds the optimizer and clips by itself."""

from typing import TypeVar

import torch

from fusestep._compiler.passes.precision import Precision
from fusestep._compiler.passes.state_bits import StateBits
from fusestep._integrations import hugging_face, lightning
from fusestep._integrations.foreign import in_lightning, is_instance
from fusestep._runtime.options import Nonfinite, differing_options

_Owner = TypeVar("_Owner")


def take_over(
    owner: _Owner,
    *,
    nonfinite: Nonfinite = "propagate",
    precision: Precision = None,
    state_bits: StateBits = None,
    lazy: bool = False,
    offload: bool = False,
) -> _Owner:
    """Hands a framework's optimizers and its gradient clipping to fusestep, and returns `owner`.

    The framework still chooses the optimizer, its groups and its hyperparameters, and the norm to clip to. What
    fusestep cannot take is left as it is, with one warning, unless one of these options would then be ignored.

    Args:
        owner: a Hugging Face `Trainer`, an `Accelerator`, or a `LightningModule`.
        nonfinite: what a NaN or infinite gradient does: "propagate", "skip" or "raise".
        precision: how 16-bit parameters and their state are stored: "auto", "full" or "stochastic". None leaves the
            optimizer's own, which for one of PyTorch's loses small updates.
        state_bits: keeps the optimizer's state in 16 or 8 bits.
        lazy: a sparse gradient moves only its own rows.
        offload: keeps the state of a GPU's parameters on the host. `fusestep.optim.Base` describes all five in full.
    """
    options = differing_options(
        {"nonfinite": nonfinite, "precision": precision, "state_bits": state_bits, "lazy": lazy, "offload": offload}
    )
    if is_instance(owner, "transformers.trainer.Trainer"):
        hugging_face.take_over_trainer(owner, options)
    elif is_instance(owner, "accelerate.accelerator.Accelerator"):
        hugging_face.take_over_accelerator(owner, options)
    elif is_instance(owner, *in_lightning("LightningModule")):
        lightning.take_over(owner, options)
    else:
        raise TypeError(
            f"owner must be a transformers Trainer, an Accelerator or a LightningModule, but is "
            f"{torch.typename(owner)}. For an optimizer, use fusestep.convert"
        )
    return owner
