"""Values of a tensor as Python numbers. In a trace they are symbols, which the program binds as it runs."""

from __future__ import annotations

from typing import Any

from anyshape.dispatch import Key, define_built_in
from anyshape.errors import DataDependentError
from anyshape.ops.definition import PRIMITIVES, Pattern, Primitive, composite
from anyshape.ops.pointwise import convert
from anyshape.shapes import Size, eq, product, require, specialise, to_user
from anyshape.shapes.profiling import observe_numbers
from anyshape.tensor import DType, Tensor


class ReadNumbers(Primitive):
    """Reads an int64 or float64 vector of fixed length. With `most`, its values are known to lie in `[0, most]`."""

    pattern = Pattern.READ
    operator = define_built_in("prim::read_numbers(Tensor x, str name, SymInt? most=None) -> Scalar[]")


def _read_memory(x: Tensor, name: str, most: int | None) -> list[Any]:
    observe_numbers(numbers := x._values(name).tolist())
    return numbers


def _refuse(x: Tensor, name: str, most: Size | None) -> list[Any]:
    raise DataDependentError(f"the {name} depends on the data, which a meta tensor lacks")


PRIMITIVES[ReadNumbers.operator] = ReadNumbers()
ReadNumbers.operator.provide(Key.CPU, _read_memory)
ReadNumbers.operator.provide(Key.CUDA, _read_memory)
ReadNumbers.operator.provide(Key.Meta, _refuse)


def read_size(x: Tensor, name: str, most: Size | None = None) -> Size:
    """Reads the one integer in the tensor as a size."""
    (number,) = ReadNumbers.operator(convert(x, DType.int64).reshape(1), name, most)
    return number if type(number) is int else number.size


@composite("prim::elements(Tensor x) -> Scalar[]")
def elements(x: Tensor) -> list[Any]:
    """Returns the elements as numbers, in row-major order. The tensor's sizes are specialised."""
    count = product(map(specialise, x.sizes))
    wide = convert(x.detach(), DType.float64 if x.dtype.is_floating_point else DType.int64)
    numbers = ReadNumbers.operator(wide.reshape(count), "item", 1 if x.dtype is DType.bool else None) if count else []
    return [number != 0 for number in numbers] if x.dtype is DType.bool else numbers


@composite("prim::item(Tensor x) -> Scalar")
def item(x: Tensor) -> Any:
    require(eq(product(x.sizes), 1), "item() needs a tensor of one element, not shape {}", x.sizes)
    return elements(x.reshape(()))[0]


@composite("prim::tolist(Tensor x) -> Scalar[]")
def nested_lists(x: Tensor) -> Any:
    numbers = iter(elements(x))

    def nest(sizes: tuple[Size, ...]) -> Any:
        return [nest(sizes[1:]) for _ in range(to_user(sizes[0]))] if sizes else next(numbers)

    return nest(x.sizes)
