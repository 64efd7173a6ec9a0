"""A compiled module can be used in place of the original."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from support import assert_close
from torch import nn

import anyshape


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 3)

    def forward(self, x, *, scale: float = 1.0):
        return self.inner(x).relu() * scale

    def predict(self, x):
        return self(x).argmax(-1)


@pytest.fixture
def x():
    return torch.randn(5, 4)


def test_it_looks_like_the_original():
    model = Net()
    fast = anyshape.compile(model)
    assert isinstance(fast, Net) and type(fast).__name__ == "Net" and repr(fast) == repr(model)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert fast.inner is model.inner and fast.eval() is fast and not model.training
    assert not hasattr(fast, "missing")


def test_its_methods_reach_the_compiled_forward_and_the_originals_do_not(x):
    model = Net()
    fast, keys = anyshape.compile(model), set(vars(model))
    expected = model.predict(x)
    assert fast.programs == []
    assert_close(fast.predict(x), expected)
    assert len(fast.programs) == 1
    assert type(model) is Net and set(vars(model)) == keys and not hasattr(model, "programs")
    model(x).sum().backward()
    assert model.inner.weight.grad is not None


def test_the_modules_own_attribute_wins_over_ours():
    model = Net()
    model.programs = "mine"
    assert anyshape.compile(model).programs == "mine"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))])
def test_a_copy_is_compiled_and_independent(duplicate, x):
    fast = anyshape.compile(Net())
    before = fast(x)
    twin = duplicate(fast)
    assert_close(twin(x), before)
    nn.init.constant_(twin.inner.weight, 0), nn.init.constant_(twin.inner.bias, 2)
    assert_close([fast(x), twin(x)], [before, torch.full((5, 3), 2.0)])
    assert len(twin.programs) == 1


def test_a_shallow_copy_has_attributes_of_its_own(x):
    fast = anyshape.compile(Net())
    twin = copy.copy(fast)
    twin.label = "twin"
    assert twin.inner is fast.inner and not hasattr(fast, "label")
    assert_close(twin(x), fast(x))
    assert len(twin.programs) == 1


def test_a_slice_of_a_sequential_runs_only_its_layers(x):
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
    fast = anyshape.compile(model)
    assert_close([fast(x), fast[:1](x), len(fast)], [model(x), model[0](x), 2])


def test_compiling_twice_is_compiling_once(x):
    model = Net()
    fast = anyshape.compile(anyshape.compile(model))
    assert_close(fast(x, scale=2.0), model(x, scale=2.0))
    assert len(fast.programs) == 1 and type(fast).__base__ is Net


def test_a_compiled_child_becomes_part_of_its_parents_program(x):
    model = Net()
    child = anyshape.compile(model)
    parent = anyshape.compile(nn.Sequential(child, nn.Tanh()))
    for _ in range(2):
        assert_close(parent(x), model(x).tanh())
        model.inner = nn.Linear(4, 3)
    assert (len(parent.programs), len(child.programs)) == (1, 0)


def test_a_forward_assigned_to_the_original_is_compiled(x):
    model = Net()
    fast = anyshape.compile(model)
    fast(x)
    model.forward = lambda x: x * 2
    assert_close(fast(x), x * 2)


def test_a_forward_assigned_to_the_stand_in_stays_there(x):
    model = Net()
    fast = anyshape.compile(model)
    compiled = fast.forward
    fast.forward = lambda x: compiled(x) + 1
    assert_close(fast(x), model(x) + 1)


def test_a_modules_own_forward_can_be_replaced_by_its_compiled_form(x):
    model = Net()
    expected = model(x)
    model.forward = anyshape.compile(model.forward)
    assert_close([model(x), model(x)], [expected] * 2)
    assert len(model.forward.programs) == 1


@pytest.mark.parametrize("convert", [np.asarray, anyshape.from_dlpack])
def test_other_kinds_of_tensor_go_in_and_come_out(convert, x):
    model = Net()
    result = anyshape.compile(model)(convert(x))
    assert type(result) is type(convert(x))
    assert_close(result, model(x))
