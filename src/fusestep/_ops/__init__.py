"""Operations on lists of tensors that need no optimizer: clipping, zeroing, averaging, and users' own."""
