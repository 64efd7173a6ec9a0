import gc
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import anyshape
from anyshape.backends.llvm import toolchain


def output(x, m, n):
    return x.new_ones(m.shape[0], n.shape[0])


def temporary(x, m, n):
    table = x * torch.arange(m.shape[0])[:, None] + torch.arange(n.shape[0])
    return (table.softmax(0) @ x.expand(n.shape[0], 2))[:1]


def scratch(x, m, n):
    keys = x.expand(1, m.shape[0], n.shape[0])
    queries = x.expand(1, 64, n.shape[0])  # Only many queries have the keys packed.
    return F.scaled_dot_product_attention(queries, keys, keys)[..., :1]


@pytest.mark.parametrize("function", [output, temporary, scratch])
def test_a_call_too_large_for_memory_raises_and_the_next_one_works(function):
    fast, x = anyshape.compile(function), torch.tensor([0.5])

    def check_small():
        arguments = x, torch.empty(3, 0), torch.empty(5, 0)
        torch.testing.assert_close(fast(*arguments), function(*arguments))

    check_small()
    # Beyond the address space; then so many bytes, and so many elements, that their count wraps around.
    for m, n in (2**28, 2**28), (2**31, 2**31), (2**62 + 1, 1), (2**32, 2**32), (2**62 + 1, 4), (2**63 - 1, 2**63 - 1):
        with pytest.raises(MemoryError, match="more memory"):
            fast(x, torch.empty(m, 0), torch.empty(n, 0))
        check_small()


def test_outputs_are_aligned_and_outlive_their_program():
    fast = anyshape.compile(lambda x: (x + 1, (x * 2).astype(np.int8)))
    results = [fast(np.arange(length)) for length in range(20)]
    del fast
    for length, (first, second) in enumerate(results):
        assert first.tolist() == list(range(1, length + 1)) and second.tolist() == list(range(0, 2 * length, 2))
        assert not length or first.ctypes.data % 64 == second.ctypes.data % 64 == 0


def test_code_outlives_the_linker_that_placed_it(monkeypatch):
    monkeypatch.setattr(toolchain, "_LIBRARIES_PER_LINKER", 1)
    functions = [anyshape.compile(lambda x, step=step: x + step) for step in range(3)]
    for _ in range(2):
        assert [fast(np.arange(2)).tolist() for fast in functions] == [[i, i + 1] for i in range(len(functions))]
        functions.pop()
        gc.collect()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("compilations", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_code_arenas_and_outputs_go_with_the_compiled_function(run_python, compilations):
    script = """
        import gc, sys
        import numpy as np, anyshape

        def use_and_drop(count):
            for step in range(count):
                weight = np.ones((512, 512), np.float32)
                anyshape.compile(lambda x: (x @ weight + step) @ weight)(np.ones((512, 512), np.float32))
                gc.collect()
            maps = [line.split() for line in open("/proc/self/maps")]
            code = sum(int(m[0].split("-")[1], 16) - int(m[0].split("-")[0], 16) for m in maps if "x" in m[1])
            return np.array([code, int(open("/proc/self/statm").read().split()[1]) * 4096])

        before = use_and_drop(5)
        print(*use_and_drop(int(sys.argv[1])) - before)
    """
    code, resident = map(int, run_python(script, compilations, threads=1).split())
    assert code <= 0
    assert resident < (4 << 20) + compilations * (16 << 10)  # An arena, an output or a packed weight is a megabyte.
