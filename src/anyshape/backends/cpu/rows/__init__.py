"""Pointwise and reduction kernels."""
