"""What it takes to declare an optimizer: kinds of state, and annotations for a rule and its hyperparameters."""

from fusestep._expressions import Value
from fusestep._step.options import Finite, Fraction, NonNegative, Real, Weight
from fusestep._step.state import PerElement, Scalar
from fusestep._step.variant import State

__all__ = ["Finite", "Fraction", "NonNegative", "PerElement", "Real", "Scalar", "State", "Value", "Weight"]
