"""Every use of PyTorch's private API."""
