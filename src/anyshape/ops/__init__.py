"""The operators, one family a file. Importing this package defines them all."""

from anyshape.ops import (
    arithmetic,
    attention,
    checks,
    creation,
    indexing,
    joining,
    matmul,
    normalisation,
    pointwise,
    reductions,
    views,
    writes,
)
from anyshape.ops.definition import PRIMITIVES, Pattern, Primitive

__all__ = [
    "PRIMITIVES", "Pattern", "Primitive", "arithmetic", "attention", "checks", "creation", "indexing", "joining",
    "matmul", "normalisation", "pointwise", "reductions", "views", "writes",
]  # fmt: skip
