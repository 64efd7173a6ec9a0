"""Operators that raise on bad data. A graph keeps them even when nothing uses what they guard."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from anyshape.errors import DivisionByZeroError, OutOfRangeError
from anyshape.kernel import Scalar, Source, apply, cast, constant, index_value, loop_nest, reduce, select
from anyshape.kernel.build import identity_of
from anyshape.ops.definition import Pattern, Primitive, primitive
from anyshape.shapes import ErrorTemplate, Size
from anyshape.tensor import Array, DType

if TYPE_CHECKING:  # Only a compilation needs them, and they are slow to define.
    from anyshape.kernel.loops import CheckKernel


class Check(Primitive):
    """Raises if any element of a tensor offends. Unless a subclass says otherwise, a zero offends."""

    pattern = Pattern.CHECK

    def shape(self, *args: Any) -> None:
        return None

    def reference(self, result: None, x: Array, *args: Any, **kwargs: Any) -> None:
        if not x.all():
            raise self.error_template(*args).to_error({})

    def offends(self, element: Scalar, *args: Any, **kwargs: Any) -> Scalar:
        """Returns whether the element, which is cast to int64, fails the check."""
        return apply("eq", element, constant(0, DType.int64))

    def error_template(self, *args: Any, **kwargs: Any) -> ErrorTemplate:
        """Takes the arguments after the tensor. `{failing_value}` in the message is the largest offending element."""
        raise NotImplementedError

    def kernel(self, x: Source, *args: Any) -> CheckKernel:
        from anyshape.kernel.loops import CheckKernel

        loops, index = loop_nest("k", x.sizes)
        value = cast(x.at(index), DType.int64)
        offends = self.offends(value, *args)
        offender = select(offends, value, identity_of("maximum", DType.int64))
        return CheckKernel(reduce("maximum", loops, offends), reduce("maximum", loops, offender))


@primitive("prim::check_index(Tensor index, SymInt size, bool from_either_end, str target) -> ()")
class CheckIndex(Check):
    def reference(self, result: None, index: Array, size: int, from_either_end: bool, target: str) -> None:
        offenders = index[(index >= size) | (index < (-size if from_either_end else 0))]
        if offenders.size:
            raise self.error_template(size, from_either_end, target).to_error({}, failing_value=offenders.max())

    def offends(self, index: Scalar, size: Size, from_either_end: bool, target: str) -> Scalar:
        lowest = index_value(size * -1 if from_either_end else 0)
        return apply("or", apply("lt", index, lowest), apply("le", index_value(size), index))

    def error_template(self, size: Size, from_either_end: bool, target: str) -> ErrorTemplate:
        template = "index {failing_value} is out of range for {} of size {}"
        fix = "correct the indices, or limit them as in `{x}.clamp(0, {2})`"
        return ErrorTemplate(OutOfRangeError, template, (target, size, size - 1), fix=fix)


@primitive("prim::check_divisor(Tensor divisor) -> ()")
class CheckDivisor(Check):
    def error_template(self) -> ErrorTemplate:
        fix = "keep zeros out of the divisor, as in `{x} + ({x} == 0)`"
        return ErrorTemplate(DivisionByZeroError, "integer division by zero", (), fix=fix)
