import pytest
import torch
from support import assert_close, assert_matches_eager
from torch.nn.functional import scaled_dot_product_attention as attention

import anyshape

FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)

# Batch, heads, queries, keys, features of a key, features of a value.
SIZES = [
    (2, 3, 5, 7, 8, 8), (1, 1, 1, 1, 1, 1), (1, 2, 1, 67, 64, 64), (1, 2, 67, 1, 3, 5), (2, 2, 33, 31, 17, 33),
    (1, 1, 32, 32, 32, 32), (1, 1, 131, 257, 7, 65), (1, 3, 100, 37, 80, 15),
    (0, 2, 3, 4, 5, 6), (2, 0, 3, 4, 5, 6), (1, 2, 0, 4, 5, 6), (1, 2, 3, 0, 5, 6), (1, 2, 3, 4, 5, 0),
]  # fmt: skip


def operands(batch, heads, queries, keys, features, columns, dtype=torch.float32):
    shapes = (queries, features), (keys, features), (keys, columns)
    return [torch.randn(batch, heads, *shape, dtype=dtype) for shape in shapes]


@FLOATS
def test_plain_and_causal_attention_serve_any_sizes(target, dtype):
    assert_matches_eager(
        lambda q, k, v: (attention(q, k, v), attention(q, k, v, is_causal=True, scale=0.3)),
        [operands(*sizes, dtype) for sizes in SIZES],
    )


@FLOATS
def test_masks_hide_keys_and_may_hide_whole_rows(target, dtype):
    def masked(q, k, v, allowed, bias):
        return attention(q, k, v, allowed), attention(q, k, v, bias), attention(q, k, v, allowed.any(2, keepdim=True))

    calls = []
    for sizes in SIZES:
        batch, heads, queries, keys = sizes[:4]
        allowed = torch.rand(batch, 1, queries, keys) < 0.6
        allowed[:, :, 1::3] = False
        for hidden in -torch.inf, torch.finfo(dtype).min:
            bias = torch.randn(batch, heads, queries, keys, dtype=dtype).masked_fill(~allowed, hidden)
            calls.append((*operands(*sizes, dtype), allowed, bias))
    assert_matches_eager(masked, calls)


def test_heads_may_share_keys_and_come_from_a_projection(target):
    def grouped(q, k, v):
        q, k, v = (x.unflatten(-1, (-1, 12)).transpose(1, 2) for x in (q, k, v))
        return attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)

    sizes = [(2, 5, 6, 2), (1, 1, 4, 1), (3, 37, 3, 3), (1, 70, 9, 3)]
    calls = [[torch.randn(b, n, 12 * h) for h in (heads, shared, shared)] for b, n, heads, shared in sizes]
    assert_matches_eager(grouped, calls)


def repeated(x, times):
    batch, heads, keys, width = x.shape
    return x[:, :, None].expand(batch, heads, times, keys, width).reshape(batch, heads * times, keys, width)


SHARING = {
    "by the flag": lambda q, k, v, bias: attention(q, k, v, bias, enable_gqa=True),
    "expanded": lambda q, k, v, bias: attention(q, *(repeated(x, q.shape[1] // x.shape[1]) for x in (k, v)), bias),
    "interleaved": lambda q, k, v, bias: attention(
        q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k.half().float(), v * 2)), bias
    ),
    "broadcast": lambda q, k, v, bias: attention(q, k[:, :1], v[:, :1], bias),
    "tiled": lambda q, k, v, bias: attention(q, *(x.repeat(1, q.shape[1] // x.shape[1], 1, 1) for x in (k, v)), bias),
}


@pytest.mark.parametrize("name", SHARING)
def test_heads_that_share_keys_read_them_together(name):
    sizes = [(2, 6, 2, 3, 4, 9, 5, 7), (1, 8, 2, 2, 1, 1100, 64, 40), (2, 64, 1, 1, 1, 3, 9, 3)]
    sizes += [(1, 4, 2, 2, 45, 900, 64, 64), (1, 4, 4, 4, 2, 17, 520, 530), (2, 4, 2, 2, 1, 0, 3, 3)]
    calls = [
        (torch.randn(b, h, n, d), torch.randn(b, kh, m, d), torch.randn(b, vh, m, c), torch.randn(b, h, n, m))
        for b, h, kh, vh, n, m, d, c in sizes
    ]
    (program,) = assert_matches_eager(SHARING[name], calls).programs
    (group,) = (step.kernel.group for step in program.schedule.launches if hasattr(step.kernel, "group"))
    assert (group != 1) == (name != "tiled")


def test_extreme_scores_neither_overflow_nor_hide_a_nan(target):
    def written_out(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    fast = anyshape.compile(lambda q, k, v: attention(q, k, v, scale=1.0))
    q, k, v = (x.round() for x in operands(1, 2, 11, 35, 5, 7))
    assert_close(fast(q * 1024, k, v), written_out(q * 1024, k, v))
    for operand, position, value in (0, 3, "nan"), (1, 0, "nan"), (1, 34, "nan"), (2, 34, "nan"), (1, 20, "inf"):
        poisoned = [q.clone(), k.clone(), v.clone()]
        poisoned[operand][0, 1, position, 2] = float(value)
        assert_close(fast(*poisoned), written_out(*poisoned))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrow_floats_attend(target, dtype):
    assert_matches_eager(lambda q, k, v: attention(q, k, v), [operands(*sizes, dtype) for sizes in SIZES[:6]])


def test_the_score_matrix_is_never_held_whole(run_python):
    script = """
        import numpy as np, anyshape
        from anyshape.runtime.arenas import ArenaPool

        x = anyshape.tensor(np.ones((1, 8192, 16), np.float32))
        fast = anyshape.compile(lambda x: anyshape.scaled_dot_product_attention(x, x, x, x[..., 0] > 0))
        np.testing.assert_allclose(np.asarray(fast(x)), 1, rtol=1e-5)
        print(sum(arena.size for arena in ArenaPool.shared().idle))
    """
    assert 0 < int(run_python(script, threads=2)) < 8192 * 8192 * 4 / 20
