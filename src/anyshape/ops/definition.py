"""The two ways to define an operator: as a primitive, which graphs record, or as a composite of others."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import copy_context
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Literal

import numpy as np

from anyshape.dispatch import Alias, Key, Operator, adjust_keys, define_built_in
from anyshape.gpu import device_named
from anyshape.kernel import Scalar
from anyshape.ops.placement import chosen_device, placed_on
from anyshape.tensor import Tensor, TensorOptions, TensorType, convert_array
from anyshape.tensor.core import Origin
from anyshape.tensor.methods import add_method
from anyshape.tensor.modes import refuse_while_tracing
from anyshape.tensor.options import CUDA, META, OPTIONS_SCHEMA

Aliasing = Literal["never", "maybe", "always"]


class Pattern(Enum):
    """How a primitive reads its operands. Fusion and scheduling group primitives by it."""

    POINTWISE = auto()  # Reads each operand at the result's index, after broadcasting.
    VIEW = auto()  # Reads one element of one operand, with no arithmetic.
    GATHER = auto()  # Reads any element of any operand.
    CONCATENATE = auto()  # Reads each element at most once.
    REDUCE = auto()
    CHECK = auto()  # Has no result, and may raise.
    MATMUL = auto()
    CONVOLUTION = auto()  # One that has a kernel of its own.
    ATTENTION = auto()
    SCATTER = auto()  # Copies the first operand, and overwrites some elements.
    SEQUENTIAL = auto()  # Reads each element once, in order along an axis.
    READ = auto()  # Has no tensor result: the operand's elements become symbols.
    LOOP = auto()  # The start or the end of a body that runs many times.
    OPAQUE = auto()  # Run by Python, on whole tensors.
    DECOMPOSED = auto()  # Recorded whole, and replaced by a pass.


# NumPy keeps its error settings in a context variable. Running in a copy of this costs a tenth of `errstate`.
with np.errstate(all="ignore"):
    _QUIET = copy_context()

_result_types: dict[Hashable, TensorType | None] = {}
_MOST_RESULT_TYPES = 4096


def quietly(function: Callable[..., Any], *args: Any) -> Any:
    """Runs NumPy code with no warnings about overflow or NaN, as PyTorch gives none."""
    return _QUIET.copy().run(function, *args)


class Primitive:
    """An operator that graphs record. Each method takes its own arguments and then the operator's."""

    pattern: Pattern
    operator: Operator
    # Whether eager PyTorch's result shares memory with the first argument; "maybe" depends on strides.
    aliases: Aliasing = "never"
    # Whether the derivative reads the values of the arguments or the result, and not only their shapes.
    derivative_reads_values = True

    def shape(self, *args: Any, **kwargs: Any) -> TensorType | None:
        """Checks the arguments and gives the result's type. Tensors are `Typed`, with any kind of size."""
        raise NotImplementedError

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(result type, ...)` with NumPy arrays. It is the eager kernel, and the oracle of the others."""
        raise NotImplementedError

    def lower(self, *args: Any, **kwargs: Any) -> Scalar:
        """Takes `(result type, index, ...)` with `Source` tensors, and returns the result's element there."""
        raise NotImplementedError

    def derivative(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(position, gradient, result, ...)`. Returns that argument's gradient, or one for each in a list.

        Autograd sums it over the axes that were broadcast, and converts its dtype.
        """
        raise NotImplementedError

    def decompose(self, *args: Any, **kwargs: Any) -> Tensor:
        """Returns the result in terms of other operators."""
        raise NotImplementedError

    def cpu_kernel(self) -> Callable[..., Any]:
        return self.run

    def run(self, *args: Any) -> Any:
        # Cache the shape rule: it sees only types, and costs more than the arithmetic on a small tensor.
        call = (self, *map(_type_of, args))
        kind = _result_types.get(call)
        if kind is None:
            if len(_result_types) >= _MOST_RESULT_TYPES:
                _result_types.clear()
            kind = _result_types[call] = self.shape(*args)
        array = _QUIET.copy().run(self.reference, kind, *map(_arrays, args))
        if kind is None:
            return None
        result = Tensor(convert_array(array, kind.dtype))
        is_view = self.aliases == "always" or (self.aliases == "maybe" and np.may_share_memory(array, args[0].numpy()))
        return self.as_view(result, *args) if is_view else result

    def run_without_data(self, *args: Any) -> Any:
        """The Meta kernel."""
        kind = self.shape(*args)
        result = None if kind is None else Tensor._without_data(kind, Key.Meta.bit)
        return self.as_view(result, *args) if result is not None and self.aliases == "always" else result

    def as_view(self, result: Tensor, source: Tensor, *options: Any) -> Tensor:
        result._become_view(Origin(source, self, options), source._memory)
        return result

    def __repr__(self) -> str:
        return self.operator.name


PRIMITIVES: dict[Operator, Primitive] = {}


def register_primitive(schema: str, definition: Primitive, numbers_as_tensors: bool = False) -> Operator:
    operator = definition.operator = define_built_in(schema, numbers_as_tensors)
    PRIMITIVES[operator] = definition
    add_method(operator)

    run = definition.cpu_kernel()
    operator.provide(Key.CPU, run)
    operator.provide(Key.Meta, lambda *args: definition.run_without_data(*args))
    if numbers_as_tensors or "Tensor" not in schema.partition("(")[2].partition(") ->")[0]:
        operator.provide(Key.Undefined, run)
    return operator


def primitive(schema: str, numbers_as_tensors: bool = False) -> Callable[[type[Primitive]], type[Primitive]]:
    def decorate(definition: type[Primitive]) -> type[Primitive]:
        definition.operator = register_primitive(schema, definition(), numbers_as_tensors)
        return definition

    return decorate


def composite(schema: str, numbers_as_tensors: bool = False) -> Callable[[Callable[..., Any]], Operator]:
    def decorate(kernel: Callable[..., Any]) -> Operator:
        operator = define_built_in(schema, numbers_as_tensors)
        operator.provide(Alias.CompositeImplicitAutograd, kernel)
        add_method(operator)
        return operator

    return decorate


def with_options(schema: str) -> Callable[[Callable[..., Tensor]], Operator]:
    """Defines a composite with tensor options. `OPTIONS` marks them in the schema; the kernel gets them packed, last.

    An operator that makes a new tensor also takes `requires_grad`.
    """
    is_factory = schema.endswith("-> Tensor")

    def decorate(kernel: Callable[..., Tensor]) -> Operator:
        def unpacked(*args: Any) -> Tensor:
            *given, dtype, layout, device, pin_memory = args[:-1] if is_factory else args
            like = given[0] if given and isinstance(given[0], Tensor) else None
            device = device or (chosen_device() if like is None else like.device)
            options = TensorOptions(dtype, layout, device, pin_memory)
            if device == META:
                refuse_while_tracing("the meta device", "use the cpu")
            with adjust_keys(include=Key.Meta.bit if device == META else 0):
                is_placed = device and (device.startswith(CUDA) or chosen_device())
                result = _run_placed(kernel, given, options) if is_placed else kernel(*given, options)
            return result.requires_grad_() if is_factory and args[-1] else result

        options_text = OPTIONS_SCHEMA + ", bool requires_grad=False" * is_factory
        return composite(schema.replace("OPTIONS", options_text))(unpacked)

    return decorate


def _run_placed(kernel: Callable[..., Tensor], given: list[Any], options: TensorOptions) -> Tensor:
    name = str(options.device)
    name = device_named(name).name if name.startswith(CUDA) else name.partition(":")[0]
    with placed_on(name):
        return kernel(*given, replace(options, device=name))


def _type_of(argument: Any) -> tuple[Any, ...]:
    """Returns a hashable key of all that a shape rule can see of the argument."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.sizes
    return tuple(map(_type_of, argument)) if type(argument) is tuple else (type(argument), argument)


def _arrays(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument._read("an operator")
    return tuple(map(_arrays, argument)) if type(argument) is tuple else argument
