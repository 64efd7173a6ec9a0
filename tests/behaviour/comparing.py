"""Makes a test of a case: a function that takes `compile` and returns what it observed.

The oracle is the case itself, given a `compile` that returns its argument.
"""

import math
import random
import re
import threading
import warnings
from collections.abc import Mapping
from contextlib import contextmanager

import numpy as np
import torch

import anyshape

# The first that a label contains applies.
_TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float": 3e-4, "complex": 3e-4}


def _plain(value):
    """Returns a label, and an array or a list of more such pairs."""
    if isinstance(value, torch.Tensor):
        label = f"{type(value).__name__} {value.dtype} {list(value.shape)} requires_grad={value.requires_grad}"
        dense = value.detach().as_subclass(torch.Tensor).to_dense()
        return label, np.array(dense.to(torch.complex128 if dense.is_complex() else torch.float64).numpy())
    if isinstance(value, np.ndarray | np.generic | float):
        return f"{type(value).__name__} {np.asarray(value).dtype} {np.shape(value)}", np.array(value, np.float64)
    if isinstance(value, Mapping):
        return f"a mapping of {len(value)} items", [_plain(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return f"{len(value)} items", [_plain(item) for item in value]
    return re.sub("0x[0-9a-f]+", "", repr(value)), []


def _assert_same(actual, expected, path):
    (label, got), (wanted_label, wanted) = actual, expected
    assert label == wanted_label, f"{path} is {label}, where eager has {wanted_label}"
    if isinstance(wanted, list):
        for index, pair in enumerate(zip(got, wanted, strict=True)):
            _assert_same(*pair, f"{path}[{index}]")
        return
    tolerance = next((tolerance for name, tolerance in _TOLERANCES.items() if name in label), 0)
    finite = np.abs(wanted[np.isfinite(wanted)])
    scale = math.sqrt((finite**2).mean()) if finite.size else 0
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * max(scale, 0.1), err_msg=path)


def _observed(case, compile):
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        return _plain(case(compile))


@contextmanager
def _beside_another_thread():
    """With one, as in any notebook or server, a trace has to tell its own changes from other threads'."""
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def like_eager(case):
    def test():
        expected = _observed(case, lambda function: function)
        with _beside_another_thread():
            _assert_same(_observed(case, anyshape.compile), expected, "the result")

    test.__name__, test.__doc__ = case.__name__, case.__doc__
    return test
