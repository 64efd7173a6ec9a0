"""A tensor compiler for shapes that change.

Every operator of the `anyshape` namespace, such as `anyshape.zeros` or `anyshape.softmax`, is an attribute too.
"""

from __future__ import annotations

from anyshape import dispatch as _dispatch
from anyshape import frontends as _frontends  # noqa: F401  (registers them)
from anyshape.errors import DataDependentError, Error, ShapeError, UnsupportedError
from anyshape.jit import compile
from anyshape.tensor import DType, Tensor, from_dlpack, tensor

bool = DType.bool
uint8, int8, int16, int32, int64 = DType.uint8, DType.int8, DType.int16, DType.int32, DType.int64
float16, bfloat16, float32, float64 = DType.float16, DType.bfloat16, DType.float32, DType.float64

__all__ = [
    "DType", "DataDependentError", "Error", "ShapeError", "Tensor", "UnsupportedError", "bfloat16", "compile",
    "float16", "float32", "float64", "from_dlpack", "int8", "int16", "int32", "int64", "tensor", "uint8",
]  # fmt: skip


def __getattr__(name: str) -> _dispatch.Operator:
    operator = _dispatch.find_operator(f"anyshape::{name}")
    if operator is None:
        raise AttributeError(f"module 'anyshape' has no attribute {name!r}")
    return operator


def __dir__() -> list[str]:
    operators = [op.name for op in _dispatch.all_operators() if op.schema.name.startswith("anyshape::")]
    return sorted([*__all__, "bool", *operators])
