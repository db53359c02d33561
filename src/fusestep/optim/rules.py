"""What it takes to declare an optimizer: kinds of state, annotations, and steps that many rules share."""

from fusestep._compiler.frontend.hyperparameters import Constant, Finite, Fraction, NonNegative, Positive, Real, Weight
from fusestep._compiler.frontend.rule import State
from fusestep._compiler.frontend.slots import PerColumn, PerElement, PerGroup, PerOptimizer, PerRow, Scalar
from fusestep.optim._newton_schulz import newton_schulz, orthogonalize
from fusestep.optim._steps import advance_moments, cautious, decayed, rms, trust_ratio
from fusestep.optim._value import Value, map_matrices, sum_over_tensors

__all__ = [
    "Constant",
    "Finite",
    "Fraction",
    "NonNegative",
    "PerColumn",
    "PerElement",
    "PerGroup",
    "PerOptimizer",
    "PerRow",
    "Positive",
    "Real",
    "Scalar",
    "State",
    "Value",
    "Weight",
    "advance_moments",
    "cautious",
    "decayed",
    "map_matrices",
    "newton_schulz",
    "orthogonalize",
    "rms",
    "sum_over_tensors",
    "trust_ratio",
]
