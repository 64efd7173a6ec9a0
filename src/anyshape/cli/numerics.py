"""How exactly a command's model computes. The options for `compile` and the tolerance are decided here alone."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, NamedTuple


class FloatType(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


# Relative L2 errors against the float32 model. Those of the narrow types catch an overflow, and allow for rounding.
_TOLERANCES = {FloatType.float32: 1e-4, FloatType.float16: 2e-2, FloatType.bfloat16: 1e-1}


class Numerics(NamedTuple):
    dtype: FloatType = FloatType.float32
    chosen_tolerance: float | None = None

    @property
    def compile_options(self) -> dict[str, Any]:
        return {}

    @property
    def is_lossy(self) -> bool:
        """Whether results are meant to differ from the float32 model's, so that a command reports by how much."""
        return self.dtype is not FloatType.float32

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.dtype] if self.chosen_tolerance is None else self.chosen_tolerance
