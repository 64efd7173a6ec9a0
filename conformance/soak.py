"""Many threads share a few compiled functions, with a random shape at each call, and one call in twenty is bad.

Each answer is compared with eager PyTorch's. It fails on a wrong answer, on a bad call that does not raise its error,
on a call that runs uncompiled, and if memory grows after the first fifth of the calls. Nothing is compiled beforehand.
"""

import argparse
import ctypes
import gc
import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM

import anyshape

ROUNDS, WARM_ROUNDS = 10, 2
BAD_SHARE = 1 / 20
MOST_GROWTH = 4 << 20  # Bytes. A leak of 64 for each call would exceed it in 100,000 calls.
WORDS, WIDTH, POSITIONS = 100, 32, 64
SIZES = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_attention_heads": 2, "intermediate_size": 64}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def assert_raises(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except kind:
        return
    raise AssertionError(f"a bad call raised no {kind.__name__}")


def tokens(batch, length):
    return torch.randint(WORDS, (batch, length))


class Encoder:
    def __init__(self):
        self.model = BertModel(BertConfig(**SIZES, num_hidden_layers=1, max_position_embeddings=POSITIONS)).eval()
        self.fast = anyshape.compile(self.model)

    def good(self, draw):
        ids = tokens(draw.randint(1, 8), draw.randint(1, POSITIONS))
        mask = (torch.arange(ids.shape[1]) <= torch.randint(ids.shape[1], (len(ids), 1))).long()
        assert_close(*(model(input_ids=ids, attention_mask=mask).to_tuple() for model in (self.fast, self.model)))

    def bad(self, draw):
        ids, kind = tokens(draw.randint(1, 8), POSITIONS + draw.randint(1, 9)), anyshape.ShapeError
        if draw.random() < 0.5:
            ids, kind = tokens(2, draw.randint(1, POSITIONS)) + WORDS, IndexError
        assert_raises(kind, self.fast, input_ids=ids, attention_mask=torch.ones_like(ids))


class Decoder:
    """A call continues a cache that an earlier one left, on whichever thread."""

    def __init__(self):
        self.model = LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=1)).eval()
        self.fast, self.unfinished = anyshape.compile(self.model), []

    def good(self, draw):
        caches, ids = self._take(draw)
        results = [model(ids, cache=cache) for model, cache in zip((self.fast, self.model), caches, strict=True)]
        assert_close(*(result.logits for result in results))
        if draw.random() < 0.9:
            self.unfinished.append(([result.cache for result in results], tokens(len(ids), 1)))

    def bad(self, draw):
        caches, ids = self._take(draw)
        assert_raises(IndexError, self.fast, ids + WORDS, cache=caches[0])
        self.unfinished.append((caches, ids))  # The cache must be as it was.

    def _take(self, draw):
        try:
            return self.unfinished.pop()
        except IndexError:
            return (None, None), tokens(draw.randint(1, 4), draw.randint(1, 24))


class Layers:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 8))
        self.fast = anyshape.compile(self.model)

    def good(self, draw):
        x = torch.randn(WIDTH, draw.randint(0, 300)).T
        x = x.contiguous() if draw.random() < 0.5 else x
        assert_close(self.fast(x), self.model(x))

    def bad(self, draw):
        assert_raises(anyshape.ShapeError, self.fast, torch.randn(draw.randint(1, 300), draw.randint(1, WIDTH - 1)))


class Gradients(Layers):
    @torch.enable_grad()
    def good(self, draw):
        x = torch.randn(draw.randint(1, 100), WIDTH, requires_grad=True)
        leaves = x, *self.model.parameters()
        assert_close(*(torch.autograd.grad(model(x).square().mean(), leaves) for model in (self.fast, self.model)))


class Loaded(Layers):
    def __init__(self):
        super().__init__()
        self._folder = tempfile.TemporaryDirectory()
        with torch.no_grad():
            self.fast(torch.ones(2, WIDTH))
        anyshape.save(self.fast, path := Path(self._folder.name, "layers.anyshape"))
        self.fast = anyshape.load(path)


class SizesFromData:
    def __init__(self):
        self.fast = anyshape.compile(self.model)

    @staticmethod
    def model(x, divisor, side):
        kept = x[x % 3 == 0] // divisor
        return kept.sort().values, kept.new_ones(side, side)

    def good(self, draw):
        arguments = tokens(1, draw.randint(0, 2000)), torch.tensor(draw.randint(1, 9)), draw.randint(0, 40)
        assert_close(self.fast(*arguments), self.model(*arguments))

    def bad(self, draw):
        divisor, side, kind = draw.choice([(0, 3, ZeroDivisionError), (1, 2**24, MemoryError), (1, 2**31, MemoryError)])
        assert_raises(kind, self.fast, tokens(1, draw.randint(1, 2000)) * 3, torch.tensor(divisor), side)


@torch.no_grad()
def make_calls(services, seed, count):
    draw, made = random.Random(seed), Counter()
    for _ in range(count):
        service, kind = draw.choice(services), "bad" if draw.random() < BAD_SHARE else "good"
        getattr(service, kind)(draw)
        made[kind] += 1
    return made


def resident_bytes():
    """Less what is free, and only waits to be used again."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--calls", type=int, default=100_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # It keeps code for each shape that it sees.
    services = [kind() for kind in (Encoder, Decoder, Layers, Gradients, Loaded, SizesFromData)]
    share, made, memory = -(-options.calls // (ROUNDS * options.threads)), Counter(), []
    with ThreadPoolExecutor(options.threads) as threads:
        for number in range(ROUNDS):
            seeds = range(number * options.threads, (number + 1) * options.threads)
            made = sum(threads.map(lambda seed: make_calls(services, seed, share), seeds), made)
            memory.append(resident_bytes())
            print(f"{made.total():7,} calls, {made['bad']:5,} of them bad: {memory[-1] / 2**20:.1f} MiB", flush=True)
    growth, uncompiled = memory[-1] - memory[WARM_ROUNDS - 1], sum(service.fast.eager_calls for service in services)
    print("Programs:", ", ".join(f"{type(service).__name__} {len(service.fast.programs)}" for service in services))
    print(f"No wrong answer. {uncompiled} calls ran uncompiled. Memory grew by {growth / 2**20:.1f} MiB after warm-up.")
    sys.exit(growth > MOST_GROWTH or uncompiled > 0)


if __name__ == "__main__":
    main()
