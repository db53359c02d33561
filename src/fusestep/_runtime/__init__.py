"""Sends each tensor to the back end that can take it."""

from fusestep._runtime.kernels import has_gpu_kernels, survey
from fusestep._runtime.route import prepare, route_of, run, run_kernels
from fusestep._runtime.tensor_list import TensorList

__all__ = ["TensorList", "has_gpu_kernels", "prepare", "route_of", "run", "run_kernels", "survey"]
