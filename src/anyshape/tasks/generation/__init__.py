"""Generating tokens from a file, without PyTorch. docs/generating.md describes it, and docs/format.md its data."""

from anyshape.tasks.generation.generator import TokenGenerator

__all__ = ["TokenGenerator"]
