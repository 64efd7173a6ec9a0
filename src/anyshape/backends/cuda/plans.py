"""What the code for one kernel is planned with."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from anyshape.backends.cuda.emitter import Emitter
from anyshape.backends.cuda.routines import Option, Target, reachable
from anyshape.kernel import Buffer
from anyshape.shapes import Condition, Size, Symbol

T = TypeVar("T")


class Planner(NamedTuple):
    target: Target
    buffers: Sequence[Buffer]
    hints: Mapping[Symbol, int]

    def emitter(self, fitting: Collection[Size] = ()) -> Emitter:
        return Emitter(self.target, self.buffers, fitting)

    def choose(self, options: Sequence[Option[T]]) -> Iterator[tuple[Condition, T]]:
        return reachable(options, self.hints)

    def stages(self, wanted: int, bytes_each: int, reserved: int = 0) -> int:
        """As many of a pipeline's stages as the shared memory holds."""
        return max(1, min(wanted, (self.target.shared_bytes - reserved) // bytes_each))
