"""A case is a program as text, with its weights, its calls and the way in which it is compiled."""

import math
import re
from typing import NamedTuple

import torch
import torch.nn.functional as F

_VALUE = re.compile(r"\b[vw]\d+\b")
_NARROW = re.compile(r"torch\.(bfloat16|float16|float32)")


class Data(NamedTuple):
    """A tensor of small whole numbers, on which sums and products are exact in any order."""

    shape: tuple
    dtype: torch.dtype
    seed: int
    fill: str = "small"
    layout: str = "dense"

    def __str__(self):
        return f"Data{tuple(self)}.make()"

    def make(self, memory=torch.empty):
        elements = self._elements().to(self.dtype)
        if self.layout == "dense" or not self.shape:
            return memory(self.shape, dtype=self.dtype).copy_(elements)
        if self.layout == "spaced":
            return memory((*self.shape[:-1], 2 * self.shape[-1]), dtype=self.dtype)[..., 1::2].copy_(elements)
        axis = {"transposed": 0, "channels last": min(1, len(self.shape) - 1)}[self.layout]
        return memory(elements.movedim(axis, -1).shape, dtype=self.dtype).movedim(-1, axis).copy_(elements)

    def _elements(self):
        generator = torch.Generator().manual_seed(self.seed)

        def draw(low, high, shape=self.shape):
            return torch.randint(low, high + 1, shape, generator=generator)

        if self.fill in ("left", "right"):
            rows, length = self.shape
            mask = torch.arange(length) < draw(0, length + 1, (rows, 1))
            return mask if self.fill == "right" else mask.flip(1)
        if self.fill == "flags" or self.dtype is torch.bool:
            return draw(0, 2) > 0
        if self.fill == "special" and self.dtype.is_floating_point:
            return torch.tensor([math.nan, math.inf, -math.inf, *[-2, -1, 0, 1, 2] * 12])[draw(0, 62)]
        return draw(*{"signs": (-1, 1), "positive": (1, 4)}.get(self.fill, (-3 * self.dtype.is_signed, 3)))


class Step(NamedTuple):
    """`kind` says what rounding does to it, and is one of those in `steps.py`."""

    name: str
    text: str
    kind: str

    def __str__(self):
        return self.text if self.kind == "write" else f"{self.name} = {self.text}"

    @property
    def operands(self):
        return list(dict.fromkeys(_VALUE.findall(self.text)))


class Case(NamedTuple):
    calls: tuple  # Each maps the parameters' names to their data.
    weights: dict
    steps: tuple = ()
    results: tuple = ()
    padding: str | None = None  # The mask's name.
    carries: bool = False  # Whether each call's first result is the next one's first argument.
    has_gradients: bool = False
    hints: tuple = ()  # Of a parameter's name, an axis and a size.
    constants: tuple = ()  # Of a parameter's name and an axis that is marked static.
    shapes: str = "dynamic"
    target: str | None = None
    guards: str | None = None  # Which end of each buffer touches a guard page.
    splits_early: bool = False  # Whether small tensors are split between tasks as large ones are.
    compiles_quickly: bool = False  # Whether LLVM turns the same IR into machine code without optimising it.
    emits_aarch64: bool = False

    @property
    def source(self):
        lines = [*map(str, self.steps), f"return [{', '.join(self.results)}]"]
        return "\n    ".join([f"def program({', '.join(self.calls[0])}):", *lines])

    def in_float64(self, call):
        """With that call alone."""

        def widened(tensors):
            floats = {name: x for name, x in tensors.items() if x.dtype.is_floating_point}
            return tensors | {name: x._replace(dtype=torch.float64) for name, x in floats.items()}

        texts = (_NARROW.sub("torch.float64", step.text).replace(".float()", ".double()") for step in self.steps)
        steps = tuple(step._replace(text=text) for step, text in zip(self.steps, texts, strict=True))
        return self._replace(calls=(widened(call),), weights=widened(self.weights), steps=steps)

    def function(self, weights):
        namespace = {"torch": torch, "F": F, "math": math, **weights}
        exec(self.source, namespace)
        return namespace["program"]

    def __str__(self):
        """As a script, to be run in the folder of the tests."""
        options = {name: getattr(self, name) for name, usual in self._field_defaults.items() if name not in
                   ("steps", "results") and getattr(self, name) != usual}  # fmt: skip
        lines = ["import math, torch, anyshape, torch.nn.functional as F", "from fuzz.cases import Data"]
        lines += [f"{name} = {data}" for name, data in self.weights.items()]
        lines += [
            self.source,
            f"# {options}",
            f"fast = anyshape.compile(program, shapes={self.shapes!r}, padding={self.padding!r}, strict=True)",
        ]
        for number, call in enumerate(self.calls):
            arguments = list(map(str, call.values()))
            if self.carries and number:
                arguments[0] = "results[0]"
            lines.append(f"results = fast({', '.join(arguments)})")
        return "\n".join(lines)
