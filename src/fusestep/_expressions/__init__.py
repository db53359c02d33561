"""The arithmetic that a rule may use, traced into a small graph."""

from fusestep._expressions.graph import Graph, Node
from fusestep._expressions.tracing import Tracer
from fusestep._expressions.values import Value, sign_of

__all__ = ["Graph", "Node", "Tracer", "Value", "sign_of"]
