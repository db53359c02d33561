"""What a step does differently when tensors are spread over ranks."""
