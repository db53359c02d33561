"""What each of PyTorch's functions does to symbols. `_foreach_`, in-place and `out=` forms follow from these.

Importing a module enters its operations in the table.
"""

from fusestep._compiler.frontend.recording.operations import arithmetic, reductions, views
from fusestep._compiler.frontend.recording.operations.factories import FACTORIES
from fusestep._compiler.frontend.recording.operations.table import (
    ELEMENTWISE,
    OPERATIONS,
    Operand,
    TapeFloat,
    TapeInt,
    expression_of,
)

__all__ = [
    "ELEMENTWISE",
    "FACTORIES",
    "OPERATIONS",
    "Operand",
    "TapeFloat",
    "TapeInt",
    "arithmetic",
    "expression_of",
    "reductions",
    "views",
]
