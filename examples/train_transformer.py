"""Trains a small causal transformer with anyshape alone. One compiled program serves every batch size and length.

    python examples/train_transformer.py [--steps N]

Each sequence counts round a clock face, from a random start and by a random stride. To predict the next number, the
model must attend to the one before the current one.
"""

from __future__ import annotations

import argparse
import random
import time

import anyshape
from anyshape import Tensor

VOCABULARY, WIDTH, HEADS, LAYERS = 12, 32, 4, 2
SHORTEST, LONGEST = 6, 24
LEARNING_RATE, BETAS = 5e-3, (0.9, 0.99)

Weights = dict[str, Tensor]


def initial_weights() -> Weights:
    shapes = {"tokens": (VOCABULARY, WIDTH), "positions": (LONGEST, WIDTH), "head": (VOCABULARY, WIDTH)}
    for layer in range(LAYERS):
        shapes[f"{layer}.qkv"], shapes[f"{layer}.out"] = (3 * WIDTH, WIDTH), (WIDTH, WIDTH)
        shapes[f"{layer}.up"], shapes[f"{layer}.down"] = (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)
    return {name: anyshape.randn(shape) / shape[1] ** 0.5 for name, shape in shapes.items()}


def normalised_linear(x: Tensor, weight: Tensor) -> Tensor:
    return anyshape.linear(anyshape.layer_norm(x, [WIDTH]), weight)


def loss_of(weights: Weights, tokens: Tensor, targets: Tensor) -> Tensor:
    x = weights["tokens"][tokens] + weights["positions"][anyshape.arange(tokens.shape[1])]
    for layer in range(LAYERS):
        heads = normalised_linear(x, weights[f"{layer}.qkv"]).unflatten(2, (3, HEADS, WIDTH // HEADS))
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind(0)
        mixed = anyshape.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + anyshape.linear(mixed.transpose(1, 2).flatten(2), weights[f"{layer}.out"])
        x = x + anyshape.linear(normalised_linear(x, weights[f"{layer}.up"]).gelu(), weights[f"{layer}.down"])
    return anyshape.cross_entropy(normalised_linear(x, weights["head"]).flatten(0, 1), targets.flatten())


def random_batch() -> tuple[Tensor, Tensor]:
    rows, length = random.randint(8, 24), random.randint(SHORTEST, LONGEST)
    start, stride = anyshape.randint(VOCABULARY, (rows, 1)), anyshape.randint(1, 4, (rows, 1))
    numbers = (start + stride * anyshape.arange(length + 1)) % VOCABULARY
    return numbers[:, :-1], numbers[:, 1:]


class Adam:
    def __init__(self, weights: Weights) -> None:
        self.weights, self.steps = weights, 0
        self.moments = {name: (anyshape.zeros_like(x), anyshape.zeros_like(x)) for name, x in weights.items()}

    def step(self, gradients: Weights) -> None:
        self.steps += 1
        first, second = (1 - beta**self.steps for beta in BETAS)
        for name, (mean, square) in self.moments.items():
            mean += (gradients[name] - mean) * (1 - BETAS[0])
            square += (gradients[name] ** 2 - square) * (1 - BETAS[1])
            self.weights[name] -= LEARNING_RATE / first * mean / ((square / second).sqrt() + 1e-8)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small transformer on sequences of changing length.")
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    random.seed(0)
    anyshape.manual_seed(0)

    weights = initial_weights()
    optimiser = Adam(weights)
    loss_and_gradients = anyshape.compile(anyshape.value_and_grad(loss_of))
    shapes, start = set(), time.perf_counter()
    for step in range(1, steps + 1):
        tokens, targets = random_batch()
        loss, gradients = loss_and_gradients(weights, tokens, targets)
        optimiser.step(gradients)
        shapes.add(tokens.shape)
        if step in (1, steps) or step % 25 == 0:
            print(f"step {step:4}  batch {tokens.shape!s:9} loss {loss:.3f}  {time.perf_counter() - start:5.1f} s")
    programs, eager_calls = len(loss_and_gradients.programs), loss_and_gradients.eager_calls
    print(f"shapes: {len(shapes)}, programs: {programs}, uncompiled calls: {eager_calls}")


if __name__ == "__main__":
    main()
