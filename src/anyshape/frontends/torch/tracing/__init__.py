"""The modes and traced tensors that turn PyTorch calls into a graph."""
