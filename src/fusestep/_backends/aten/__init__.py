"""The back end made of PyTorch's own operations. It takes any tensor on any device."""
