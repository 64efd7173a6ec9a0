"""NumPy expressions, by family. `inputs` gives their variables."""

import copy

import numpy as np
from support import lines

import anyshape


def inputs(b, n):
    random = np.random.default_rng(b * 100 + n)
    x, y = random.standard_normal((2, b, n, 4), np.float32)
    i, j = random.integers(-9, 10, (2, b, n, 4))
    odd = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 2.5, -1.5, 30.0], np.float32)
    return {
        "x": x, "y": y, "i": i, "j": (abs(j) + 1).astype(np.int32), "m": j > 0, "h": y.astype(np.float16),
        "d": x.astype(np.float64), "u": (i * 20).astype(np.uint8), "s": odd[i % 8], "k": i[..., 0] % 4, "a": y[..., 0],
    }  # fmt: skip


def softmax(x, axis=-1):
    x = np.asarray(x)
    weights = np.exp(x - x.max(axis=axis, keepdims=True))
    weights /= weights.sum(axis=axis, keepdims=True)
    return weights


def layer_norm(x, gain, eps=1e-5):
    return gain * (x - np.mean(x, axis=-1, keepdims=True)) / np.sqrt(np.var(x, axis=-1, keepdims=True) + eps)


def gelu(x):
    # The result is float64, and would show the last bit of a float32 `x**3`, which NumPy rounds by processor.
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))


def causal_attention(x, weight):
    query, key = np.split(x @ weight, 2, axis=-1)
    mask = (1 - np.tri(x.shape[1], dtype=x.dtype)) * -1e10
    return softmax(query @ key.transpose(0, 2, 1) / np.sqrt(query.shape[-1]) + mask) @ x


def squared_distances(points):
    lengths = (points**2).sum(1)
    return np.maximum(lengths[:, None] + lengths[None, :] - 2 * points @ points.T, 0)


_random = np.random.default_rng(0)
NAMESPACE = {
    "np": np, "anyshape": anyshape, "copy": copy, "I": np.array([2, 0, 3]),
    "W": _random.standard_normal((4, 4), np.float32), "V": _random.standard_normal(4, np.float32),
    **{function.__name__: function for function in (softmax, layer_norm, gelu, causal_attention, squared_distances)},
}  # fmt: skip

# One program serves these at every size.
AT_ANY_SIZE = {
    "promotion": """
        x + 1, x * 0.1, x + i, x + j, h + u, u + j, m + m, m + 1, m * 0.5, i / j, u / u, 2 - u, h * 2.5, x * True
        x * np.float64(2), x + np.float32(1), h * np.int64(2), j + np.int8(1), x + np.array(2.0), x + [1, 2, 3, 4]
        x * x.dtype.type(0.5), x + np.finfo(x.dtype).eps, np.float32(2) * x, V - x, x.sum() * h, h + 1e9
        u > 300, u == -1, j < 0.5, i >= j, x <= d, x != y, np.add(x, 1, dtype=np.float64), np.exp(u), np.sqrt(i)
        x.astype(int), i.astype("float32"), x.astype(bool), np.astype(m, np.int8), np.result_type(x, j, 1.0).name
        np.where(m, x, 0), np.where(i, 1, 0.5), np.where(m, j, x), np.where(V > 0, x, V), isinstance(x, np.ndarray)
    """,
    "ufuncs": """
        -x, +x, abs(s), np.abs(m), np.fabs(i), np.sign(s), np.floor(s), np.ceil(i), np.trunc(x), np.rint(s)
        np.square(j)
        np.exp(s), np.expm1(s), np.exp2(s), np.log(s), np.log1p(s), np.log2(s), np.log10(s), np.reciprocal(x)
        np.sin(s), np.cos(s), np.tan(x), np.sinh(s), np.cosh(s), np.tanh(s), np.logaddexp(s, s[..., ::-1])
        i // j, i % j, j // i, j % i, np.fmod(j, i), x // 0.75, x % -0.75, x**2, abs(x) ** y, 2**x, j**2, j**0.5
        np.maximum(s, x), np.minimum(s, 0), np.fmax(s, x), np.fmin(x, s), np.isnan(s), np.isinf(s), np.isfinite(i)
        i & j, i | 3, m ^ m, ~i, ~m, np.logical_and(x, i), np.logical_or(m, 0), np.logical_xor(m, s), np.logical_not(s)
        np.clip(s, -1, 1), x.clip(min=0), np.clip(x, a_min=None, a_max=y), i.clip(0.5, 3), np.clip(u, -1, 300)
        np.round(s), x.round(1), np.around(i * 7, -1), i.round(), np.isclose(s, 2.5), np.isclose(s, s, equal_nan=True)
        np.nan_to_num(s), np.nan_to_num(s, nan=1, posinf=2, neginf=3), np.nan_to_num(i)
    """,
    "reductions": """
        x.sum(), x.sum(1), np.sum(x, axis=(0, -1), keepdims=True), x.sum(()), j.sum(1), m.sum(), u.sum(1, np.int16)
        x.mean(), np.mean(i, 1), m.mean(), h.mean(-1), x.mean(axis=0, dtype=np.float64), j.prod(-1), x.prod(-1, float)
        x.var(), np.var(i, axis=1), x.var(-1, ddof=1, keepdims=True), x.std(0), np.std(x, (0, 2), ddof=1)
        m.any(), np.all(m, 1), u.any(-1, keepdims=True), np.count_nonzero(i, axis=1), np.nansum(s, -1), np.nanmean(s, 1)
        x.max(-1), np.amin(s, axis=2, keepdims=True), s.argmax(-1), np.argmin(i, 2), np.ptp(x, -1), np.trace(a)
        np.linalg.norm(x), np.linalg.norm(i, axis=-1, keepdims=True), np.linalg.norm(x, 1, 2), np.linalg.norm(a, "fro")
        np.add.reduce(x), np.maximum.reduce(x, axis=-1, keepdims=True)
    """,
    "products": """
        x @ W, V @ x.mT, d @ W, i @ i.mT, m @ m.mT, np.dot(x, W), x.dot(V), np.dot(x, y.mT), np.dot(x, 2.0)
        np.inner(x, W), np.outer(a, V), np.tensordot(x, W, 1), np.tensordot(x, d, ([0, 2], [0, 2]))
        np.einsum("bnd,bmd->bnm", x, d), np.einsum("...d,de", x, W, optimize=True), np.einsum("bnd->b", j)
        np.einsum("ii->i", a @ a.T), np.einsum("bnd,bnd->b", m, m), np.einsum("bnd->b", m)
    """,
    "arrangement": """
        x.reshape(-1, 4), np.reshape(x, (x.size,)), x.ravel(), x.flatten(), x.T, x.transpose(1, 0, 2), x.copy()
        np.transpose(x, axes=(2, 0, 1)), x.transpose(), x.swapaxes(0, 2), np.moveaxis(x, 0, -1), np.matrix_transpose(x)
        np.moveaxis(x, (0, 1), (2, 0)), np.expand_dims(a, (0, -1)), x[None].squeeze(0), np.atleast_2d(a.sum(0))
        np.atleast_1d(a.sum()), np.broadcast_to(a[..., None], x.shape), np.flip(x), np.flip(x, 1), np.roll(x, 1, (0, 2))
        np.roll(a, -2), np.tril(x), np.triu(a, 1), np.triu(a.sum(0)), np.diag(a, 1), np.diag(a.sum(0), -1), x.diagonal()
        np.shape(x), np.ndim(x), np.size(x), np.size(x, 1), x.itemsize, copy.deepcopy(x), np.diff(x, 2)
        np.diff(m, axis=1)
        np.concatenate([x, i], 1), np.concatenate((a, V), axis=None), np.stack([x, h], -1), np.append(a, 1.0)
        np.hstack([a, k]), np.hstack([k.sum(0), 0.5]), np.vstack([a, a.sum(0)]), np.column_stack([a.sum(1), a])
        np.split(x, 2, -1), np.split(x, [1, 3], axis=1), np.array_split(x, 3, 1), np.tile(a, 2), np.tile(a, (2, 1, 2))
        np.repeat(x, 2, 1), a.repeat(3), np.pad(a, 1), np.pad(a, (1, 0)), np.pad(a, ((0, 1), (2, 0)), constant_values=3)
    """,
    "indexing": """
        x[1:], x[:, :-1], x[::-1], x[:, ::-2], x[:, 3:0:-1], x[..., -2::-1], x[:, -9:-1:-1], x[:, 9:-9:-3]
        x[None, ..., 0]
        x[..., I], x[:, :, [0, -1]], x[:, :, []], x[..., V > 0], x[..., np.int64(1)], x[..., I.astype(np.uint8)]
        x[np.arange(len(x))[:, None], np.arange(x.shape[1]), k], x[np.arange(len(x)), :, 0], x[None][0, :, :, I]
        np.take(W, k, axis=0), np.take(W, k), x.take([1, 2], -1), x.take(1, 2), np.take_along_axis(x, k[..., None], -1)
    """,
    "writes": """
        t = x + 1; t += d; t *= 2; t -= V; t /= j; t **= 2; t
        t = x.copy(); t[..., 0] = 1; t[:, 1:] = y[:, :-1]; t[::2] += 1; t[:, ::-1, 1] = a; t[:, ::-2, 2:] = [1, 2]; t
        t = x.copy(); t[m] = 0; t[t > 1] = np.nan; t[a > 0, 1] = 7; v = t.T; v[0] *= 2; np.flip(t)[0:1].fill(3); t, v
        t = i.copy(); t[..., 0] = 2.7; t[..., 1] = a * 3; np.maximum(t, 0, out=t); np.negative(j[..., :1], t); t
        t = x.sum((0, 1)); v = t[0]; w = t[1, ...]; t[:2] = 5; v += 1; w += 1; t, v, w
        t = x.copy(); t[..., I] = 0; t[:, ::-1, [1]] += y[..., :1]; t[None][0, :, :, I] = a; t[..., V > 0] = V[V > 0]; t
        t = x.sum(); v = t; t += 1; t += x; t, v
        t = x + 0; v = np.asarray(t); w = np.array(t); z = t.astype(np.float32); t += 1; v, w, z
        t = np.zeros((len(x), 2), x.dtype); t[:, 0] = a.sum(1); t += 1; t
    """,
    "sizes": """
        x / np.sqrt(x.shape[1]), x * (1 / np.sqrt(len(x) + 1)), x / x.shape[1], j + len(x), V * len(x)
        np.log(x.size + 1)
        np.zeros(x.shape), np.ones(len(x), bool), np.full(a.shape, 2), np.full((len(x), 4), V), np.empty(a.shape).shape
        np.arange(len(x)), np.arange(2, x.shape[1], 2), np.arange(len(x), -1, -1, dtype=np.float32), np.eye(len(x))
        np.eye(*a.shape, k=1, dtype=int), np.identity(len(x)), np.tri(*a.shape, -1), np.arange(4) < len(x)
        np.zeros_like(i), np.ones_like(x, int), np.full_like(i, 2.5), np.empty_like(x, shape=(2, len(x))).shape
        np.array([i.sum(), 0.5]), np.array(x.shape), np.asanyarray(x, float), np.ascontiguousarray(x.T)
        np.array([a, a])
    """,
    "ordering": """
        np.sort(s), np.sort(i, 1), np.sort(x, None), np.argsort(x, 1), i.argsort(kind="stable")
        t = x + 0; t.sort(1); t
        np.cumsum(x), j.cumsum(1), m.cumsum(), np.cumprod(x, -1), i.cumprod(2), np.cumsum(u, dtype=np.int16)
        np.add.accumulate(x), np.multiply.accumulate(j, 2), np.maximum.accumulate(s, 1), np.minimum.accumulate(i)
        np.searchsorted(np.sort(s, None), s), np.sort(s, None).searchsorted(s, "right"), np.searchsorted(np.sort(V), x)
        np.isin(i, j), np.isin(s, s[:1]), np.isin(k, [1, 2], invert=True), np.median(x, 1), np.median(s, -1)
        np.median(i), np.median(x, -1, keepdims=True)
        t = np.zeros(4, x.dtype) + x.sum() * 0; np.add.at(t, k, a); np.maximum.at(t, k[:1], 0.5); t
        t = i + 0; np.minimum.at(t, (..., [0, 0, 1]), -2); t
    """,
    "sizes from data": """
        np.where(m), np.nonzero(k), x.nonzero(), np.flatnonzero(m), np.argwhere(a > 0), x[np.where(a > 0)]
        np.unique(i), np.unique(s, True, True, True), np.unique(i, return_counts=True), np.unique(m)
        np.unique(i.reshape(-1, 4) % 2, axis=0, return_inverse=True), np.bincount(k.ravel(), minlength=2)
        np.repeat(a, k.sum(1), 0), np.repeat(x, [1, 0, 2, 1], -1), np.compress(a.sum(1) > 0, x, 0)
        x.compress(m.ravel()), np.delete(x, [0, -1], 2), np.delete(x, np.s_[::2], 1), np.delete(x, m.ravel())
        np.split(x, np.sort(m.sum((0, 1))), 1), x[:, : int(np.ceil(x.shape[1] / 3))], x[:, : int(np.sqrt(x.shape[1]))]
        int(np.floor(np.sqrt(len(x) + 1) * 2 - 0.5)), float(np.sqrt(len(x)) / 3), int(np.rint(len(x) / 2))
        np.linspace(0, 1, len(x)), np.linspace(V, 2, len(x), endpoint=False), np.linspace(-3, len(x), 7, dtype=int)
        np.diff(i, prepend=0), np.diff(x, axis=1, append=y), np.lib.stride_tricks.sliding_window_view(x, 3, -1)
    """,
    "anyshape operators": """
        anyshape.softmax(x, -1), anyshape.gelu(anyshape.linear(x, W, V)) + y, i * anyshape.relu(x), x < anyshape.exp(y)
        anyshape.relu(x) / np.sqrt(x.shape[1]), (d - anyshape.relu(x)).var(-1), anyshape.cat([x, y], 1)
        anyshape.einsum("bnd,de->be", [x, W]), anyshape.zeros(x.shape) + j, anyshape.relu(x)[..., I]
    """,
}

# NumPy refuses these when a size is 0.
WHEN_NOT_EMPTY = {
    "models": """
        softmax(np.maximum(x @ W + V, 0) @ W), softmax(softmax(x, 1) * 3, 0), layer_norm(gelu(x), V)
        causal_attention(x, W), squared_distances(d[0]), np.linalg.norm(x[0, :, None] - y[0, None], axis=-1)
        x.max(), x.argmax(), i.argmin(1, keepdims=True), x[0, -1], x[-1, 0, 2], x[0, :, I], x[:, 0, I]
        x[[0], ::-1, [1]]
        np.pad(a, (2, 5), "edge"), np.pad(a, 7, "wrap"), np.pad(a, ((0, 3), (6, 1)), "reflect")
        np.pad(k, 4, "symmetric"), np.median(x, (0, 2), keepdims=True)
        np.quantile(x, 0.3), np.quantile(i, [0, 0.5, 1], 1, keepdims=True), np.percentile(d, [10, 75], axis=(0, 1))
        np.percentile(x, 40, -1), np.bincount(k.ravel(), a.ravel())
    """,
}

# The sizes become Python values.
WITH_A_PROGRAM_FOR_EACH_SIZE = lines("""
    x / np.prod(x.shape), x * np.float32(len(x)), x * x.shape[1] ** -0.5
    np.arange(0, len(x), 0.5), x.reshape(np.int64(2) * len(x), -1), [row for row in a]
    x if np.sqrt(len(x)) > 1.5 else y, len(range(int(np.ceil(x.shape[1] / 2)))), x.squeeze(), np.arcsinh(len(x)) * x
""")

INVALID = lines("""
    x + x[..., :3]
    m - m
    u + 300
    x & y
    x @ y
    np.dot(x, y)
    x.sum(3)
    x[:, :0].max(1)
    x.reshape(7, -1)
    x.squeeze(0)
    np.moveaxis(x, (0, 0), (1, 2))
    np.split(x, 2)
    np.concatenate([x, a])
    np.pad(x, -1)
    np.zeros((len(x), -1))
    np.einsum("bn", x)
    x[3]
    x[..., I + 2]
    x[..., V]
    x[V > 0]
    t = i + 1; t += 0.5; t
    t = u + 1; t += j; t
    t = a + 1; t += a[None]; t
""")

# Valid code, and a word that the error must have.
REFUSED = {
    "np.partition(x, 1)": "numpy.partition",
    "x.argpartition(1)": "argpartition",
    "np.arctan(x)": "numpy.arctan",
    "np.add.reduceat(x, [0])": "add.reduceat",
    "np.fft.fft(x)": "fft",
    "x.sum(where=m)": "sum",
    "np.add(x, y, where=m, out=y * 0)": "numpy.add",
    "x.reshape(-1, order='F')": "reshape",
    "np.linalg.norm(a, 2)": "linalg.norm",
    "np.pad(x, 1, 'mean')": "numpy.pad",
    "u.sum()": "uint64",
    "x * 1j": "complex",
    "W[k]": "ordinary NumPy array",
    "t = np.zeros(4); t += x[0, 0]; t": "that NumPy made",
    "t = np.zeros(4); v = x + t; t[0] = 1; v + t": "ordinary NumPy array",
}
