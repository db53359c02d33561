"""Back ends map a graph over a plan's entries, and reduce tensors to a norm. They know no optimizer."""
