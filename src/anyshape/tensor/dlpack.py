"""DLPack through NumPy. NumPy cannot exchange bfloat16, so such a capsule is relabelled as uint16 on the way."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from anyshape.errors import ArgumentError
from anyshape.system.cpython import capsule_name, capsule_pointer
from anyshape.tensor import dlpack_layout as dlpack
from anyshape.tensor.dtype import DType, is_bfloat16


def _tensor_in(capsule: object) -> int:
    name = capsule_name(capsule)
    return capsule_pointer(capsule, name) + 8 * {dlpack.CAPSULE: 0, dlpack.VERSIONED_CAPSULE: dlpack.TENSOR}[name]


def _type_code(capsule: object) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(_tensor_in(capsule) + dlpack.TYPE_CODE_BYTE)


def device_field(capsule: object) -> Any:
    """Returns a writable view of the capsule's device type and ordinal."""
    return (ctypes.c_int32 * 2).from_address(_tensor_in(capsule) + 8 * dlpack.DEVICE)


class _Relabelling:
    def __init__(self, source: Any) -> None:
        self._source = source
        self.was_bfloat = False

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._source.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == dlpack.BFLOAT:
            code.value, self.was_bfloat = dlpack.UNSIGNED, True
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
    _type_code(capsule).value = dlpack.BFLOAT
    return capsule
