"""A package, or the folder `triton` would stand in for Triton where that is not installed."""
