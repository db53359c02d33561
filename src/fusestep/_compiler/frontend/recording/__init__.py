"""Turns the PyTorch calls of another package's `step` into ordinary rules.

`recorder.py` intercepts the calls, and `operations.py` says what each does to the `symbols.py` that stand for tensors.
Those hold `expressions.py`, from which `formulas.py` takes each parameter's share, and `rules.py` makes graphs.
`tapes.py` follows a step that was recorded before, which is all that a usual step needs.
"""
