"""Python's and NumPy's random numbers are drawn once, by the trace. That is seldom meant, so it gets a warning."""

from __future__ import annotations

import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from anyshape.capture.state.discovery import Reachable
from anyshape.introspect.frames import user_line

_MESSAGE = (
    "the compiled code drew from random or numpy.random while it was traced, and every later call gets those same"
    " numbers; draw with torch.rand and its kin, or pass the numbers in"
)


@contextmanager
def warning_of_draws(state: Reachable) -> Iterator[None]:
    readers = list(_readers_of_generators(state))
    before = [pickle.dumps(read()) for read in readers]
    yield
    if before != [pickle.dumps(read()) for read in readers]:
        warnings.warn_explicit(_MESSAGE, RuntimeWarning, *(user_line() or ("<unknown>", 0)))


def _readers_of_generators(state: Reachable) -> Iterator[Callable[[], object]]:
    """Yields only the generators that the code names, since other threads may be drawing too."""
    if "random" in state.mentioned or id(random) in state.paths:
        yield from (random.getstate, np.random.get_state)
    numpys = sys.modules.get("numpy.random")
    for found in state.found:
        if type(found) is random.Random:
            yield found.getstate
        elif numpys and found is numpys:
            yield numpys.get_state
        elif numpys and type(found) in (numpys.Generator, numpys.RandomState):
            yield partial(pickle.dumps, found)
