"""`Value`, and the compiler's functions of one, as a type checker should see them in a rule.

A rule's value passes for a tensor in `torch.where`, comes back from there as one, and takes numbers where a tensor
does not. Only `Any` accepts all of that. Tracing names any operation that a rule cannot use.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

__all__ = ["Value", "map_matrices", "sum_over_tensors"]

if TYPE_CHECKING:
    Value: TypeAlias = Any

    def map_matrices(
        function: Callable[..., Any],
        value: Value,
        *arguments: Any,
        outputs: int = 1,
        flatten: bool = True,
        splits: int = 1,
        transposed: bool = False,
    ) -> Value: ...

    def sum_over_tensors(value: Value) -> Value: ...

else:
    from fusestep._compiler.frontend.matrices import map_matrices
    from fusestep._compiler.frontend.values import Value, sum_over_tensors
