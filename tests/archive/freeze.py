"""Adds to what every later release is held to: `python tests/archive/freeze.py`.

It appends schemas that are new to schemas.txt, and writes the files of cases that are new to frozen/. It never changes
what is there, and nor may you: those stand for files that people already have. Expected results are eager PyTorch's.
"""

import functools
import math
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch.nn import functional

import anyshape
from anyshape.dispatch import all_operators
from anyshape.ops.quantization import Dequantize, Rotate

FROZEN, SCHEMAS = Path(__file__).with_name("frozen"), Path(__file__).with_name("schemas.txt")
CASES = {}


def our_schemas():
    schemas = (operator.schema for operator in all_operators())
    return [schema for schema in schemas if schema.name.partition("::")[0] in ("anyshape", "prim")]


def case(draw):
    """`draw(n)` gives the arguments by name, at a size. The function returns a list of tensors."""
    return lambda function: CASES.setdefault(function.__name__, (function, draw))[0]


def _floats(n):
    return {"x": torch.rand(n, 3) * 0.8 + 0.1, "y": torch.randn(n, 3) * 3}


@case(_floats)
def unary(x, y):
    functions = "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "asin", "acos", "atan", "tanh", "erf", "sigmoid"
    others = "floor", "ceil", "trunc", "round", "neg", "abs", "clone", "detach"
    return [*(getattr(x, name)() for name in functions), *(getattr(y, name)() for name in others), x.T.contiguous()]


@case(lambda n: {**_floats(n), "i": torch.randint(-9, 9, (n, 3)), "j": torch.randint(1, 5, (3,))})
def binary(x, y, i, j):
    floats = [
        x + y,
        x - y,
        x * y,
        y / x,
        x**y,
        x.atan2(y),
        x.maximum(y),
        x.minimum(y),
        torch.where(y > x, x, -math.inf),
    ]
    integers = [i // j, i.div(j, rounding_mode="trunc"), i % j, i.fmod(j), ~i, i & j, i | j, i ^ j]
    return [*floats, *integers, i == j, i != j, i < j, i <= j, i >= j, i.half(), y.to(torch.int8)]


@case(lambda n: {"i": torch.randint(-999, 999, (n, 3)), "j": torch.randint(-2, 70, (n, 3))})
def shifts(i, j):
    return [i << j, i >> j, i.byte() >> j.byte() % 9, i.int() << 3]


@case(lambda n: {**_floats(n), "i": torch.randint(n, (4,))})
def movement(x, y, i):
    patched, placed = x.clone(), x.clone()
    patched[::2] = y[::2]
    placed[i] = 5.0
    views = [x.T.reshape(-1), x.view(-1), x[:, None].expand(-1, 2, 3), x[1:, ::2], x.flip(0), (x @ y.T).diagonal()]
    made = [x.new_full((x.shape[0], 2), 1.5), torch.arange(x.shape[0]), functional.pad(x, (1, 2, 0, 1), value=-0.5)]
    return [*views, *made, torch.cat([x, y]), patched, placed, x[i], x.index_add(0, i, y[i])]


@case(_floats)
def reductions(x, y):
    whole = [x.sum(0), x.prod(1), y.amax(0), y.amin((0, 1)), y.softmax(0), y.log_softmax(1)]
    return [*whole, functional.layer_norm(y, [3], eps=0.01), y.cumsum(0), x.cumprod(0), *y.sort(0), *y.topk(2, 1)]


_WEIGHTS = torch.linspace(-1, 1, 36).sin().view(4, 1, 3, 3), torch.linspace(-2, 2, 24).cos().view(2, 3, 2, 2)


@case(lambda n: {"x": torch.randn(2, 2, n + 3, 6), "bias": torch.randn(n + 3, n + 3)})
def layers(x, bias):
    attend = functional.scaled_dot_product_attention
    return [
        attend(x, x.sin(), x.cos(), bias, scale=0.3),
        attend(x, x, x, is_causal=True),
        functional.conv2d(x, _WEIGHTS[0], stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
        functional.conv_transpose2d(x, _WEIGHTS[1], stride=2),
        functional.max_pool2d(x, 2),
        x[0, 0].unfold(0, 3, 2),
        functional.fold(x.flatten(2)[:, :, :3], (1, 4), (1, 2)),
    ]


_RECURRENT = torch.nn.GRU(3, 2, bidirectional=True).requires_grad_(False)


@case(_floats)
def data_and_loops(x, y):
    torch._assert_async((x > 0).all(), "x must be positive")
    count = (y > 0).sum().item()
    return [x[y > 0], (y > 0).nonzero(), x * y[0, 0].item(), torch.arange(count), *_RECURRENT(x)]


@case(lambda n: {"x": torch.randn(n), "k": n + 2, "f": 1 / n})
def numbers(x, k, f):
    n = x.shape[0]
    names = "acos", "asin", "atan", "cos", "cosh", "erf", "exp", "expm1", "log", "log10", "log1p", "log2", "sin", "sinh"
    reals = [getattr(math, name)(f) for name in (*names, "sqrt", "tan", "tanh")]
    reals += [math.atan2(f, n), f**0.3, -f, abs(f - 1), min(f, 0.2), max(f, 0.2), f + 1, f * k, n / k]
    whole = [
        math.floor(f * 13),
        math.ceil(f * 13),
        int(f * -13),
        round(f * 13),
        n * k // 3,
        k % 4,
        min(n, 5),
        max(n, 5),
    ]
    flags = [f == 2, f < 0.5, f <= 0.05]
    return [x * 0 + sum(value * (1 + i / 8) for i, value in enumerate(group)) for group in (reals, whole, flags)]


@case(_floats)
def rounding_to_float32(x, y):
    return [x + y * (x.shape[0] * np.float32(0.1))]


@case(_floats)
def branches(x, y):
    is_long = x.new_full((), x.shape[0]) > 5
    return [torch.cond(is_long, lambda: x * y, lambda: x - y)]


@case(lambda n: {"x": torch.randn(2, n, 4), "mask": torch.arange(n) < torch.tensor([[n], [2]])})
def padded(x, mask):
    return [x @ _WEIGHTS[0].view(4, 9) * mask[..., None]]


@case(lambda n: {"x": torch.randn(2, n + 8)})
def spectra(x):
    window = torch.hann_window(8)
    frames = torch.stft(x, 8, window=window, return_complex=True)
    return [frames.abs(), torch.istft(frames, 8, window=window), torch.fft.fft(x).imag, torch.fft.ifft(x).real]


class Result(NamedTuple):
    product: torch.Tensor
    rows: int


def freeze_structures(path):
    """Every field of the format that the cases leave out. test_compatibility.py has the results that it must give."""
    total, matrix = torch.zeros(2), torch.tensor([[1.0, 2], [3, 4]])
    turned = matrix.T
    typed = [torch.tensor([0, 1]).to(getattr(torch, dtype.name)) for dtype in anyshape.DType]

    def structures(batch, *rest, step, mode="sum", scale=0.5):
        x, (target,) = batch["x"], rest
        anyshape.check(x.shape[0] <= 9, "too many rows")
        total.add_(x.sum(0))
        target.reshape(-1)[::step] = scale
        fields = SimpleNamespace(total=total, same=target, half=step / 2, is_long=x.shape[0] > 3, typed=typed)
        return {"result": Result(x @ matrix @ turned, x.shape[0]), 1: [fields, None, mode, -math.inf]}

    fast, x = anyshape.compile(structures), torch.zeros(3, 2)
    anyshape.mark_dynamic(x, 0, hint_override=8)
    fast({"x": x}, torch.zeros(2, 3), step=2)
    anyshape.save(fast, path)


def freeze_integers(path):
    """The meaning of integer weights, which docs/format.md gives. They are added here, since a product would round."""
    scales, equalizer, x = torch.rand(3), torch.rand(720) + 0.5, torch.randn(3, 720)
    rotation = functools.reduce(torch.kron, (torch.eye(n, dtype=torch.float64) - 2 / n for n in (5, 3, 3, 4, 4)))
    levels = torch.tensor([-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127])
    words, whole, codes = (
        torch.randint(-999, 999, (3, 720)),
        torch.randint(-127, 128, (3, 720)),
        torch.randint(256, (3, 360)),
    )
    weights = [(words.short(), None), (whole.char(), equalizer), (codes.byte(), equalizer)]
    weights = [
        [y if y is None else anyshape.tensor(y.numpy()) for y in (values, scales / 64, own)] for values, own in weights
    ]
    decoded = levels[torch.cat([codes % 16, codes // 16], 1)]
    scaled = [values.double() * scales[:, None] / 64 for values in (words, whole, decoded)]
    expected = [x @ rotation.float(), x + scaled[0], *(x + one @ rotation * equalizer for one in scaled[1:])]

    def integers(x):
        return [Rotate.operator(x.reshape(3, 720)), *(x + Dequantize.operator(*weight) for weight in weights)]

    (fast := anyshape.compile(integers, shapes="static"))(anyshape.tensor(x.numpy()))
    anyshape.save(fast, path)
    tensors = {f"{n}.{key}": y.float().clone() for n in (0, 1) for key, y in [("x", x), *enumerate(expected)]}
    safetensors.torch.save_file(tensors, path.with_suffix(".calls"))


def freeze(name, function, draw):
    fast, tensors = anyshape.compile(function, padding="mask" if "mask" in draw(1) else None), {}
    fast(**draw(6))
    for number, size in enumerate([4, 9]):
        arguments = draw(size)
        for key, value in [*arguments.items(), *enumerate(function(**arguments))]:
            value = torch.tensor(value, dtype=torch.float64) if type(value) is float else torch.as_tensor(value)
            tensors[f"{number}.{key}"] = value.clone(memory_format=torch.contiguous_format)
    anyshape.save(fast, FROZEN / f"{name}.anyshape")
    safetensors.torch.save_file(tensors, FROZEN / f"{name}.calls")


def main():
    known = SCHEMAS.read_text().splitlines()
    with SCHEMAS.open("a") as file:
        file.writelines(f"{schema}\n" for schema in our_schemas() if str(schema) not in known)
    for name, (function, draw) in CASES.items():
        if not (FROZEN / f"{name}.anyshape").exists():
            freeze(name, function, draw)
            print(f"froze {name}")
    if not (FROZEN / "structures.anyshape").exists():
        freeze_structures(FROZEN / "structures.anyshape")
    if not (FROZEN / "integers.anyshape").exists():
        freeze_integers(FROZEN / "integers.anyshape")


if __name__ == "__main__":
    main()
