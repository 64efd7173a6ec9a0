"""Connects compiled calls and custom autograd functions to PyTorch's autograd."""
