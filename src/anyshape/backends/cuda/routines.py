"""What a kernel becomes: variants, of which the sizes pick one at each call, each a few Triton functions to launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anyshape.shapes import Condition, Size, symbol

LAUNCH = symbol("<launch>", low=-1)  # The number of the running launch.
PASSES = symbol("<passes>")  # How often a repeated routine has run.


class Target(NamedTuple):
    architecture: int  # 90 for sm_90.
    processors: int
    shared_bytes: int

    @property
    def overlaps_launches(self) -> bool:
        """Returns whether a kernel can be set up while the one before it runs."""
        return self.architecture >= 90


class Source(NamedTuple):
    """A Triton function. Its parameters are the buffers, the scratch memory, a failed check's report, and numbers."""

    name: str
    text: str
    types: tuple[str, ...]
    warps: int
    stages: int  # The depth of the pipeline that prefetches tiles.
    registers: int | None = None  # The most for each thread, so that more tasks fit on a processor.


class Routine(NamedTuple):
    source: Source
    tasks: Size
    numbers: tuple[Size, ...]
    evaluated: tuple[Size, ...]  # If any of these can pass 31 bits, it runs with indices of 64.
    scratch_bytes: Size
    runs_to_merge: Size | None = None  # If set, it is launched once for each halving that brings these down to one.


class Variant(NamedTuple):
    condition: Condition
    routines: Sequence[Routine]
