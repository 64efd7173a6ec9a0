"""The two ways to define an operator: as a primitive, which graphs record, or as a composite of others."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Literal

import numpy as np

from anyshape.dispatch import Alias, Key, Operator, define
from anyshape.kernel import Scalar
from anyshape.tensor import Tensor, TensorOptions, TensorType, convert_array
from anyshape.tensor.options import OPTIONS_SCHEMA

Aliasing = Literal["never", "maybe", "always"]


class Pattern(Enum):
    """How a primitive reads its operands. This is all that fusion knows of it."""

    POINTWISE = auto()  # Each at the result's own index, after broadcasting.
    VIEW = auto()  # One element of one operand, with no arithmetic.
    GATHER = auto()  # Any element of any operand.
    CONCATENATE = auto()  # Each element at most once.
    REDUCE = auto()
    CHECK = auto()  # No result: it may raise.
    MATMUL = auto()
    ATTENTION = auto()
    DECOMPOSED = auto()  # Recorded whole, and replaced by a pass.


class Primitive:
    """Each method takes the operator's arguments after its own. Only the tensors among them differ."""

    pattern: Pattern
    operator: Operator
    # Whether eager PyTorch's result shares memory with the first argument; "maybe" depends on strides.
    aliases: Aliasing = "never"

    def shape(self, *args: Any, **kwargs: Any) -> TensorType | None:
        """Checks the arguments and gives the result's type. Tensors are `Typed`, with any kind of size."""
        raise NotImplementedError

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """`(result type, ...)`, with tensors as NumPy arrays. It is the eager kernel, and the oracle of the rest."""
        raise NotImplementedError

    def lower(self, *args: Any, **kwargs: Any) -> Scalar:
        """`(result type, index, ...)`, with tensors as `Source`: the element of the result at that index."""
        raise NotImplementedError

    def decompose(self, *args: Any, **kwargs: Any) -> Tensor:
        """The result in terms of other operators."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.operator.name


PRIMITIVES: dict[Operator, Primitive] = {}


def register_primitive(schema: str, definition: Primitive, numbers_as_tensors: bool = False) -> Operator:
    operator = definition.operator = define(schema, numbers_as_tensors)
    PRIMITIVES[operator] = definition

    def run_reference(*args: Any) -> Tensor | None:
        result = definition.shape(*args)
        with np.errstate(all="ignore"):
            array = definition.reference(result, *map(_arrays, args))
        if result is None:
            return None
        array = convert_array(array, result.dtype)
        shares_memory = definition.aliases != "never" and np.may_share_memory(array, args[0].numpy())
        return Tensor(array, args[0]._writes if shares_memory else None)

    operator.register(Key.CPU, run_reference)
    return operator


def primitive(schema: str, numbers_as_tensors: bool = False) -> Callable[[type[Primitive]], type[Primitive]]:
    def decorate(definition: type[Primitive]) -> type[Primitive]:
        definition.operator = register_primitive(schema, definition(), numbers_as_tensors)
        return definition

    return decorate


def composite(schema: str, numbers_as_tensors: bool = False) -> Callable[[Callable[..., Any]], Operator]:
    """`OPTIONS` at the end of the arguments stands for the tensor options, which reach the kernel as one value."""

    def decorate(kernel: Callable[..., Any]) -> Operator:
        def pack_options(*args: Any) -> Any:
            return kernel(*args[:-4], TensorOptions(*args[-4:]))

        operator = define(schema.replace("OPTIONS)", f"{OPTIONS_SCHEMA})"), numbers_as_tensors)
        operator.register(Alias.CompositeImplicitAutograd, pack_options if "OPTIONS)" in schema else kernel)
        return operator

    return decorate


def _arrays(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_arrays, argument))
    return argument.numpy() if isinstance(argument, Tensor) else argument
