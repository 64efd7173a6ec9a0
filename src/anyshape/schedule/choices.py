"""Every choice of code that depends on how large the sizes are. Each answer gives code that is right at any size.

A constant is its own hint. Example sizes never get here, so the first call does not shape the code. On a CPU a hint
never rules out a form that is several times as quick at other sizes, so a wrong one costs little.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from anyshape.shapes import Size, Symbol, floor_div, is_negative, maximum, mod, symbols_of
from anyshape.shapes.hints import hinted

_SHORT_ROW = 8  # No more elements than this leave most lanes idle.
_TINY_ROW = 4  # A masked store alone costs more than so many plain ones.
_LEAST_PART_OF_COLUMNS = 32  # Rows read at once: as many streams as a prefetcher follows.
_LONG_COLUMN = 1024


@dataclass(frozen=True)
class Choices:
    hints: Mapping[Symbol, int]
    few_rows: ClassVar[int] = 32  # Fewer may not keep every thread busy.
    part: ClassVar[int] = 1 << 14  # Elements in one task of a split reduction.
    trusts_hints: ClassVar[bool] = False  # Whether a hint may rule a form out.
    splits_every_area: ClassVar[bool] = True
    joins_groups: ClassVar[bool] = True  # Whether a row may take a group of a loop's steps, as in a group norm.
    widens_parts: ClassVar[bool] = False  # Whether a split float32 sum is in float64. A CPU sums in blocks instead.

    def is_short(self, length: Size, limit: int = _SHORT_ROW) -> Size:
        """Whether to give each lane a row of its own: 1, 0, or a size that is one of those at run time."""
        return is_negative(length - limit - 1)

    def is_hinted_short(self, length: Size, limit: int) -> bool:
        """Whether a hint asks for a form that is otherwise not worth its time to compile."""
        return (likely := hinted(length, self.hints)) is not None and likely <= limit

    def is_tiny(self, length: Size) -> Size:
        """Whether a pointwise row is quicker without vectors, answered as `is_short` does."""
        if len(symbols_of(length)) > 1 and not self.is_hinted_short(length, _TINY_ROW):
            return 0  # A second form takes time to compile, and a row of several axes is seldom so short.
        return 1 - self._exceeds(length, _TINY_ROW)

    def fills_vectors(self, length: Size) -> bool:
        """Whether a loop of this length is likely to keep its lanes busy."""
        likely = self._trusted(length)
        return likely is None or likely % _SHORT_ROW == 0 or likely > 2 * _SHORT_ROW

    def copies_rows(self, rows: Size, length: Size, terms: Size) -> Size:
        """Whether rows are copied side by side before so many terms are gathered from each."""
        return self._exceeds(rows, _TINY_ROW - 1) * self._exceeds(terms * 2 - length, 0)

    def splits_rows(self, rows: Size, length: Size, is_alone: bool) -> Size:
        """Whether threads share each reduction along memory, answered as `is_short` does."""
        fewest = hinted(rows, dict.fromkeys(symbols_of(rows), 1) | dict(self.hints if self.trusts_hints else {})) or 0
        if length == 0 or fewest >= self.few_rows or mod(rows, length) == 0:
            return 0  # A second form takes time to compile, and here long rows come in numbers.
        are_few, is_long = 1 - self._exceeds(rows, self.few_rows - 1), self._exceeds(length, 4 * self.part)
        # With no neighbours to fuse, splitting a few short rows costs less than compiling both ways.
        return 1 if is_alone and are_few == 1 and is_long != 0 else are_few * is_long

    def splits_columns(self, length: Size, is_one_run: bool) -> Size:
        """Whether threads share each of the reductions that run side by side, answered as `splits_rows` does."""
        is_area = is_one_run and len(symbols_of(length)) > 1
        # Splitting short columns costs little. An image is seldom small, and a second form takes time to compile.
        is_likely_long = (hinted(length, self.hints) or 0) > _LONG_COLUMN or (is_area and self.splits_every_area)
        return 1 if is_likely_long else self._exceeds(length, _LONG_COLUMN)

    def steps_in_part(self, elements_in_step: Size, is_along_memory: bool) -> Size:
        """Returns the length of a split reduction's parts. It ignores the thread count, so the rounding does too."""
        least = 1 if is_along_memory else _LEAST_PART_OF_COLUMNS
        return maximum(floor_div(self.part, maximum(elements_in_step, 1)), least)

    def _trusted(self, size: Size) -> int | None:
        return hinted(size, self.hints if self.trusts_hints else {})

    def _exceeds(self, size: Size, limit: int) -> Size:
        likely = self._trusted(size)
        return is_negative(limit - size) if likely is None else int(likely > limit)


class GpuChoices(Choices):
    """A GPU's tiles take short rows as they come."""

    few_rows = 128
    part = 1 << 13
    trusts_hints = True
    splits_every_area = False
    joins_groups = False
    widens_parts = True

    def is_short(self, length: Size, limit: int = _SHORT_ROW) -> Size:
        return 0

    def is_tiny(self, length: Size) -> Size:
        return 0

    def fills_vectors(self, length: Size) -> bool:
        return False

    def copies_rows(self, rows: Size, length: Size, terms: Size) -> Size:
        return 0
