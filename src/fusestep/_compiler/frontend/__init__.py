"""Traces a Python function into a graph."""
