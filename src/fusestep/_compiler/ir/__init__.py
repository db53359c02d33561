"""The typed graph that the compiler works on, and that back ends receive."""

from fusestep._compiler.ir.graph import CACHE_SIZE, GRAD, PARAM, Domain, Graph, Node, Operand, Role
from fusestep._compiler.ir.ops import REDUCTIONS, DType, Op
