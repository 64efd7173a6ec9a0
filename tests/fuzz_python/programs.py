"""A drawn program, and its text.

A feature's statements work on four locals: the argument `x`, a tensor `y`, a whole number `k`, and a list `out` of
further results. Tensors hold small whole numbers, so no rounding can decide a branch.
"""

import textwrap
from typing import NamedTuple

PRELUDE = """\
import array, collections, contextlib, contextvars, dataclasses, enum, functools, io, itertools, math
import operator, os, queue, random, threading, types, uuid, weakref
import numpy as np, torch, torch.nn.functional as F
from torch import nn

def data(rows, start):
    return (torch.arange(rows * 4.0).view(rows, 4) % 3 + start).clone()

def in_threads(*calls):
    results, barrier = [None] * len(calls), threading.Barrier(len(calls))
    def run(number):
        barrier.wait()
        try:
            results[number] = calls[number]()
        except Exception as error:
            results[number] = error
    threads = [threading.Thread(target=run, args=(number,)) for number in range(len(calls))]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    return results
"""


def indented(text):
    return textwrap.indent(text, "    ")


def joined(*parts):
    return "\n".join(part for part in parts if part)


class Feature(NamedTuple):
    body: str
    setup: str = ""  # It runs once, at the top level.
    changes: tuple = ()  # Any of these may run between calls.
    definitions: tuple = ()  # Features may share these.
    enclosed: str = ""  # It runs once, in the function that encloses the compiled one.
    declaration: str = ""  # The `global` or `nonlocal` statement that the body needs.
    parameters: tuple = ()  # The body reads these locals. All but `self` are passed by the caller.
    forces_python: bool = False  # No program could replay it.
    commutes: bool = True  # Its outcome is the same in whatever order threads run it.
    adds_operators: bool = False  # A program has few of these, so that its graphs are in the disk cache.


class Step(NamedTuple):
    text: str  # In a call, ARGUMENTS stands for what the features add to the arguments.
    calls: int = 0
    owner: Feature | None = None


class Program(NamedTuple):
    entry: str  # It defines `fast`. PARAMETERS and BODY stand for those of the compiled function.
    base: str  # The base class of `Model`.
    first: str
    last: str
    features: tuple
    steps: tuple

    @property
    def forces_python(self):
        return any(feature.forces_python for feature in self.features)

    @property
    def _arguments(self):
        return "".join(f", {name}" for feature in self.features for name in feature.parameters if name != "self")

    @property
    def source(self):
        def each(field):
            return [getattr(feature, field) for feature in self.features]

        body = joined(*each("declaration"), self.first, "k, out = 0, []", *each("body"), self.last)
        entry = self.entry.replace("PARAMETERS", f"x{self._arguments}").replace("    BODY", indented(body))
        return joined(
            *dict.fromkeys(text for texts in each("definitions") for text in texts),
            f"class Model({self.base}):\n    pass\nmodel = Model()",
            *each("setup"),
            "def build():",
            indented(joined(*each("enclosed"), entry)),
            "fast = build()",
        )

    def text_of(self, step):
        return step.text.replace("ARGUMENTS", self._arguments)

    def without(self, part):
        """Returns the program without a feature and its changes, or without a step."""
        features = tuple(feature for feature in self.features if feature is not part)
        return self._replace(
            features=features, steps=tuple(s for s in self.steps if part is not s and part is not s.owner)
        )

    def __str__(self):
        steps = [f"{self.text_of(step)}  # Step {number}" for number, step in enumerate(self.steps, 1)]
        return joined("from anyshape import compile", PRELUDE, self.source, *steps)
