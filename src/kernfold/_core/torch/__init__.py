"""What operations on PyTorch tensors share."""
