"""The changes that anyshape makes to PyTorch and transformers."""
