"""Python's operators on tensors, and the methods that stand for operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from anyshape.dispatch import Operator
from anyshape.shapes import SymInt
from anyshape.tensor.dtype import DType
from anyshape.tensor.lookup import named_operator, public_operator
from anyshape.tensor.modes import is_grad_enabled
from anyshape.tensor.options import CPU

TensorT = TypeVar("TensorT", bound="Methods")
_IN_PLACE_NAMES = """
    abs add bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max clamp_min cos cosh cumsum div erf exp
    expm1 floor floor_divide fmod index_add index_copy lerp log log1p log2 logical_and logical_not logical_or
    logical_xor masked_fill mul neg pow reciprocal relu remainder round rsqrt scatter scatter_add sigmoid sign sin sinh
    sqrt square sub tan tanh tril triu trunc
"""
_IN_PLACE = frozenset(_IN_PLACE_NAMES.split())


def _binary(name: str, reflected: bool = False) -> Callable[[TensorT, Any], TensorT]:
    call: Any = None  # The operator is defined after this class.

    def method(self: TensorT, other: Any) -> TensorT:
        nonlocal call
        if type(other) is not type(self) and not isinstance(other, _OPERANDS):
            return NotImplemented
        if call is None:
            call = named_operator(name).call
        return call(other, self) if reflected else call(self, other)

    return method


def _arithmetic(name: str) -> tuple[Callable[[TensorT, Any], TensorT], ...]:
    """Returns the plain, the reflected and the in-place method."""
    return _binary(name), _binary(name, reflected=True), lambda x, other: _in_place(named_operator(name), x, other)


def _unary(name: str) -> Callable[[TensorT], TensorT]:
    return lambda x: named_operator(name)(x)


def _in_place(operator: Callable[..., TensorT], x: TensorT, /, *args: Any, **kwargs: Any) -> TensorT:
    before = x
    if is_grad_enabled() and any(getattr(one, "requires_grad", False) for one in (x, *args, *kwargs.values())):
        before = x.clone()  # The derivative may need the values that are about to be overwritten.
        args = tuple(before if one is x else one for one in args)
    return x._update(operator(before, *args, **kwargs))


class Methods:
    """The part of `Tensor` that is written in terms of operators."""

    __slots__ = ()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    __add__, __radd__, __iadd__ = _arithmetic("prim::add")
    __sub__, __rsub__, __isub__ = _arithmetic("prim::sub")
    __mul__, __rmul__, __imul__ = _arithmetic("anyshape::mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("prim::div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("anyshape::floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("anyshape::remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("anyshape::pow")
    __matmul__, __rmatmul__ = _arithmetic("anyshape::matmul")[:2]  # As in PyTorch, `@=` makes a new tensor.
    __and__, __rand__, __iand__ = _arithmetic("anyshape::bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("anyshape::bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("anyshape::bitwise_xor")
    __eq__ = _binary("anyshape::eq")  # type: ignore[assignment]
    __ne__ = _binary("anyshape::ne")  # type: ignore[assignment]
    __lt__ = _binary("anyshape::lt")
    __le__ = _binary("anyshape::le")
    __gt__ = _binary("anyshape::gt")
    __ge__ = _binary("anyshape::ge")
    __neg__ = _unary("anyshape::neg")
    __abs__ = _unary("anyshape::abs")
    __invert__ = _unary("anyshape::bitwise_not")
    __hash__ = object.__hash__

    def __pos__(self) -> Self:
        return self

    def __reversed__(self) -> Self:
        return self.flip([0])

    def __contains__(self, value: Any) -> bool:
        return bool(self.eq(value).any())

    @property
    def T(self) -> Self:
        return self.permute(tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Self:
        return self.transpose(-2, -1)

    def to(self, *args: Any, non_blocking: bool = False, **options: Any) -> Self:
        for argument in args:
            if isinstance(argument, Methods):
                options.update(dtype=argument.dtype, device=argument.device)
            else:
                options["device" if isinstance(argument, str) else "dtype"] = argument
        return named_operator("anyshape::to")(self, **options)

    def cpu(self) -> Self:
        return self.to(CPU)

    def cuda(self, device: int | str = "cuda") -> Self:
        return self.to(device if isinstance(device, str) else f"cuda:{device}")

    @property
    def is_cuda(self) -> bool:
        return self.device.startswith("cuda")

    def where(self, condition: Self, other: Any) -> Self:
        return named_operator("anyshape::where")(condition, self, other)

    def equal(self, other: Self) -> bool:
        return self.shape == other.shape and bool(self.eq(other).all())

    def allclose(self, other: Self, *args: Any, **kwargs: Any) -> bool:
        return bool(self.isclose(other, *args, **kwargs).all())

    def addcmul_(self, left: Self, right: Self, *, value: float = 1) -> Self:
        return _in_place(lambda x, left, right: x + value * left * right, self, left, right)

    def addcdiv_(self, left: Self, right: Self, *, value: float = 1) -> Self:
        return _in_place(lambda x, left, right: x + value * left / right, self, left, right)

    def normal_(self, mean: float = 0, std: float = 1) -> Self:
        return self.copy_(self.randn_like() * std + mean)

    def uniform_(self, low: float = 0, high: float = 1) -> Self:
        return self.copy_(self.rand_like() * (high - low) + low)

    def _update(self, result: Self) -> Self:
        return named_operator("prim::update_")(self, result)


_OPERANDS = (Methods, int, float, SymInt, np.ndarray, np.generic)
_WRITTEN_OUT = frozenset(vars(Methods))


def add_method(operator: Operator) -> None:
    """Adds `anyshape::name` as `tensor.name` if it takes a tensor first, and `tensor.name_` if it can be in place."""
    namespace, _, name = operator.full_name.partition(".")[0].partition("::")
    if namespace != "anyshape" or not operator.takes_tensor_first or name in _WRITTEN_OUT:
        return

    def overloaded(*args: Any, **kwargs: Any) -> Any:
        return public_operator(name)(*args, **kwargs)  # type: ignore[misc]

    def first_call(*args: Any, **kwargs: Any) -> Any:
        if vars(Methods)[name] is first_call:
            setattr(Methods, name, operator.call)
        return operator.call(*args, **kwargs)

    is_alone = operator.name == name and not hasattr(Methods, name)
    setattr(Methods, name, first_call if is_alone else overloaded)
    if name in _IN_PLACE:
        out_of_place = operator if is_alone else overloaded
        setattr(Methods, f"{name}_", lambda *args, **kwargs: _in_place(out_of_place, *args, **kwargs))


CONVERSION_METHODS = {
    DType.bool: "bool", DType.uint8: "byte", DType.int8: "char", DType.int16: "short", DType.int32: "int",
    DType.int64: "long", DType.float16: "half", DType.bfloat16: "bfloat16", DType.float32: "float",
    DType.float64: "double",
}  # fmt: skip


def _add_conversions() -> None:
    def converter(dtype: DType) -> Callable[[Methods], Methods]:
        return lambda x: x.to(dtype)

    for dtype, name in CONVERSION_METHODS.items():
        setattr(Methods, name, converter(dtype))


_add_conversions()
