"""The convolutions that are not a plain matmul, and the gradients of their weights."""
