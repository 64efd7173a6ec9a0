"""Tensors, their element types and their options."""

from anyshape.tensor import copying, subscript  # noqa: F401  (They add methods to Tensor.)
from anyshape.tensor.conversion import from_dlpack, tensor
from anyshape.tensor.core import Tensor
from anyshape.tensor.dtype import DEFAULT_FLOAT, DType, convert_array, promote_types, result_type
from anyshape.tensor.options import TensorOptions
from anyshape.tensor.tensor_type import Array, Sizes, TensorType, Typed

__all__ = [
    "DEFAULT_FLOAT", "Array", "DType", "Sizes", "Tensor", "TensorOptions", "TensorType", "Typed", "convert_array",
    "from_dlpack", "promote_types", "result_type", "tensor",
]  # fmt: skip
