"""A tensor compiler for shapes that change.

Every operator of the `anyshape` namespace, such as `anyshape.zeros` or `anyshape.softmax`, is an attribute too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from anyshape.system import cpython as _cpython  # noqa: F401  (refuses an interpreter that cannot work)
from anyshape.system.gc import collector_paused as _collector_paused

with _collector_paused():  # It would take a fifth of the time.
    from anyshape import frontends as _frontends  # noqa: F401  (registers them)
    from anyshape.saved import pickles as _pickles  # noqa: F401  (registers the old paths)
    from anyshape.tasks.model import load

from anyshape.autograd import grad, register_derivative, value_and_grad
from anyshape.backends.llvm.toolchain import IMPORTING as _IMPORTING
from anyshape.capture.marks import mark_dynamic, mark_static, mark_unbacked
from anyshape.capture.scan import scan
from anyshape.dispatch import Schema, define
from anyshape.dispatch import all_operators as _all_operators
from anyshape.errors import (
    ArchiveError,
    ArgumentError,
    CheckError,
    ConstraintViolationError,
    DataDependentError,
    DeviceError,
    DivisionByZeroError,
    DTypeError,
    Error,
    GradientError,
    NumberError,
    OutOfMemoryError,
    OutOfRangeError,
    SchemaError,
    SettingError,
    ShapeError,
    StorageError,
    UnsupportedError,
)
from anyshape.jit import compile, explain
from anyshape.logs import set_logs
from anyshape.ops.random import manual_seed
from anyshape.shapes.hints import optimization_hint
from anyshape.shapes.queries import check, guard_or_false, guard_or_true, statically_known_true
from anyshape.tensor import DType, Tensor, from_dlpack, tensor
from anyshape.tensor.lookup import public_operator as _public_operator
from anyshape.tensor.modes import enable_grad, is_grad_enabled, no_grad

if TYPE_CHECKING:
    from anyshape.saved.save import save

bool = DType.bool
uint8, int8, int16, int32, int64 = DType.uint8, DType.int8, DType.int16, DType.int32, DType.int64
float16, bfloat16, float32, float64 = DType.float16, DType.bfloat16, DType.float32, DType.float64
from_numpy, equal, allclose = from_dlpack, Tensor.equal, Tensor.allclose
_OTHER_NAMES = {"short": int16, "int": int32, "long": int64, "half": float16, "float": float32, "double": float64}

__all__ = [
    "ArchiveError", "ArgumentError", "CheckError", "ConstraintViolationError", "DType", "DTypeError",
    "DataDependentError", "DeviceError", "DivisionByZeroError", "Error", "GradientError", "NumberError",
    "OutOfMemoryError", "OutOfRangeError", "Schema", "SchemaError", "SettingError", "ShapeError", "StorageError",
    "Tensor", "UnsupportedError", "allclose", "bfloat16", "check", "compile", "define", "enable_grad", "equal",
    "explain", "float16", "float32", "float64", "from_dlpack", "from_numpy", "grad", "guard_or_false", "guard_or_true",
    "int8", "int16", "int32", "int64", "is_grad_enabled", "load", "manual_seed", "mark_dynamic", "mark_static",
    "mark_unbacked", "no_grad", "optimization_hint", "register_derivative", "save", "scan", "set_logs",
    "statically_known_true", "tensor", "uint8", "value_and_grad",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "save":  # It needs all of tracing, which a process that only loads should not import.
        with _IMPORTING:
            from anyshape.saved.save import save

        return save
    found = _OTHER_NAMES.get(name) or _public_operator(name)
    if found is None:
        raise AttributeError(f"module 'anyshape' has no attribute {name!r}")
    return found


def __dir__() -> list[str]:
    names = (operator.full_name.partition(".")[0].partition("::") for operator in _all_operators())
    return sorted({*__all__, "bool", *_OTHER_NAMES, *(name for namespace, _, name in names if namespace == "anyshape")})
