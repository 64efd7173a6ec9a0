"""A loaded function gives what eager gives, or says why it cannot."""

import copy
import dataclasses
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from archive.models import Encoder, tokens
from support import assert_close, raises_saying
from torch import nn

import anyshape
from anyshape.errors import ArgumentError


def test_one_call_is_enough_for_every_shape(reloaded):
    model = Encoder()
    loaded = reloaded(model, (*tokens(2, 5), 0.5))
    for batch, length, scale in (1, 1, 1.0), (0, 3, 2.0), (7, 32, -0.25):
        assert_close(loaded(*(inputs := tokens(batch, length)), scale), model(*inputs, scale))
    assert_close(loaded(mask=inputs[1], ids=inputs[0]), model(*inputs))
    assert len(loaded.programs) == 1


def test_shapes_that_it_does_not_serve_get_those_that_it_does(reloaded):
    loaded = reloaded(Encoder(), tokens(2, 5))
    with pytest.raises(anyshape.ShapeError, match=r"(?s)it was saved for:.*ids=int64\[\?, \?\].*ids.shape\[1\] <= 32"):
        loaded(*tokens(2, 33))
    with pytest.raises(IndexError, match="index 50 is out of range for an embedding table of size 50"):
        loaded([[50]], [[1]])


def test_the_safetensors_library_reads_the_weights_and_tied_ones_are_there_once(saved):
    model = Encoder()
    tensors = safetensors.torch.load_file(saved(model, tokens(2, 5), (tokens(2, 5)[0], torch.ones(2, 5))))
    assert len(tensors) == len(list(model.parameters()))
    assert_close(tensors, {name: model.state_dict()[name] for name in tensors})


def test_weights_of_every_dtype_survive(saved):
    dtypes = [getattr(torch, dtype.name) for dtype in anyshape.DType]
    weights = [(torch.rand(3, 1) * 3).to(dtype) for dtype in dtypes]

    def function(x):
        return [weight.expand(3, x.shape[0]) for weight in weights]

    path = saved(function, [torch.ones(2)])
    assert_close(anyshape.load(path)(torch.ones(5)), function(torch.ones(5)))
    theirs = {x.dtype: x for x in safetensors.torch.load_file(path).values()}
    assert_close([theirs[dtype] for dtype in dtypes], weights)


def test_transposed_sliced_and_expanded_weights(saved):
    base = torch.randn(6, 4)
    turned, part, row, negated = base.T, base[1:5:2], base[0].expand(4, 4), torch._neg_view(base)

    def function(x):
        return x @ turned, x @ turned @ base, x @ part.T, x @ row, x.sum() + turned, negated + x.sum()

    path = saved(function, [torch.randn(2, 4)])
    assert_close(anyshape.load(path)(x := torch.randn(3, 4)), function(x))
    assert len(safetensors.torch.load_file(path)) == 4


def test_a_harmless_guard_leaves_no_hole_and_a_real_branch_is_never_guessed(reloaded):
    def function(x):
        label = "many" if x.shape[0] > 1 else "one"
        return (x * 2 if x.shape[1] < 10 else x + 1), bool(label)

    loaded = reloaded(function, [torch.randn(3, 4)])
    assert_close(loaded(x := torch.randn(1, 9)), function(x))
    with pytest.raises(anyshape.ShapeError, match=r"(?s)not saved for these sizes.*where x.shape\[1\] <= 9"):
        loaded(torch.randn(3, 10))
    loaded = reloaded(function, [torch.randn(3, 4)], [torch.randn(3, 40)])
    for shape in (1, 9), (1, 10), (5, 10):
        assert_close(loaded(x := torch.randn(shape)), function(x))


@pytest.mark.parametrize("policy", ["static", "auto"])
def test_each_trace_of_a_policy_keeps_its_guards(reloaded, policy):
    loaded = reloaded(lambda x: x.cumsum(0), [torch.randn(3, 2)], [torch.randn(4, 2)], shapes=policy)
    for rows in 3, 4:
        assert_close(loaded(x := torch.randn(rows, 2)), x.cumsum(0))
    with pytest.raises(anyshape.ShapeError, match="not saved for these sizes"):
        loaded(torch.randn(3, 5))


def test_marks_and_hints_are_kept(saved):
    x = torch.randn(5, 3)
    anyshape.mark_dynamic(x, 0, min=2, max=9, hint_override=8)
    loaded = anyshape.load(saved(lambda x: x.sum(0), [x]))
    assert list(loaded.programs[0].graph.hints.values()) == [8]
    assert_close(loaded(x := torch.randn(9, 1)), x.sum(0))
    with pytest.raises(anyshape.ShapeError, match=r"x.shape\[0\] <= 9"):
        loaded(torch.randn(10, 3))


class Pair(NamedTuple):
    low: torch.Tensor
    count: int


@dataclasses.dataclass
class Summary:
    pair: Pair
    note: str


def test_structures_and_numbers_go_both_ways(tmp_path):
    def function(batch, *rest, k, flag=False):
        x = batch["x"][0] + rest[0]
        pair = Pair(x.min(), x.shape[0] * k)
        return [Summary(pair, "done"), {"half": k / 2, 3: k > 2, "same": rest[0], "fixed": torch.ones(2), "no": None}]

    fast = anyshape.compile(function)
    fast({"x": [torch.randn(3)]}, torch.randn(3), k=2)
    loaded = _saver(tmp_path)(fast)
    args = {"x": [torch.randn(5)]}, torch.randn(5)
    (summary, rest), (expected, expected_rest) = loaded(*args, k=7, flag=False), function(*args, k=7)
    assert (type(summary), type(summary.pair), summary.note) == (Summary, Pair, "done")
    assert_close([summary.pair, rest], [expected.pair, expected_rest])
    with pytest.raises(ArgumentError, match="saved without the argument 'flag'"):
        loaded(*args, k=7, flag=True)


def test_a_class_that_cannot_be_found_comes_back_with_its_fields(reloaded):
    @dataclasses.dataclass
    class Local:
        pair: tuple

    class LocalPair(NamedTuple):
        double: np.ndarray

    result = reloaded(lambda x: Local(LocalPair(x * 2)), [np.ones(3)])(np.arange(2.0))
    assert result.pair is result["pair"] is result[0] and list(result) == ["pair"]
    assert_close([result.pair.double, result.pair[0]], [np.array([0.0, 2])] * 2)


def test_data_dependent_sizes_loops_and_symbolic_steps(reloaded):
    lstm = nn.LSTM(3, 4)

    def function(x, step):
        kept = x[x[:, 0] > 0]
        return kept.sum(0), kept.shape[0], lstm(x)[0], x[::step], x[:, 1].sum().item() * 2

    loaded = reloaded(function, (torch.randn(6, 3), 2))
    for rows, step in (1, 1), (11, 3):
        *ours, number = loaded(x := torch.randn(rows, 3), step)
        assert_close(ours, function(x, step)[:-1])
        assert number == pytest.approx(function(x, step)[-1], abs=1e-5)


def test_writes_to_arguments(reloaded):
    def function(x, y, step):
        x[1::step] += y.sum()
        return x

    loaded = reloaded(function, (torch.randn(6), torch.randn(2), 2))
    x, y = torch.randn(9), torch.randn(4)
    expected = function(x.clone(), y, 3)
    assert loaded(x, y, 3) is x
    assert_close(x, expected)
    for args, cause in ((x, x[:2]), "overlap"), ((x.tolist(), y), "written in place"):
        with pytest.raises(anyshape.Error, match=cause):
            loaded(*args, 2)
    assert_close(x, expected)


class Cumulative(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.eye(2))

    def forward(self, x):
        self.total.add_(x.sum(0))
        return x @ self.total, self.total


def test_a_buffer_goes_on_from_where_it_was_saved_or_pickled(saved, tmp_path):
    model = Cumulative()
    loaded = anyshape.load(saved(model, [torch.randn(3, 2)]))
    for duplicate in lambda f: f, lambda f: pickle.loads(pickle.dumps(f, 5)), copy.deepcopy, _saver(tmp_path):
        earlier, loaded = loaded, duplicate(loaded)
        assert_close(loaded(x := torch.randn(4, 2)), model(x))
        if earlier is not loaded:
            earlier(x)  # Its state is its own.
        assert_close(loaded(x), model(x))


def _saver(folder):
    def through_a_file(function):
        anyshape.save(function, folder / "again.anyshape")
        return anyshape.load(folder / "again.anyshape")

    return through_a_file


def test_the_file_holds_the_model_as_it_is_when_saved(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.1))
    fast = anyshape.compile(model)
    fast(x := torch.randn(4, 3))
    model[0].weight.mul_(2)
    model[1].negative_slope = 0.7
    assert_close(_saver(tmp_path)(fast)(x), model(x))


def test_a_loaded_function_outlives_its_file(saved):
    model = Encoder()
    path = saved(model, inputs := tokens(2, 5))
    loaded, other = anyshape.load(path), saved(Encoder(), inputs)
    os.link(path, link := path.with_suffix(".link"))
    path.unlink()
    assert_close(pickle.loads(pickle.dumps(loaded))(*inputs), model(*inputs))
    link.write_bytes(other.read_bytes())
    assert_close(loaded(*inputs), model(*inputs))
    with pytest.raises(anyshape.ArchiveError, match="overwritten since it was loaded"):
        pickle.dumps(loaded)


def test_threads_share_a_loaded_function(reloaded):
    model = Encoder()
    loaded, calls = reloaded(model, tokens(2, 5)), [tokens(1 + n % 5, 1 + n) for n in range(32)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda call: loaded(*call), calls)), [model(*call) for call in calls])


def test_a_file_loads_on_every_kind_of_processor_that_this_one_can_imitate(saved, monkeypatch):
    model = Encoder()
    path, inputs = saved(model, tokens(2, 5)), tokens(3, 19)
    for name in anyshape.backends.llvm.target.runnable_targets():
        monkeypatch.setenv("ANYSHAPE_CPU_TARGET", name)
        assert_close(anyshape.load(path)(*inputs), model(*inputs))


class Bookkeeper(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.calls, self.last, self.finish = 0, None, finish

    def forward(self, x):
        result = self.finish(self, x)
        self.calls, self.last = self.calls + 1, result
        return result


def test_state_that_results_do_not_depend_on_is_left_out(reloaded):
    model = Bookkeeper(lambda self, x: x * 2)
    assert_close(reloaded(model, [torch.randn(3)])(x := torch.randn(5)), x * 2)
    assert model.calls == 1


def _shared_buffers():
    whole = torch.zeros(4)
    part = whole[:2]
    return lambda x: whole.add_(x.sum()).sum() + part


_custom = anyshape.define("archive::custom(Tensor x) -> Tensor")
_custom.register("CPU", lambda x: x + 1)


@pytest.mark.filterwarnings("ignore:anyshape")
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.lgamma(x), r"(?s)PyTorch runs \S*lgamma.*test_round_trip.py"),
        (lambda x: _custom(x), "Python or PyTorch runs .*custom"),
        (lambda x: torch.view_as_complex(x.view(-1, 2)), "the result is complex"),
        (lambda x: (x, x.dtype), r"the result\[1\] is a dtype"),
        (Bookkeeper(lambda self, x: x + self.calls), "keeps state"),
        (Bookkeeper(lambda self, x: x + 1 if self.calls < 5 else x + 2), "keeps state"),
        (Bookkeeper(lambda self, x: x + 1 if self.last is None else x + self.last), "keeps state"),
        (_shared_buffers(), "shares memory with another tensor"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_by_name(saved, tmp_path, function, cause):
    with raises_saying(anyshape.UnsupportedError, cause):
        saved(function, [torch.rand(4)])
    assert not list(tmp_path.iterdir())


def test_mistakes_in_calling_save(tmp_path):
    fast, path = anyshape.compile(lambda x: x + 1), tmp_path / "file"
    for args, cause in ((fast, path), "nothing to save"), ((Encoder(), path), "plain Encoder"), ((path, fast), "path"):
        with pytest.raises(ArgumentError, match=cause):
            anyshape.save(*args)
    fast(np.ones(2))
    with pytest.raises(FileNotFoundError, match="absent/file"):
        anyshape.save(fast, tmp_path / "absent" / "file")
