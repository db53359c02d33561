"""Sends each tensor to the back end that can take it."""

from fusestep._routing.route import route_of, run, should_stay_on_device
from fusestep._routing.tensor_list import TensorList

__all__ = ["TensorList", "route_of", "run", "should_stay_on_device"]
