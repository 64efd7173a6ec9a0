"""Kernels and a memory plan to machine code."""
