"""Tensors on their way to and from other libraries, pickles and copies."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from support import as_numpy, assert_close, raises_saying
from twins import assert_same

import anyshape

DTYPES = [dtype.name for dtype in anyshape.DType]
LAYOUTS = {"dense": lambda x: x, "strided": lambda x: x.T[::2], "0-d": lambda x: x[1, 1], "empty": lambda x: x[:0]}
DUPLICATES = {
    "deepcopy": copy.deepcopy,
    "pickle 2": lambda x: pickle.loads(pickle.dumps(x, 2)),
    "pickle 5": lambda x: pickle.loads(pickle.dumps(x, 5)),
}
every_dtype, every_layout = pytest.mark.parametrize("dtype", DTYPES), pytest.mark.parametrize("layout", LAYOUTS)


def sample(library, dtype, layout):
    return LAYOUTS[layout](library.arange(1, 7).reshape(2, 3).to(getattr(library, dtype)))


@every_dtype
@every_layout
@pytest.mark.parametrize(("maker", "taker"), [(torch, anyshape), (anyshape, torch)], ids=["from torch", "to torch"])
def test_dlpack_shares_memory_with_torch(maker, taker, dtype, layout):
    made = sample(maker, dtype, layout)
    taken = taker.from_dlpack(made)
    assert_close(taken, sample(torch, dtype, layout))
    taken.zero_()
    assert not made.any()
    made.fill_(1)
    del made
    gc.collect(0)
    assert taken.all()


@every_dtype
@every_layout
def test_memory_is_shared_with_numpy(dtype, layout):
    array = as_numpy(sample(torch, dtype, layout))
    x = anyshape.from_dlpack(array)
    exported = [x.numpy(), np.asarray(x), *([np.from_dlpack(x)] if dtype != "bfloat16" else [])]
    for back in exported:
        assert_close(back, array)
        assert np.shares_memory(back, array) or not array.size
    assert not np.shares_memory(np.array(x), array)


def test_memory_that_cannot_be_shared_or_written_is_refused():
    frozen = np.ones(3)
    frozen.flags.writeable = False
    for attempt, cause in [
        (lambda: anyshape.from_dlpack(frozen).zero_(), "read-only"),
        (lambda: anyshape.from_dlpack([1, 2]), "list cannot be shared"),
        (lambda: anyshape.from_dlpack(np.ones(2, ">f4")), "other order"),
        (lambda: anyshape.from_dlpack(np.ones(2, np.complex64)), "complex64 is not supported"),
        (lambda: anyshape.from_dlpack(torch.ones(2, requires_grad=True)), "detach"),
    ]:
        with raises_saying(anyshape.Error, cause):
            attempt()
    with pytest.raises(BufferError, match="negative stride"):
        torch.from_dlpack(anyshape.from_dlpack(np.ones(3)[::-1]))


def test_a_lazily_negated_torch_tensor_keeps_its_sign():
    negated = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert anyshape.tensor(negated).tolist() == [-2, 4]
    with pytest.raises(anyshape.Error, match="resolve_neg"):
        anyshape.from_dlpack(negated)


@every_dtype
@every_layout
@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_a_duplicate_is_equal_and_independent(duplicate, dtype, layout):
    x = sample(anyshape, dtype, layout)
    other = DUPLICATES[duplicate](x)
    assert_close(other, x)
    assert other.dtype is x.dtype
    other.zero_()
    assert_close(x, sample(torch, dtype, layout))


@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_a_duplicate_is_a_leaf_with_a_gradient_of_its_own(duplicate):
    x = anyshape.ones(2, requires_grad=True)
    (x * 2).sum().backward()
    first, again = DUPLICATES[duplicate]([x, x])
    (first * 3).sum().backward()
    assert first is again and first.is_leaf
    assert (x.grad.tolist(), first.grad.tolist()) == ([2, 2], [5, 5])


def test_tensors_copied_together_still_share_memory():
    assert_same("a, b, c = copy.deepcopy([x, x[1, 1:].T, x[0, 0].expand(2, 4)]); a += 1; b *= 2; a, b, c, x")


def test_a_read_only_array_unpickles_writable():
    frozen = np.frombuffer(bytes(8), np.float32)
    assert DUPLICATES["pickle 5"](anyshape.from_dlpack(frozen)).add_(1).tolist() == [1, 1]


def test_the_slow_bfloat16_library_is_imported_only_when_it_is_needed(run_python):
    script = """
import sys, anyshape
anyshape.compile(lambda x: x.nan_to_num() * 2)(anyshape.ones(3))
assert "ml_dtypes" not in sys.modules
assert anyshape.ones(2, dtype=anyshape.bfloat16).numpy().dtype.name == "bfloat16"
"""
    run_python(script)
