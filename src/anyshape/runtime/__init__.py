"""Programs, built from graphs: entry guards, arenas and prepacked weights."""

from anyshape.runtime.adapter import TensorAdapter
from anyshape.runtime.callbacks import BailOut
from anyshape.runtime.program import Entry, Program, StaleVariant
from anyshape.runtime.weights import Weight

__all__ = ["BailOut", "Entry", "Program", "StaleVariant", "TensorAdapter", "Weight"]
