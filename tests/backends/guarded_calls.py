"""A script that calls programs on tensors which touch an unreadable page, so that a stray read kills it.

It needs only NumPy, whose kernels give the expected values.
"""

import ctypes
import mmap

import numpy as np

import anyshape

PAGE, PROT_NONE = mmap.PAGESIZE, 0
LENGTHS = (7, 0, 1, 2, 3, 4, 5, 8, 15, 16, 17, 33, 67)
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
random = np.random.default_rng(0)
attention = anyshape.scaled_dot_product_attention


def guarded(array, side):
    """Returns a read-only copy whose first or last byte is next to a guard page. An empty one points into one."""
    capacity = -(-array.nbytes // PAGE) * PAGE
    pages = np.frombuffer(mmap.mmap(-1, capacity + 2 * PAGE), np.uint8)
    copy = np.ndarray(array.shape, array.dtype, pages, PAGE + (capacity - array.nbytes if side == "end" else 0))
    copy[...] = array
    assert mprotect(pages.ctypes.data, len(pages), PROT_NONE) == 0
    assert not capacity or mprotect(pages.ctypes.data + PAGE, capacity, mmap.PROT_READ) == 0
    tensor = anyshape.from_dlpack(copy)
    assert not array.size or np.asarray(tensor).ctypes.data == copy.ctypes.data
    return tensor


def sample(*shape, dtype=np.float32):
    return random.integers(-3, 4, shape).astype(dtype)


def check(function, calls, sides=("start", "end")):
    print(function.__name__, flush=True)
    fast = anyshape.compile(function)
    for arrays in calls:
        expected = function(*map(anyshape.from_dlpack, arrays))
        for side in sides:
            for got, wanted in zip(fast(*(guarded(array, side) for array in arrays)), expected, strict=True):
                np.testing.assert_allclose(np.asarray(got), np.asarray(wanted), rtol=1e-4, atol=1e-4, strict=True)
    assert fast.programs and not fast.eager_calls
    return fast


def pointwise(*tensors):
    return [result for x in tensors for result in (x.float() * 2, x.flip(0))]


def reductions(x, row):
    return x.sum(0), x.sum(1), (x + row).softmax(1), x.T.contiguous(), x[:, ::2].clone(), x[:, 1:] - x[:, :-1]


def joins(x, y):
    joined = anyshape.cat([x, y, x], 1)
    return joined * 2, joined.sum(1), anyshape.cat([x.T, y.T], 0), x.pad((5, 3, 1, 1)), y.flip(1).pad((2, 2)).sum(0)


def products(x, y, bias):
    return (x @ y + bias).relu(), y.T @ x.T, x.double() @ y.double()


def attend(q, k, v, mask):
    return attention(q, k, v, mask), attention(q, k, v, is_causal=True)


def convolutions(x):
    dense, depthwise = (anyshape.ones(16, inputs, 3, 3) for inputs in (16, 1))
    return x.conv2d(dense, padding=1), x.conv2d(dense[..., :1, :1]), x.conv2d(depthwise, None, 2, 1, groups=16)


def gathers(table, indices):
    return anyshape.embedding(table, indices), table.T[:, indices], table.reshape(-1)[indices]


def check_weights(side):
    weight, bias, table = (guarded(sample(*shape), side) for shape in [(37, 19), (37,), (11, 19)])

    def weights(indices):
        hidden = anyshape.linear(table[indices], weight, bias)
        return hidden, hidden @ weight

    check(weights, [[random.integers(-11, 11, n)] for n in LENGTHS], [side])


def check_bad_indices(fast):
    for rows, bad in (5, 5), (5, -6), (5, 2**31), (5, 2**32), (5, 2**63 - 1), (5, -(2**63)), (0, 0):
        for length in 1, 16, 19:
            indices = np.array([0] * (length - 1) + [bad])
            try:
                fast(guarded(sample(rows, 3), "end"), guarded(indices, "end"))
            except IndexError:
                continue
            raise AssertionError(f"index {bad} of {rows} was accepted")


def main():
    dtypes = np.bool_, np.int8, np.float16, np.float32, np.int64
    pairs = [(m, n) for m in (3, 0, 1, 17) for n in LENGTHS]
    check(pointwise, [[sample(n, dtype=dtype) for dtype in dtypes] for n in LENGTHS])
    check(reductions, [[sample(m, n), sample(n)] for m, n in pairs])
    check(joins, [[sample(rows, m), sample(rows, n)] for rows in (2, 0) for m, n in pairs])
    check(products, [[sample(m, k), sample(k, n), sample(n)] for m, n in pairs for k in (5, 0, 1)])
    check(
        attend,
        [
            [sample(2, m, d), sample(2, n, d), sample(2, n, d + 2), sample(m, n) > 0]
            for m, n in pairs
            for d in (3, 0, 17)
        ],
    )
    check_bad_indices(
        check(gathers, [[sample(m, 3), random.integers(m or 1, size=n if m else 0)] for m, n in pairs]),
    )
    check(convolutions, [[sample(2, 16, m, n)] for m, n in [(7, 9), (1, 1), (2, 17), (8, 3)]])
    check_weights("start")
    check_weights("end")
    print("no stray access")


if __name__ == "__main__":
    main()
