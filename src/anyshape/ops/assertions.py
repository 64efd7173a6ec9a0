"""A check of any condition that a tensor holds."""

from __future__ import annotations

from anyshape.errors import ShapeError
from anyshape.ops.checks import Check
from anyshape.ops.definition import primitive
from anyshape.shapes import ErrorTemplate


@primitive("prim::check_all(Tensor holds, str message) -> ()")
class CheckAll(Check):
    """Raises unless every element of a bool tensor is true."""

    def error_template(self, message: str) -> ErrorTemplate:
        return ErrorTemplate(ShapeError, message.replace("{", "{{").replace("}", "}}"), ())
