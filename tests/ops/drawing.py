"""Draws the arguments of an operator from its schema: by an argument's name if that is known, or else by its type."""

import math
import random
from typing import NamedTuple

import numpy as np
import torch

import anyshape

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SHAPES = [(3, 5), (2, 3, 5), (19,), (), (1, 7), (0, 3), (3, 1, 2), (2, 0, 3), (1,), (3, 3), (0,), (2, 3, 1, 5)]
LAYOUTS = ["contiguous", "transposed", "stepped", "expanded"]
# Spread values have no ties. Coarse ones have ties and zeros. Unit ones lie between 0 and 1.
VALUES = ["spread", "coarse", "special"]
OMIT = object()  # Leaves an argument to its default.


class NoSamples(AssertionError):
    def __init__(self, operator, cause, example):
        super().__init__(f'{cause}: add to tests/ops/entries.py a line like "{operator.name}": entry({example})')


class Setting(NamedTuple):
    """All that decides a sample. The shape and the dtype are those of the first tensor."""

    dtype: torch.dtype
    shape: tuple
    layout: str
    values: str
    seed: int


class Draw:
    """What a recipe is given. The arguments drawn so far are its attributes, and the first tensor is also `x`."""

    def __init__(self, setting, takes_numbers):
        self.dtype, self.shape, self.layout, self.values, seed = setting
        self.rank, self.takes_numbers, self.x = len(self.shape), takes_numbers, None
        # A separate generator, so that other sizes give the same choices.
        self._choices, self._data = random.Random(seed), np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[int(self._choices.random() * len(choices))]

    def rarely(self, rare, usual):
        return rare if self._choices.random() < 0.1 else usual

    def tensor(self, *shape, dtype=None, values=None):
        dtype, values = dtype or self.dtype, values or self.values
        if dtype is torch.bool:
            data = self._data.random(shape) < 0.5
        elif not dtype.is_floating_point:
            low, high = (0 if dtype is torch.uint8 else -7), 8
            data = self._data.integers(low, high, shape)
            if values == "spread":
                data = np.where(data == 0, high, data)
        elif values == "unit":
            data = self._data.uniform(0.1, 0.9, shape)
        elif values == "spread":
            data = self._data.uniform(-3, 3, shape)
        else:
            data = self._data.integers(-4, 5, shape) / 2
            if values == "special":
                special = self._data.choice([math.nan, math.inf, -math.inf, -0.0], shape)
                data = np.where(self._data.random(shape) < 0.25, special, data)
        return self.laid_out(torch.tensor(data).to(dtype))

    def laid_out(self, x):
        if self.layout == "transposed":
            order = list(reversed(range(x.ndim)))
            return x.permute(order).contiguous().permute(order)
        if self.layout == "stepped":
            return torch.stack([torch.ones_like(x), x], -1)[..., 1]
        return x[:1].expand(x.shape) if self.layout == "expanded" and x.ndim else x

    def indices(self, size, *shape, distinct_along=None):
        """Draws indices below `size`, but for a rare sample."""
        data = self._data.integers(0, max(size, 1), shape)
        if distinct_along is not None and shape:
            data = self._data.random(shape).argsort(distinct_along)
        return torch.tensor(data + self.rarely(size, 0)).to(self.pick(torch.int64, torch.int64, torch.int32))

    def mask(self, *shape):
        return self.tensor(*shape, dtype=torch.bool)

    def partner_shape(self):
        """Draws a shape that broadcasts with the first tensor's, but for a rare sample."""
        shape = self.shape
        return self.rarely((2, 4), self.pick(shape, shape, shape, shape[1:], (*shape[:-1], 1), (), (2, *shape)))

    def number(self):
        return self.pick(2, 3, 0, -1, 1, 0.5, -1.5, 2.0)

    def operand(self):
        if self.x is None:
            return self.tensor(*self.shape)
        dtype = self.pick(self.dtype, self.dtype, self.dtype, self.pick(*DTYPES))
        tensor = self.tensor(*self.partner_shape(), dtype=dtype)
        return self.pick(tensor, tensor, self.number()) if self.takes_numbers else tensor

    def axis(self):
        """Draws a dimension that is in range, but for a rare sample."""
        span = max(self.rank, 1)
        return self.rarely(span, self.pick(*range(-span, span)))

    def axes(self):
        return [self.axis() for _ in range(self.pick(1, 1, 2))]

    def per_axis(self, *choices):
        """A list as long as the schema says."""
        return [self.pick(*choices) for _ in range(self.list_length)]

    def size(self, dim):
        return self.shape[dim % self.rank] if self.rank else 1

    def resized(self, dim, size):
        return [size if axis == dim % self.rank else own for axis, own in enumerate(self.shape)]


# The key is "Type name", or a type alone. `Type` is written with no `?`, alias mark or list length.
RECIPES = {
    "Tensor": Draw.operand,
    "Tensor[]": lambda d: [d.tensor(*d.shape, dtype=d.rarely(torch.int32, None)) for _ in range(d.pick(1, 2, 3))],
    "Tensor mask": lambda d: d.mask(*d.partner_shape()),
    "Tensor condition": lambda d: d.mask(*d.partner_shape()),
    "Tensor index": lambda d: d.indices(d.size(d.dim), *d.resized(d.dim, d.pick(0, 1, 3, 4))),
    "Tensor weight": lambda d: d.tensor(*d.shape[-1:]),
    "Tensor bias": lambda d: d.tensor(*d.shape[-1:]),
    "Tensor value": lambda d: d.pick(d.number(), d.tensor()),
    "bool": lambda d: d.pick(True, False),
    "int": lambda d: d.pick(0, 1, 2, 3, -1),
    "SymInt": lambda d: d.pick(0, 1, 2, 3, -1),
    "float": lambda d: d.pick(0.5, 1.0, 2.0, 3.0),
    "Scalar": Draw.number,
    "ScalarType": lambda d: d.pick(*FLOATS if d.values == "special" else DTYPES),  # NaN is no particular integer.
    "Layout": lambda d: torch.strided,
    "Device": lambda d: "cpu",
    "bool pin_memory": lambda d: False,
    "bool requires_grad": lambda d: False,
    "float eps": lambda d: d.pick(1e-5, 0.25),
    "str reduction": lambda d: d.pick("none", "sum", "mean", d.rarely("median", "none")),
    "SymInt[] size": lambda d: d.rarely([2, -3], list(d.shape)),
    "SymInt[] normalized_shape": lambda d: list(d.shape[-1:]),
    "SymInt[] kernel_size": lambda d: d.per_axis(1, 2, 2, 3, 3),
    "SymInt[] output_size": lambda d: d.per_axis(1, 2, 3, 7),
    "SymInt[] padding": lambda d: d.per_axis(0, 1),
    "SymInt[] output_padding": lambda d: d.per_axis(0, 0, 0, 1),
    "SymInt[] stride": lambda d: d.per_axis(1, 2, 3),
    "int[] stride": lambda d: d.per_axis(1, 2, 3),
    "int[] dilation": lambda d: d.per_axis(1, 1, 2),
    "str padding": lambda d: d.pick("same", "valid"),
    **{f"int {name}": Draw.axis for name in ("dim", "dim0", "dim1", "dim2", "start_dim", "end_dim", "axis0", "axis1")},
    **{f"int[] {name}": Draw.axes for name in ("dim", "dims", "source", "destination")},
}


def _plain(kind):
    kind = kind.present
    return kind.name if kind.element is None else f"{_plain(kind.element)}[]"


def _recipe(operator, argument, own):
    kind = _plain(argument.type)
    if recipe := own.get(argument.name) or RECIPES.get(f"{kind} {argument.name}") or RECIPES.get(kind):
        return recipe
    raise NoSamples(operator, f"nothing says how to draw `{argument}`", f"{argument.name}=lambda d: d.pick(...)")


def draw(operator, recipes, setting):
    """The arguments by name, as PyTorch takes them. One with a default is given half of the time."""
    d, given = Draw(setting, operator._binder.numbers_as_tensors), {}
    for argument in operator.schema.arguments:
        d.list_length = argument.type.present.length
        value = _recipe(operator, argument, recipes)(d)
        if argument.has_default and argument.name not in recipes:
            value = d.pick(value, OMIT)
        if value is not OMIT:
            given[argument.name] = value
        if argument.name not in ("dtype", "layout", "shape", "size", "values", "indices", "tensor", "mask"):
            setattr(d, argument.name, argument.default if value is OMIT else value)
        if d.x is None and isinstance(value, torch.Tensor) and argument.name != "condition":
            d.x = value
    return given


def mapped(value, kind, replace):
    if isinstance(value, dict):
        return {name: mapped(item, kind, replace) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(item, kind, replace) for item in value]
    return replace(value) if isinstance(value, kind) else value


def tensors_in(value):
    found = []
    mapped(value, torch.Tensor | anyshape.Tensor, found.append)
    return found


def with_tensors(arguments, tensors):
    """`arguments`, with these in the places of its own tensors, or of `...`."""
    remaining = iter(tensors)
    return mapped(arguments, torch.Tensor | anyshape.Tensor | type(...), lambda _: next(remaining))


def copied(arguments):
    """Copies the tensors among the arguments, with the same strides."""

    def copy(x):
        return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())

    return mapped(arguments, torch.Tensor, copy)


def for_anyshape(arguments):
    arguments = mapped(copied(arguments), torch.Tensor, anyshape.from_dlpack)
    arguments = mapped(arguments, torch.dtype | torch.layout, lambda option: str(option).removeprefix("torch."))
    return arguments | ({"dtype": anyshape.DType[arguments["dtype"]]} if "dtype" in arguments else {})
