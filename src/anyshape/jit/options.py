"""The options of `compile`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from anyshape.capture.shape_policy import Policy
from anyshape.errors import ArgumentError
from anyshape.ops.quantization import Precision


@dataclass(frozen=True)
class Options:
    shapes: Policy = "dynamic"
    profile_runs: int = 3
    max_programs: int | None = None
    padding: str | int | None = None
    strict: bool = False
    precision: Precision | None = None

    def __post_init__(self) -> None:
        if self.shapes not in get_args(Policy):
            raise ArgumentError(f"shapes must be one of {', '.join(map(repr, get_args(Policy)))}, not {self.shapes!r}")
        most = 1 if self.max_programs is None else self.max_programs
        for name, count in ("profile_runs", self.profile_runs), ("max_programs", most):
            if isinstance(count, bool) or not isinstance(count, int) or count < 1:
                raise ArgumentError(f"{name} must be a whole number of at least 1, not {count!r}")
        if not (self.padding is None or type(self.padding) is str or (type(self.padding) is int and self.padding >= 0)):
            raise ArgumentError(f"padding must be the name or the position of a mask argument, not {self.padding!r}")
        if self.precision not in (None, *get_args(Precision)):
            choices = ", ".join(map(repr, get_args(Precision)))
            raise ArgumentError(f"precision must be one of {choices} or None, not {self.precision!r}")
        if type(self.strict) is not bool:
            raise ArgumentError(f"strict must be True or False, not {self.strict!r}")
