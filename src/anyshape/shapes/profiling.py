"""Records the sizes that no shape rule predicts while a function runs eagerly, for a profiling run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from anyshape.introspect.frames import SourceLine, user_line
from anyshape.support.pytree import leaves_of


class OpaqueResult(NamedTuple):
    operator: str
    number: int
    at: SourceLine | None

    def __str__(self) -> str:
        return f"result {self.number} of {self.operator} at {self.at.short if self.at else 'an unknown line'}"


class Observations:
    """The sizes seen in one call. A compiled function that is profiled inside that call has its own."""

    def __init__(self) -> None:
        self.shapes: dict[Hashable, list[tuple[int, ...]]] = defaultdict(list)
        self.numbers: dict[SourceLine | None, list[int]] = defaultdict(list)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Observations | None] = ContextVar("anyshape_observations", default=None)
current_observations = _current.get


def observe_numbers(numbers: Iterable[object]) -> None:
    """Records numbers that were read from a tensor, or sizes that depend on its values."""
    if (observations := _current.get()) is not None:
        observations.numbers[user_line()] += (number for number in numbers if type(number) is int)


def observe_results(operator: str, returned: object) -> None:
    if (observations := _current.get()) is not None:
        for number, tensor in enumerate(leaf for leaf in leaves_of(returned) if hasattr(leaf, "shape")):
            observations.shapes[OpaqueResult(operator, number, user_line())].append(tuple(tensor.shape))
