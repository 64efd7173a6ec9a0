"""Runs the same lines of Python with anyshape and with PyTorch, and compares what comes of them."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from support import assert_close

import anyshape


def run(library, code):
    """The value of the last of the statements, which `; ` separates. `lib` is the library."""
    names = {
        "lib": library, "np": np, "copy": copy, "pickle": pickle,
        "x": library.arange(24.0).reshape(2, 3, 4).clone(),
        "m": library.arange(6.0).reshape(2, 3).clone(),
        "v": library.arange(4.0),
        "i": library.arange(4),
        "w": library.tensor([0.5, -1.0, 2.0, 3.0], requires_grad=True),
        "u": library.tensor([[1.5, 0.25], [-2.0, 4.0]], requires_grad=True),
    }  # fmt: skip
    *statements, last = code.split("; ")
    for statement in statements:
        exec(statement, names)
    return eval(last, names)


def _run_torch(code):
    with warnings.catch_warnings(action="ignore"):
        return run(torch, code)


def assert_same(code):
    assert_close(run(anyshape, code), _run_torch(code))


def assert_both_refuse(code, cause):
    """Ours names the cause, and can be caught as PyTorch's."""
    with pytest.raises((RuntimeError, IndexError, TypeError, ValueError)) as theirs:
        _run_torch(code)
    with pytest.raises(anyshape.Error) as ours:
        run(anyshape, code)
    assert cause in ours.value.cause
    assert isinstance(ours.value, RuntimeError if isinstance(theirs.value, RuntimeError) else theirs.type)
