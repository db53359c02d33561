"""Turns the PyTorch calls of another package's `step` into ordinary rules.

`recorder.py` intercepts the calls. In place of each tensor it keeps a symbol (`symbols.py`), whose value is an
expression (`expressions.py`), and `operations/` says what each call does to those. `formulas.py` then collects what was
done to each parameter, and `rules.py` makes a graph of that. A later step is only compared with the calls that were
recorded (`tapes.py`).
"""
