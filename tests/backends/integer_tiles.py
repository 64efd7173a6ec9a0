"""Checks of the current target's integer tiles against NumPy. They need no PyTorch, so an emulator runs them."""

import numpy as np

import anyshape
from anyshape.backends.llvm.target import current_target, host_extensions, runnable_targets
from anyshape.ops.quantization import IntegerMatmul

TARGETS = [f"{name}+{x}" for name in runnable_targets() for x in ("none", *host_extensions(name)) if x != "amx-bf16"]
LEVELS = np.array([-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127])
ROWS = 1, 2, 3, 4, 5, 6, 7, 16, 17, 32, 33, 70, 0
LONGEST = 1 << 16


def panels_of(matrix, has_codes):
    layout, run = current_target().integer_layout, 4 // matrix.itemsize
    if matrix.dtype == np.int8 and layout.is_unsigned:
        matrix = (matrix.astype(int) + 128).astype(np.uint8)
    margins = -len(matrix) % layout.width, 0 if has_codes else -matrix.shape[1] % layout.depth_multiple
    padded = np.pad(matrix, [(0, margin) for margin in margins], constant_values=77)  # Padding must not count.
    return anyshape.tensor(padded.reshape(-1, layout.width, padded.shape[1] // run, run).swapaxes(1, 2).copy())


def extreme_rows(count, length, low, high, random):
    """Rows of one extreme, of the other, of both in turn, and of anything between."""
    rows = random.integers(low, high + 1, (count, length))
    for row, pattern in zip(rows, [(low,), (high,), (low, high), (high, low)], strict=False):
        row[:] = np.resize(pattern, length)
    return rows


def check_tile(bits, length, columns, row_counts=ROWS):
    random, layout = np.random.default_rng(bits), current_target().integer_layout
    if bits == 4:
        places = extreme_rows(columns, length, 0, 15, random)
        weights, stored = LEVELS[places], (places[:, : length // 2] + 16 * places[:, length // 2 :]).astype(np.uint8)
    else:
        most = 127 if bits == 8 else min(32767, (2**31 - 1) // (128 * length) - 1)
        weights = extreme_rows(columns, length, -most - 1, most, random)
        stored = weights.astype(f"int{bits}")
    panels = panels_of(stored, bits == 4)

    @anyshape.compile(strict=True)
    def fast(x):
        return IntegerMatmul.operator(x.view(len(x), length), panels, None, columns, bits == 4)

    for count in row_counts:
        x = extreme_rows(count, length, -128, 127, random)
        if layout.limits_pairs and bits < 16:  # These are the greatest pairs that rounding can give.
            x[:, 1::2] = np.clip(x[:, 1::2], -127 - x[:, :-1:2], 128 - x[:, :-1:2])
            x = x.clip(-127, 127)
        got = np.asarray(fast(anyshape.tensor(x.astype(np.int8))))
        np.testing.assert_array_equal(got, x @ weights.T, err_msg=f"{bits} bits, {count} rows of {length}")


def check_tiles():
    for bits in (16, 8, 4) if current_target().integer_layout.multiplies_bytes else (16,):
        check_tile(bits, 208 if bits == 4 else 201, 150)
        check_tile(bits, LONGEST, 5, (2, 9))


def check_worst_rounding(precision):
    """Rows that are parallel to a weight's give the greatest sums, and equal neighbours the greatest pairs."""
    for length in 33, LONGEST - 1:  # No rotation spreads these.
        signs = np.resize([1, 1, -1, -1], length)
        weights = np.stack([np.ones(length), -np.ones(length), signs, np.eye(1, length)[0]] * 4).astype(np.float32)
        matrix = anyshape.tensor(weights.T.copy())
        fast = anyshape.compile(lambda x, matrix=matrix: x @ matrix, precision=precision, strict=True)
        x = np.concatenate([weights[:4] * 1e-20, weights[:4] * 1e20])
        got, expected = np.asarray(fast(anyshape.tensor(x))), x.astype(float) @ weights.T
        assert "weights are int" in str(fast.explain())
        assert (abs(got - expected) <= 0.01 * abs(expected).max(1, keepdims=True)).all(), (precision, length)
