"""Programs, built from graphs: entry guards, arenas and prepared weights."""

from anyshape.runtime.callbacks import BailOut
from anyshape.runtime.exchange import Exchange
from anyshape.runtime.program import Entry, Program, StaleTrace
from anyshape.runtime.weights import Weight

__all__ = ["BailOut", "Entry", "Exchange", "Program", "StaleTrace", "Weight"]
