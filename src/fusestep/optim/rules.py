"""What it takes to declare an optimizer: kinds of state, and annotations for a rule and its hyperparameters."""

from fusestep._compiler import Value
from fusestep._runtime.options import Finite, Fraction, NonNegative, Real, Weight
from fusestep._runtime.state import PerElement, Scalar
from fusestep._runtime.variant import State

__all__ = ["Finite", "Fraction", "NonNegative", "PerElement", "Real", "Scalar", "State", "Value", "Weight"]
