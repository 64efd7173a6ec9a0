"""Exports what `tasks/generation` needs of a transformers model: its functions, and a description of them."""

from anyshape.frontends.torch.interop.generation.checking import check_generation
from anyshape.frontends.torch.interop.generation.export import export_generation

__all__ = ["check_generation", "export_generation"]
