"""DLPack through NumPy. NumPy's knows no bfloat16, so such a capsule is relabelled as uint16 on the way."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from anyshape.errors import ArgumentError
from anyshape.tensor.dtype import DType, is_bfloat16

UNSIGNED, BFLOAT = 1, 4
DEVICE_CPU, DEVICE_CUDA = 1, 2
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name])


def device_field(capsule: object) -> Any:
    """Its kind and its ordinal, which may be written."""
    return (ctypes.c_int32 * 2).from_address(ctypes.addressof(_type_code(capsule)) - 12)


class _Relabelling:
    def __init__(self, source: Any) -> None:
        self._source = source
        self.was_bfloat = False

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._source.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == BFLOAT:
            code.value, self.was_bfloat = UNSIGNED, True
        return capsule


def require_exporter(source: Any) -> None:
    if not hasattr(source, "__dlpack__"):
        raise ArgumentError(f"a {type(source).__name__} cannot be shared through DLPack", fix="use anyshape.tensor()")
    if getattr(source, "is_neg", bool)():  # PyTorch would export the elements without their pending sign.
        raise ArgumentError("a lazily negated tensor cannot be shared through DLPack", fix="use resolve_neg()")


def import_array(source: Any, name: str | None = None) -> np.ndarray[Any, Any]:
    require_exporter(source)
    exporter: Any = _Relabelling(source)
    try:
        array = np.from_dlpack(exporter)
    except (BufferError, RuntimeError) as error:
        raise ArgumentError(f"this {name or type(source).__name__} cannot be shared through DLPack: {error}") from None
    return array.view(DType.bfloat16.numpy) if exporter.was_bfloat else array


def export_array(array: np.ndarray[Any, Any], **options: Any) -> object:
    if any(step < 0 and size > 1 for step, size in zip(array.strides, array.shape, strict=True)):
        raise BufferError("a tensor with a negative stride cannot be exported: PyTorch would abort; use contiguous()")
    if not is_bfloat16(array.dtype):
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = BFLOAT
    return capsule
