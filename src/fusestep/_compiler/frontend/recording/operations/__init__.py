"""What each of PyTorch's functions does to symbols. `_foreach_`, in-place and `out=` forms follow from these.

Importing a module enters its operations in the table.
"""

from fusestep._compiler.frontend.recording.operations import arithmetic, factories, reductions, views

__all__ = ["arithmetic", "factories", "reductions", "views"]
