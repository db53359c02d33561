"""Back ends map a graph over rows of tensors, and reduce tensors to a norm. They know no optimizer."""
