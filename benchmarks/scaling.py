"""How the time of a first call grows with the graph: each kind of program at one size, and at ten times that.

Times are the process's CPU time, with the disk cache off. A ratio above 10 means that some stage is not linear.
All results are checked against eager.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import anyshape

Case = tuple[Callable[..., Any], tuple[Any, ...]]
GROWTH = 10


def tensors(count: int) -> list[torch.Tensor]:
    return [torch.randn(3, 8) for _ in range(count)]


def written_rows(count: int) -> Case:
    def fill(x: torch.Tensor) -> torch.Tensor:
        out = x.new_zeros(count, *x.shape)
        for step in range(count):
            x = (x * 0.9).tanh()
            out[step] = x
        return out

    return fill, (torch.randn(3, 8),)


def pointwise_chain(count: int) -> Case:
    def chain(x: torch.Tensor) -> torch.Tensor:
        for step in range(count):
            x = (x + step / count).tanh()
        return x

    return chain, (torch.randn(3, 8),)


def recurrence(count: int) -> Case:
    cell = nn.GRUCell(16, 16).requires_grad_(False)

    def unrolled(x: torch.Tensor) -> torch.Tensor:
        states = [x.new_zeros(x.shape[0], 16)]
        for step in range(count):
            states.append(cell(x[:, step], states[-1]))
        return torch.stack(states, 1)

    return unrolled, (torch.randn(3, count, 16),)


def layers(count: int, trains: bool = False) -> Case:
    blocks = (nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(count))
    return nn.Sequential(*blocks).requires_grad_(trains), (torch.randn(3, 32),)


CASES: dict[str, tuple[int, Callable[[int], Case]]] = {
    "cat of arguments": (100, lambda n: (lambda *xs: torch.cat(xs), tuple(tensors(n)))),
    "cat of results": (50, lambda n: (lambda x: torch.cat([x * i for i in range(n)]), tuple(tensors(1)))),
    "stack of arguments": (100, lambda n: (lambda *xs: torch.stack(xs), tuple(tensors(n)))),
    "sum of arguments": (100, lambda n: (lambda *xs: sum(xs), tuple(tensors(n)))),
    "a result for each argument": (30, lambda n: (lambda *xs: [x * 2 for x in xs], tuple(tensors(n)))),
    "int arguments": (60, lambda n: (lambda x, *ns: x * sum(ns), (*tensors(1), *range(2, n + 2)))),
    "unbind": (30, lambda n: (lambda x: [row * 2 for row in x.unbind()], (torch.randn(n, 8),))),
    "split": (30, lambda n: (lambda x: (x + 1).split(2, 1), (torch.randn(3, 2 * n),))),
    "item": (20, lambda n: (lambda x: x * sum(x[i].item() for i in range(n)), (torch.arange(n),))),
    "writes to rows": (30, written_rows),
    "pointwise chain": (100, pointwise_chain),
    "unrolled recurrence": (10, recurrence),
    "layers": (30, layers),
    "layers, training": (10, lambda n: layers(n, trains=True)),
}


def first_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    start = time.process_time()
    result = anyshape.compile(function, strict=True)(*arguments)
    if isinstance(result, torch.Tensor) and result.requires_grad:
        result.sum().backward()
    seconds = time.process_time() - start
    torch.testing.assert_close(result, function(*arguments), rtol=1e-3, atol=1e-3)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"some of: {'; '.join(CASES)}")
    kinds = parser.parse_args().kinds or list(CASES)
    os.environ["ANYSHAPE_CACHE_MB"] = "0"
    torch.manual_seed(0)
    print(f"{'':28}{'count':>6}{'seconds':>9}{f'at {GROWTH}x':>9}{'ratio':>7}")
    for kind in kinds:
        count, make = CASES[kind]
        first_call(*make(2))  # This pays for the imports.
        small, large = (first_call(*make(n)) for n in (count, GROWTH * count))
        print(f"{kind:28}{count:6}{small:9.2f}{large:9.2f}{large / small:7.1f}", flush=True)


if __name__ == "__main__":
    main()
