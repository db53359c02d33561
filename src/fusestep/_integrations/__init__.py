"""For optimizers that other people's code constructs. No framework is imported here: one that is in use is loaded."""
