"""How exactly a command's model computes. The options for `compile` and the tolerance are decided here alone."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, NamedTuple


class FloatType(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class IntegerType(StrEnum):
    int16 = "int16"
    int8 = "int8"
    int4 = "int4"


# Relative L2 errors against the float32 model. Those of the narrow types catch an overflow, and allow for rounding.
_TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1, "int16": 1e-2, "int8": 0.15, "int4": 0.7}


class Numerics(NamedTuple):
    dtype: FloatType = FloatType.float32
    chosen_tolerance: float | None = None
    precision: IntegerType | None = None

    @property
    def compile_options(self) -> dict[str, Any]:
        return {"precision": self.precision.value} if self.precision else {}

    @property
    def is_lossy(self) -> bool:
        """Whether results are meant to differ from the float32 model's, so that a command reports by how much."""
        return self.dtype is not FloatType.float32 or self.precision is not None

    @property
    def tolerance(self) -> float:
        usual = max(_TOLERANCES[self.dtype], _TOLERANCES[self.precision or self.dtype])
        return usual if self.chosen_tolerance is None else self.chosen_tolerance
