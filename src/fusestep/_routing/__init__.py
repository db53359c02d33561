"""Sends each tensor to the back end that can take it."""

from fusestep._routing.route import Route, route_of, run
from fusestep._routing.tensor_list import TensorList

__all__ = ["Route", "TensorList", "route_of", "run"]
