"""The calling convention: how Python values become a program's inputs, and its outputs become results."""
