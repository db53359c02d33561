"""The arithmetic that a rule may use, traced into a small graph."""

from fusestep._expressions.graph import Graph, Node
from fusestep._expressions.tracing import Tracer
from fusestep._expressions.values import Value

__all__ = ["Graph", "Node", "Tracer", "Value"]
