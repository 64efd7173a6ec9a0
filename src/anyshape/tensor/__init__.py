"""Tensors, their element types and their options."""

from anyshape.tensor.conversion import from_dlpack, tensor
from anyshape.tensor.core import Array, Sizes, Tensor, TensorType, Typed
from anyshape.tensor.dtype import DEFAULT_FLOAT, DType, convert_array, promote_types, result_type
from anyshape.tensor.options import TensorOptions

__all__ = [
    "DEFAULT_FLOAT", "Array", "DType", "Sizes", "Tensor", "TensorOptions", "TensorType", "Typed", "convert_array",
    "from_dlpack", "promote_types", "result_type", "tensor",
]  # fmt: skip
