"""PyTorch's whole promotion table, by real calls."""

import itertools
import operator

import pytest
import torch
from support import assert_close

import anyshape

DTYPES = [dtype.name for dtype in anyshape.DType]
OPERANDS = [*itertools.product(DTYPES, ([1, 2, 7], 3)), (None, True), (None, 3), (None, 2.5)]
OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv, operator.mod, operator.lt, operator.or_]


def make(library, dtype, values):
    return values if dtype is None else library.tensor(values).to(getattr(library, dtype))


def assert_same_outcome(function, *operands):
    ours, theirs = ([make(library, *operand) for operand in operands] for library in (anyshape, torch))
    try:
        expected = function(*theirs)
    except RuntimeError:
        with pytest.raises(anyshape.Error):
            function(*ours)
    else:
        assert_close(function(*ours), expected)


@pytest.mark.parametrize("function", [*OPERATORS, operator.iadd, operator.itruediv], ids=lambda f: f.__name__)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_pair_of_operands(function, dtype):
    for left, right in itertools.product([(dtype, [1, 2, 7]), (dtype, 3)], OPERANDS):
        assert_same_outcome(function, left, right)
        if right[0] is None and function in OPERATORS:
            assert_same_outcome(function, right, left)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(DTYPES, repeat=2)))
def test_every_conversion(source, target):
    ours, theirs = (
        make(library, source, [0, 0.4, 1, 2.7, 100.3]).to(getattr(library, target)) for library in (anyshape, torch)
    )
    assert str(ours.dtype) == target
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_and_reductions_choose_pytorchs_dtype(dtype):
    assert_same_outcome(lambda x: (x.sum(), x.prod(), x.amax(), x.exp(), x.sqrt(), x[[0]]), (dtype, [1, 2, 7]))
