"""What it takes to declare an optimizer: kinds of state, and annotations for a rule and its hyperparameters."""

from fusestep._compiler.frontend.hyperparameters import Finite, Fraction, NonNegative, Real, Weight
from fusestep._compiler.frontend.rule import State
from fusestep._compiler.frontend.slots import PerElement, Scalar
from fusestep._compiler.frontend.values import Value

__all__ = ["Finite", "Fraction", "NonNegative", "PerElement", "Real", "Scalar", "State", "Value", "Weight"]
