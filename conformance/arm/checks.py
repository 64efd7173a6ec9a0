"""The emulated half of `make arm`, which has no PyTorch. Each check gets the folder that `expected.py` filled."""

import ctypes
import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile
from pathlib import Path

import integer_tiles
import numpy as np
from safetensors import safe_open

import anyshape
from anyshape.backends.llvm.target import current_target

# Relative and absolute, as in the tests on the host.
TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
CHECKS = []
check = CHECKS.append


def assert_close(actual, expected, tolerance=None):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if tolerance is not None:
        error = np.linalg.norm(actual.astype(float) - expected.astype(float)) / np.linalg.norm(expected.astype(float))
        assert error < tolerance, f"the relative error is {error:.1e}"
    elif each := TOLERANCES.get(expected.dtype.name):
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=each, atol=each)
    else:
        np.testing.assert_array_equal(actual, expected)


def calls_of(path):
    """Yields each call's arguments, its results and its tolerance."""
    with safe_open(path.with_suffix(".calls"), "numpy") as file:
        keys, tolerance = file.keys(), (file.metadata() or {}).get("tolerance")
        tensors = {key: file.get_tensor(key) for key in keys}
    for number in sorted({key.partition(".")[0] for key in tensors}, key=int):
        own = {key.partition(".")[2]: x for key, x in tensors.items() if key.startswith(f"{number}.")}
        expected = list(map(own.pop, takewhile(own.__contains__, map(str, count()))))
        yield own, expected, tolerance and float(tolerance)


def assert_gives(loaded, call):
    arguments, results, tolerance = call
    for actual, expected in zip(loaded(**arguments), results, strict=True):
        assert_close(actual, expected, tolerance)


@check
def the_target_is_the_emulated_processor(folder):
    has_dot_product = bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)
    assert (current_target().name, current_target().cpu) == ("neon", "neoverse-n1" if has_dot_product else "cortex-a72")
    assert current_target().has_dot_product == has_dot_product


@check
def saved_files(folder):
    paths = sorted(folder.glob("*.calls"))
    assert paths
    for path in paths:
        loaded = anyshape.load(path.with_suffix(".anyshape"))
        try:
            for call in calls_of(path):
                assert_gives(loaded, call)
        except AssertionError as error:
            error.add_note(f"in {path.stem}")
            raise


@check
def each_integer_tile_is_exact(folder):
    integer_tiles.check_tiles()
    for precision in "int16", "int8":
        integer_tiles.check_worst_rounding(precision)


@check
def a_decoder_generates_what_transformers_does(folder):
    loaded, tokens = anyshape.load(folder / "decoder.anyshape"), np.load(folder / "decoder.npy")
    assert_close(loaded.generate(tokens[:, :7], max_new_tokens=12, min_new_tokens=12, pad_token_id=0), tokens)


@check
def threads_share_the_pool_and_a_function(folder):
    loaded, calls = anyshape.load(folder / "encoder.anyshape"), list(calls_of(folder / "encoder"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: assert_gives(loaded, call), calls * 4))


@check
def workers_take_a_share_of_a_large_product(folder):
    random = np.random.default_rng(0)
    x, weight = (random.integers(-3, 4, shape) for shape in ((512, 256), (256, 384)))
    fast, floats = anyshape.compile(np.matmul, strict=True), (x.astype(np.float32), weight.astype(np.float32))
    expected = x @ weight
    for _ in range(2):  # The second call compiles the fast path.
        fast(*floats)
    process, own = time.process_time(), time.thread_time()
    results = [fast(*floats) for _ in range(3)]
    assert all(np.array_equal(result, expected) for result in results)
    assert time.process_time() - process > 1.2 * (time.thread_time() - own), "only the calling thread ran"


@check
def a_forked_child_runs(folder):
    loaded, calls = anyshape.load(folder / "float32.anyshape"), list(calls_of(folder / "float32"))
    assert_gives(loaded, calls[-1])
    if not (child := os.fork()):
        os._exit(not passes(assert_gives, loaded, calls[-1]))
    assert os.waitpid(child, 0)[1] == 0


@check
def a_trace_follows_python_state(folder):
    """The profile hook, the guard tables and the fast path are native code too."""
    state = {"scale": 2.0}
    fast = anyshape.compile(lambda x: np.tanh(x[x > 0]).sum() * state["scale"], strict=True)
    for length, state["scale"] in (5, 2.0), (0, 2.0), (33, 2.0), (7, -3.0):
        x = np.linspace(-1, 2, length)
        assert_close(fast(x), np.tanh(x[x > 0]).sum() * state["scale"])


def passes(function, *arguments):
    try:
        function(*arguments)
    except Exception:
        traceback.print_exc()
        return False
    return True


def main(folder, *names):
    failed, by_name = 0, {function.__name__: function for function in CHECKS}
    for name in names or by_name:
        start, is_right = time.monotonic(), passes(by_name[name], Path(folder))
        print(f"  {'ok    ' if is_right else 'FAILED'} {name} ({time.monotonic() - start:.0f} s)", flush=True)
        failed += not is_right
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
