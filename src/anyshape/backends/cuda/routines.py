"""What a kernel becomes: variants, of which the sizes pick one at each call, each a few Triton functions to launch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from anyshape.shapes import Condition, Size, Symbol, all_of, le, symbol
from anyshape.shapes.hints import hinted

T = TypeVar("T")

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


class Option(NamedTuple, Generic[T]):
    """A tile, for calls in which no size passes its limit."""

    tile: T
    limits: Sequence[tuple[Size, int]] = ()
    needs_limits: bool = False  # Whether it is wrong beyond them, and not merely slow.


def reachable(options: Sequence[Option[T]], hints: Mapping[Symbol, int]) -> Iterator[tuple[Condition, T]]:
    """Yields the options to try in order, of which the last always holds. Hints drop those that they make unlikely."""
    for option in options:
        condition = all_of(*(le(size, limit) for size, limit in option.limits))
        likely = [(hinted(size, hints), limit) for size, limit in option.limits]
        if condition is False or any(size is not None and size > limit for size, limit in likely):
            continue
        is_expected = all(size is not None for size, _ in likely)
        if condition is True or (is_expected and not option.needs_limits):
            yield True, option.tile
            return
        yield condition, option.tile
        if is_expected:
            yield True, options[-1].tile
            return
