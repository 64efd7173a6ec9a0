"""What makes the gradients of compiled code those of PyTorch."""
