"""`anyshape demo`: one compilation, then real sentences in batches of changing size and length."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Column, Table

from anyshape.cli.comparing import timed
from anyshape.frontends.torch.interop.hub import HubModel, TextEncoder
from anyshape.jit import compile
from anyshape.tensor import Array

SENTENCES = (
    "Good morning.",
    "How do I reset my password?",
    "The train to the coast leaves at a quarter past nine.",
    "Fold the egg whites into the batter gently, so that the cake stays light.",
    "My parcel was marked as delivered yesterday, but nothing has arrived.",
    "I cannot log in, and I have forgotten the password to my account.",
    "Rain is likely.",
    "Glaciers carve wide valleys as they move, and leave ridges of gravel behind them when they melt.",
    "The committee will meet again in spring to decide whether the old library should be restored or replaced.",
    "Which bus goes to the airport?",
    "A compiler that fixes every size must start again whenever a longer sentence or a larger batch comes along.",
    "Tomatoes need six hours of sun a day.",
)
BATCHES = (
    SENTENCES[1:2],
    SENTENCES[:3],
    SENTENCES[8:9],
    SENTENCES[3:8],
    (" ".join(SENTENCES[:6]), " ".join(SENTENCES[6:])),
    SENTENCES,
)
_REPEATS = 7


def run_demo(name: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"Loading {name}")
    encoder = TextEncoder(name)
    batches = [encoder.tokenize(texts) for texts in BATCHES]
    fast = compile(encoder.model)
    compile_seconds = timed(partial(HubModel.run, fast), batches[0])[0]
    # Time one library at a time, since its threads spin for a while after a call.
    ours, eager = ([_median(model, batch) for batch in batches] for model in (fast, encoder.model))

    titles = "batch", "tokens", "eager", "anyshape", "speed-up", "error"
    table = Table(*(Column(title, justify="right") for title in titles))
    errors = []
    for (seconds, result), (eager_seconds, expected) in zip(ours, eager, strict=True):
        errors.append(float(np.linalg.norm(result - expected) / np.linalg.norm(expected)))
        times = f"{eager_seconds * 1e3:.1f} ms", f"{seconds * 1e3:.1f} ms", f"{eager_seconds / seconds:.1f}x"
        table.add_row(*map(str, result.shape[:2]), *times, f"{errors[-1]:.1e}")
    console.print(table)
    total, eager_total = (sum(seconds for seconds, _ in runs) for runs in (ours, eager))
    console.print(f"Compile time:  {compile_seconds:.2f} s, the whole first call (less once its code is cached)")
    console.print(f"Programs:      {len(fast.programs)}, for {len(batches)} shapes")
    console.print(
        f"Against eager: {total * 1e3:.1f} ms instead of {eager_total * 1e3:.1f} ms, {eager_total / total:.1f}x"
    )
    console.print(f"Largest error: {np.max(errors):.1e}, relative L2")
    first, second = _closest_pair(ours[-1][1], np.asarray(batches[-1]["attention_mask"]), BATCHES[-1])
    console.print(f"Most alike:    {first!r} and {second!r}")


def _median(model: Any, batch: Mapping[str, Any]) -> tuple[float, Array]:
    runs = [timed(partial(HubModel.run, model), batch) for _ in range(_REPEATS)]
    return statistics.median(seconds for seconds, _ in runs), runs[-1][1].last_hidden_state.numpy()


def _closest_pair(hidden_states: Array, mask: Array, texts: Sequence[str]) -> tuple[str, str]:
    embeddings = (hidden_states * mask[..., None]).sum(1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    first, second = divmod(int(np.triu(embeddings @ embeddings.T + 2, 1).argmax()), len(texts))
    return texts[first], texts[second]
