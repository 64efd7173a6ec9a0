"""Random layers under `precision=`, against eager PyTorch in float64.

Each result's row must be within a bound of the size that its sums have, so one wrong row or column shows.
"""

import copy
import os
import random
import tempfile
import traceback
from collections import Counter
from itertools import groupby

import torch
from backends.integer_tiles import TARGETS
from fuzz.checking import Verdict
from fuzz.sweeping import in_child
from torch import nn
from torch.nn import functional

import anyshape

BOUNDS = {"int16": 0.002, "int8": 0.07, "int4": 0.3}
_BATCH = 50  # Seeds for each process. Every second has three threads.
_WIDTHS = 16, 17, 31, 32, 48, 50, 64, 80, 96, 127, 128, 144, 200, 320, 384, 448, 1001, 1536
_VIEWS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "flipped": lambda x: x.flip(-1),
    "later rows": lambda x: x[..., 1:, :],
}
_EPILOGUES = {
    "none": lambda y: y,
    "relu": torch.relu,
    "abs": torch.abs,
    "transposed": lambda y: y.transpose(0, -1).contiguous().transpose(0, -1),
    "half again": lambda y: y - y.roll(1, -1) / 2,
}


class Layers(nn.Module):
    """Returns results with their outputs on the last axis."""

    def __init__(self, draw):
        super().__init__()
        self.kind = draw.choice(["linear", "linear", "siblings", "convolution", "convolution", "table"])
        self.view, self.epilogue = draw.choice(list(_VIEWS)), draw.choice(list(_EPILOGUES))
        self.inputs, outputs = draw.choice(_WIDTHS), [draw.choice(_WIDTHS) for _ in range(3)]
        if self.kind == "convolution":
            self.rank, self.inputs = draw.choice([1, 2, 2, 3]), draw.choice(_WIDTHS[:9])
            kernel, stride, dilation = ([draw.randint(1, most) for _ in range(self.rank)] for most in (3, 2, 2))
            padding, kind = [draw.randint(0, 2) for _ in kernel], getattr(nn, f"Conv{self.rank}d")
            self.layers = nn.ModuleList([kind(self.inputs, outputs[0], kernel, stride, padding, dilation, bias=False)])
        elif self.kind == "table":
            self.layers = nn.ModuleList([nn.Embedding((1 << 18) // self.inputs + draw.randint(1, 99), self.inputs)])
        else:
            counts = outputs if self.kind == "siblings" else outputs[:1]
            self.layers = nn.ModuleList(nn.Linear(self.inputs, count, bias=False) for count in counts)

    def extra_repr(self):
        return f"{self.kind}, {self.view}, {self.epilogue}"

    def sums(self, x):
        if self.kind == "table":
            rows = self.layers[0](x)
            is_tied = self.view != "plain"
            return [rows, functional.linear(rows.flip(-1), self.layers[0].weight)] if is_tied else [rows]
        if self.kind == "convolution":
            return [self.layers[0](x if self.view == "later rows" else _VIEWS[self.view](x)).movedim(1, -1)]
        x = _VIEWS[self.view](x)
        return [layer(x) for layer in self.layers]

    def forward(self, x):
        return [_EPILOGUES[self.epilogue](y) for y in self.sums(x)]

    def argument(self, draw, is_first):
        batch, rows = draw.choice([1, 2, 3] if is_first else [0, 1, 1, 2, 5]), draw.choice([2, 3, 7, 16, 33, 150])
        if self.kind == "table":
            return torch.randint(self.layers[0].num_embeddings, (batch, min(rows, 33)))
        if self.kind == "convolution":
            x = torch.randn(batch, self.inputs, *(draw.randint(5, 27 // self.rank) for _ in range(self.rank)))
            x *= 10 ** (torch.rand(batch, 1, *x.shape[2:]) * 4 - 2)
        else:
            x = torch.randn(batch, rows, self.inputs) * 10 ** (torch.rand(batch, rows, 1) * 24 - 12)
            x[..., draw.randrange(self.inputs)] *= draw.choice([1, 5])
        if x.numel() and draw.random() < 0.4:
            x.view(-1)[draw.randrange(x.numel())] = draw.choice([torch.nan, torch.inf, -torch.inf, 0])
        return x.relu() if draw.random() < 0.3 else x


def _compare(function, model, x, precision):
    exact = copy.deepcopy(model).double()
    wide = x.double() if x.is_floating_point() else x
    for got, wanted, sums in zip(function(x), exact(wide), exact.sums(wide), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, torch.float32)
        is_finite = sums.isfinite().all(-1)
        assert got[~is_finite].isnan().all(), "a row that is not finite did not reach its result"
        errors, sizes = (got - wanted)[is_finite].norm(dim=-1), sums[is_finite].norm(dim=-1)
        assert (errors <= BOUNDS[precision] * sizes).all(), f"a row is off by {(errors / sizes).nan_to_num().max():.3}"


def check(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model, precision = Layers(draw).requires_grad_(False), draw.choice(list(BOUNDS))
    os.environ["ANYSHAPE_CPU_TARGET"] = target = draw.choice(TARGETS)
    try:
        fast = anyshape.compile(model, precision=precision, strict=True)
        for number in range(4):
            if number == 3:
                model.layers[-1].weight.normal_()
            _compare(fast, model, x := model.argument(draw, number == 0), precision)
        assert "weights are int" in str(fast.explain())
        if draw.random() < 0.3:
            with tempfile.TemporaryDirectory() as folder:
                anyshape.save(fast, path := f"{folder}/layers.anyshape")
                os.environ["ANYSHAPE_CPU_TARGET"] = draw.choice(TARGETS)
                _compare(anyshape.load(path), model, x, precision)
    except Exception as error:
        detail = "".join(traceback.format_exception(error, limit=-3))
        return Verdict(type(error).__name__, f"{precision} on {target}: {model}\n{detail}")
    return Verdict("right")


def sweep(seeds):
    counts = Counter()
    while seeds:
        batch = list(next(groupby(seeds, lambda seed: seed // _BATCH))[1])
        os.environ["ANYSHAPE_NUM_THREADS"] = "3" if batch[0] // _BATCH % 2 else "1"
        for verdict in in_child(map, check, batch):
            seed, *seeds = seeds
            counts[verdict.kind] += 1
            if verdict.is_failure:
                print(f"# Seed {seed}, {verdict.kind}: {verdict.detail}", flush=True)
        print(f"# Through seed {seed}:", ", ".join(f"{n} {kind}" for kind, n in counts.most_common()), flush=True)
    return counts
