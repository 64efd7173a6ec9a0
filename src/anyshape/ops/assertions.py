"""A check of any condition that a tensor holds."""

from __future__ import annotations

from anyshape.errors import ShapeError
from anyshape.kernel import Scalar, apply, constant
from anyshape.ops.checks import Check
from anyshape.ops.definition import primitive
from anyshape.shapes import ErrorTemplate
from anyshape.tensor import Array, DType


@primitive("prim::check_all(Tensor holds, str message) -> ()")
class CheckAll(Check):
    """Raises unless every element of a bool tensor is true."""

    def reference(self, result: None, holds: Array, message: str) -> None:
        if not holds.all():
            raise self.error_template(message).to_error({})

    def offends(self, holds: Scalar, message: str) -> Scalar:
        return apply("eq", holds, constant(0, DType.int64))

    def error_template(self, message: str) -> ErrorTemplate:
        return ErrorTemplate(ShapeError, message.replace("{", "{{").replace("}", "}}"), ())
