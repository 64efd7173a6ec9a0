"""Runs the user's Python on traced tensors, and records a graph, a call signature and guards."""
