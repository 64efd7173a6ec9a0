"""Inputs as people really have them."""

import numpy as np
import pytest
import torch
from archive.models import Encoder, tokens
from support import assert_close, raises_saying

import anyshape


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    model, path = Encoder().requires_grad_(False), tmp_path_factory.mktemp("inputs") / "encoder.anyshape"
    fast = anyshape.compile(model)
    fast(*tokens(2, 5))
    anyshape.save(fast, path)
    ids, mask = tokens(3, 7)
    return anyshape.load(path), ids.numpy(), mask.numpy(), model(ids, mask)


def _read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


FORMS = {
    "int32": lambda x: x.astype(np.int32),
    "uint32": lambda x: x.astype(np.uint32),
    "fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(">i8"),
    "big-endian int32": lambda x: x.astype(">i4"),
    "read-only": _read_only,
    "unaligned": lambda x: np.frombuffer(b"-" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "reversed": lambda x: x[::-1].copy()[::-1],
    "lists": lambda x: x.tolist(),
    "list of rows": list,
    "torch": torch.from_numpy,
    "torch int32": lambda x: torch.from_numpy(x).int(),
    "anyshape": anyshape.tensor,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_of_the_same_values_gives_the_same_result(case, form):
    loaded, ids, mask, expected = case
    result = loaded(given := FORMS[form](ids), FORMS[form](mask))
    assert_close(result, expected)
    assert type(result["logits"]) is (np.ndarray if isinstance(given, list) else type(given))


def test_a_mask_may_be_bool(case):
    loaded, ids, mask, expected = case
    assert_close(loaded(ids, mask.astype(bool)), expected)


@pytest.mark.parametrize("function", [lambda x, m: x[m], lambda x, m: x * (m * m + m), lambda x, m: x * ~(m * m)])
def test_bools_are_refused_where_they_would_mean_something_else(reloaded, function):
    loaded = reloaded(function, (torch.randn(3), torch.tensor([0, 1, 1])))
    with pytest.raises(TypeError, match="m must hold int64, not bool"):
        loaded(np.ones(3, np.float32), np.array([False, True, True]))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda f, ids, mask: f(ids), "the argument 'mask' is missing"),
        (lambda f, ids, mask: f(ids, mask, types=ids), "it has no argument 'types'"),
        (lambda f, ids, mask: f(ids, masks=mask), "did you mean 'mask'"),
        (lambda f, ids, mask: f(ids, mask, 1.0, 2), "takes 3 positional arguments, but got 4"),
        (lambda f, ids, mask: f(ids, mask, ids=ids), "'ids' was given twice"),
        (lambda f, ids, mask: f(ids, mask, scale=2.0), "saved without the argument 'scale'"),
        (lambda f, ids, mask: f(ids[0], mask[0]), r"(?s)ids must have 2 axes.*ids\[None\]"),
        (lambda f, ids, mask: f(ids + 0.5, mask), "ids must hold int64, not float64"),
        (lambda f, ids, mask: f(np.full(ids.shape, 2**63, np.uint64), mask), "beyond int64"),
        (lambda f, ids, mask: f([[1, 2], [3]], mask), "the rows of ids differ in length"),
        (lambda f, ids, mask: f(["some text"], mask), "ids must be a tensor, an array or lists of numbers"),
        (lambda f, ids, mask: f(ids, None), "mask must be a tensor"),
        (lambda f, ids, mask: f(ids, mask[:, :4]), r"mask.shape\[1\] is 4"),
    ],
)
def test_a_mistake_is_named_with_the_calls_that_the_file_serves(case, call, cause):
    with raises_saying(anyshape.Error, cause) as error:
        call(*case[:3])
    assert "Encoder.forward(ids=int64[?, ?], mask=int64[" in str(error.value)


def test_floats_widen_but_are_never_rounded_in_silence(reloaded):
    loaded = reloaded(lambda x: x * 3, [np.ones(2, np.float32)])
    for given in np.array([0.5, 2], np.float16), [0.5, 2]:
        assert_close(loaded(given), np.array([1.5, 6], np.float32))
    with pytest.raises(TypeError, match="x must hold float32, not float64"):
        loaded(np.ones(2))


def test_a_tensor_that_was_traced_as_two_arguments_must_be_the_same_in_both(reloaded):
    loaded = reloaded(lambda x, y: x - 2 * y, [x := np.arange(3.0), x])
    assert_close(loaded(x, x.copy()), -x)
    with pytest.raises(anyshape.Error, match="y must be the same as x"):
        loaded(x, x + 1)
