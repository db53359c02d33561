"""For optimizers that other people's code constructs. No framework is imported here: one that is in use is loaded."""

from fusestep._integrations.converting import convert
from fusestep._integrations.patching import patch
from fusestep._integrations.trainers import take_over

__all__ = ["convert", "patch", "take_over"]
