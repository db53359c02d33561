"""The arithmetic that a rule may use, traced into a small graph."""

from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.frontend.values import Value, sign_of
from fusestep._compiler.ir.graph import Graph, Node

__all__ = ["Graph", "Node", "Tracer", "Value", "sign_of"]
