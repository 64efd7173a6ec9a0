"""What libraries commonly do must give eager's results, and must not cost a trace at every call."""

import functools
import sys
import types
from sys import modules

import pytest
import sympy
import torch
from support import assert_close, traces_of
from torch import nn

import anyshape

pytestmark = pytest.mark.usefixtures("no_grad")


def costs(fast):
    """Returns the numbers of programs, traces and eager calls."""
    return len(fast.programs), traces_of(fast), fast.eager_calls


def compiled_and_checked(function, inputs):
    fast = anyshape.compile(function)
    for x in inputs:
        assert_close(fast(x), function(x))
    return fast


def test_a_branch_on_an_empty_selection_stays_native():
    """torchvision's batched_nms and PyG's GATConv return early in this way."""

    def positives(x):
        kept = x[x > 0]
        if kept.numel() == 0:
            return kept
        return kept.softmax(0)

    some, none = ([torch.linspace(-2, last, n) for n in (9, 4, 30)] for last in (1, -1))
    assert costs(compiled_and_checked(positives, some)) == (1, 1, 0)
    assert costs(compiled_and_checked(positives, (some + none) * 2)) == (2, 2, 0)


def test_a_size_stays_a_symbol_when_a_cache_tries_to_hash_it():
    """einops skips its cache when a size cannot be hashed."""

    def plan(shape):
        return shape[0], shape[1] // 2, 2 * shape[2]

    cached = functools.lru_cache(plan)

    def fold(x):
        try:
            shape = cached(x.shape)
        except TypeError:
            shape = plan(x.shape)
        return (x * 2).reshape(shape).sum(1)

    assert costs(compiled_and_checked(fold, [torch.randn(2, 2 * n, 4) for n in range(1, 41)])) == (1, 1, 0)


def test_a_list_of_tensors_that_forward_rebuilds_is_not_traced_at_every_call():
    """RAFT's CorrBlock and kornia's AugmentationSequential keep such a list."""

    class Keeps(nn.Module):
        def __init__(self):
            super().__init__()
            self.pyramid = [torch.tensor(0)]

        def forward(self, x):
            self.pyramid = []
            self.pyramid.append(x * 2)
            return x + self.pyramid[0]

    model, oracle = Keeps(), Keeps()
    fast = anyshape.compile(model)
    for x in torch.randn(40, 3):
        assert_close((fast(x), model.pyramid), (oracle(x), oracle.pyramid))
    programs, traces, eager_calls = costs(fast)
    assert (programs, eager_calls) == (1, 0)
    assert traces <= 2  # The second may find that the list changes at every call.


class Plain:
    def __init__(self, x):
        self.x = x


class Callable(Plain):
    """PyG's Data is callable."""

    def __call__(self):
        return self.x


@pytest.mark.parametrize("kind", [Plain, Callable])
def test_an_object_that_is_only_read_is_known_by_its_structure(kind):
    fast = compiled_and_checked(lambda data: data.x.relu().sum(0), [kind(torch.randn(n, 4)) for n in range(2, 14)])
    assert costs(fast) == (1, 1, 0)


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_subclass_runs_eagerly_and_plain_tensors_stay_native():
    class Meta(torch.Tensor):
        """MONAI's MetaTensor is such a class."""

    fast = anyshape.compile(lambda x: x * 2)
    for kind in Meta, torch.Tensor, Meta, torch.Tensor:
        x = torch.randn(3).as_subclass(kind)
        result = fast(x)
        assert type(result) is kind
        assert_close(result, x * 2)
    assert costs(fast) == (1, 1, 2)


def test_an_import_costs_no_trace_where_sys_modules_is_named_and_not_read(monkeypatch):
    fast = compiled_and_checked(lambda x: x * 2 if x.ndim else "jax" in modules, map(torch.randn, range(2, 8)))
    monkeypatch.setitem(sys.modules, "imported_later", types.ModuleType("imported_later"))
    assert_close(fast(torch.ones(3)), torch.full((3,), 2.0))
    assert costs(fast) == (1, 1, 0)


def test_state_that_forward_never_reads_costs_no_trace():
    """A LightningModule points at its trainer."""

    class Trainer:
        step = 0

    model = nn.Linear(4, 4)
    model.trainer = trainer = Trainer()
    fast = anyshape.compile(model)
    for trainer.step, x in enumerate(torch.randn(40, 3, 4)):
        assert_close(fast(x), model(x))
    assert costs(fast) == (1, 1, 0)


def test_a_library_that_is_named_and_never_runs_is_not_guarded(monkeypatch):
    fast = compiled_and_checked(lambda x: x * 2 if x.ndim else sympy.solve(x), map(torch.randn, range(2, 8)))
    monkeypatch.setitem(sympy.solve.__globals__, "_solve", None)  # `solve` calls this.
    assert_close(fast(torch.ones(3)), torch.full((3,), 2.0))
    assert costs(fast) == (1, 1, 0)
