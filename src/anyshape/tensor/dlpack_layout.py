"""The structures and codes of dlpack.h, version 1. Positions are in 64-bit words."""

from __future__ import annotations

from anyshape.tensor.dtype import DType

MAJOR_VERSION = 1
DEVICE_CPU, DEVICE_CUDA = 1, 2
SIGNED, UNSIGNED, FLOAT, BFLOAT, BOOL = 0, 1, 2, 4, 6

# A DLTensor. A DLManagedTensor starts with one.
DATA, DEVICE, RANK_AND_DTYPE, SHAPE, STRIDES, BYTE_OFFSET, TENSOR_WORDS = range(7)
TYPE_CODE_BYTE = 8 * RANK_AND_DTYPE + 4
# A DLManagedTensorVersioned.
VERSION, DELETER, TENSOR = 0, 2, 4
MANAGED_WORDS = TENSOR + TENSOR_WORDS
# A DLPackExchangeAPI, which starts with a version too.
API_TO_OBJECT, API_VIEW = 4, 5

CAPSULE, VERSIONED_CAPSULE, API_CAPSULE = b"dltensor", b"dltensor_versioned", b"dlpack_exchange_api"


def rank_and_dtype(rank: int, dtype: DType) -> int:
    if dtype.is_floating_point:
        code = BFLOAT if dtype is DType.bfloat16 else FLOAT
    else:
        code = BOOL if dtype is DType.bool else SIGNED if dtype.is_signed else UNSIGNED
    return rank | code << 32 | 8 * dtype.itemsize << 40 | 1 << 48
