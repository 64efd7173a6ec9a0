"""First and warm calls of this source tree beside those of another, such as a release in a git worktree.

    git worktree add ../released 8b5d2ab && python benchmarks/revision.py ../released/src

Each sample is a new process with no disk cache, and the two trees alternate. A time is the least over the rounds.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).with_name("peers")))
from native import require_native
from streams import STREAMS, tensors_of

Calls = list[Callable[[], Any]]


def stream(name: str, anyshape: Any, **options: Any) -> Calls:
    own = STREAMS[name]
    fast = anyshape.compile(own.load(), **options)
    return [own.bind(fast, tensors_of(inputs)) for inputs in own.calls()]


def tiny(anyshape: Any, is_loaded: bool = False, is_numpy: bool = False) -> Calls:
    fast = anyshape.compile(lambda x, y: x * y + 1)
    calls = [[x if is_numpy else torch.tensor(x) for x in inputs.values()] for inputs in STREAMS["tiny"].calls()]
    if is_loaded:
        fast(*calls[0])
        with tempfile.TemporaryDirectory() as folder:
            anyshape.save(fast, Path(folder, "file"))
            fast = anyshape.load(Path(folder, "file"))
    return [partial(fast, *call) for call in calls]


def tiny_write(anyshape: Any) -> Calls:
    fast = anyshape.compile(lambda x, y: x.add_(y) * 2)
    return [partial(fast, *tensors_of(inputs).values()) for inputs in STREAMS["tiny"].calls()]


def tiny_state(anyshape: Any) -> Calls:
    def step(x: torch.Tensor, state: SimpleNamespace) -> torch.Tensor:
        state.count += 1
        return x * state.count

    return [partial(anyshape.compile(step), torch.ones(4, 4), SimpleNamespace(count=0))] * 200


def training(anyshape: Any, is_tiny: bool) -> Calls:
    own = STREAMS["batches"]
    fast = anyshape.compile(torch.nn.Linear(8, 8) if is_tiny else own.load().train().requires_grad_())
    forwards = [partial(fast, torch.ones(4, 8))] * 50 if is_tiny else [own.bind(fast, tensors_of(own.calls()[0]))]
    return [torch.enable_grad()(lambda forward=forward: forward().sum().backward()) for forward in forwards]


CASES: dict[str, Callable[[Any], Calls]] = {
    **{name: partial(stream, name) for name, own in STREAMS.items() if "anyshape" in own.targets},
    "padding": partial(stream, "batches", padding="attention_mask"),
    "training": partial(training, is_tiny=False),
    "tiny-training": partial(training, is_tiny=True),
    "tiny-write": tiny_write,
    "tiny-state": tiny_state,
    "tiny-torch": tiny,
    "tiny-numpy": partial(tiny, is_numpy=True),
    "tiny-loaded-torch": partial(tiny, is_loaded=True),
    "tiny-loaded-numpy": partial(tiny, is_loaded=True, is_numpy=True),
}


@torch.no_grad()
def sample(source: Path, name: str, seconds: float) -> tuple[float, float]:
    """Returns the time of the first call, and the mean over the shapes of each one's least warm time."""
    sys.path.insert(0, str(source))
    import anyshape

    assert Path(anyshape.__file__).is_relative_to(source)
    compiled = []

    def compile_and_keep(function: Any, **options: Any) -> Any:
        compiled.append(anyshape.compile(function, **options))
        return compiled[-1]

    calls = CASES[name](SimpleNamespace(compile=compile_and_keep, save=anyshape.save, load=anyshape.load))

    def timed(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    first, rounds, end = timed(calls[0]), [], time.perf_counter() + seconds
    while len(rounds) < min(len(calls), 2) or time.perf_counter() < end:
        rounds.append(list(map(timed, calls)))
    for fast in compiled:
        require_native(fast)
    return first, sum(map(min, zip(*rounds, strict=True))) / len(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the other tree's src folder")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.4, help="of warm calls in each sample")
    options = parser.parse_args()
    os.environ.update(ANYSHAPE_CACHE_MB="0", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    sources = options.other.resolve(), Path(__file__).parents[1].resolve() / "src"
    # Each process inherits these slow imports, and imports its own anyshape.
    from transformers import BertModel, LlamaForCausalLM, ResNetModel  # noqa: F401

    print(f"{'':20}{'first: other':>14}{'this':>10}{'ratio':>7}{'warm: other':>16}{'this':>14}{'ratio':>7}")
    for name in options.cases:
        samples: list[list[tuple[float, float]]] = [[], []]
        for turn in range(2 * options.rounds):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                samples[turn % 2].append(pool.apply(sample, (sources[turn % 2], name, options.seconds)))
        (old_first, old_warm), (first, warm) = (map(min, zip(*own, strict=True)) for own in samples)
        firsts = f"{old_first * 1e3:11.2f} ms{first * 1e3:7.1f} ms{first / old_first:7.2f}"
        print(f"{name:20}{firsts}{old_warm * 1e6:13.2f} µs{warm * 1e6:11.2f} µs{warm / old_warm:7.2f}", flush=True)


if __name__ == "__main__":
    main()
