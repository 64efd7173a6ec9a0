"""Which calls are whole, speculated, split or eager, what each costs, and what the user is told."""

import cProfile
import pstats
import sys
import time
import warnings

import pytest
import torch
from support import assert_close, traces_of
from torch import nn

import anyshape

pytestmark = pytest.mark.filterwarnings("error:anyshape runs")


@pytest.fixture(autouse=True)
def no_wrong_branch_is_too_slow(monkeypatch):
    """Otherwise a busy machine would decide whether a function goes on speculating."""
    monkeypatch.setattr("anyshape.jit.budget._NOTABLE_SECONDS", torch.inf)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))
        self.is_timed = True

    def forward(self, x):
        if self.is_timed:
            self.started = time.monotonic()
        return self.encode(x)

    def encode(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def repair(x):
    return x.nan_to_num() if x.isnan().any() else x * 2


def test_a_split_call_warns_once_and_its_like_layers_share_a_program(tmp_path):
    fast = anyshape.compile(model := Timed())
    with pytest.warns(RuntimeWarning, match=r"time\.monotonic \(test_rungs\.py:\d+: self\.started = ") as caught:
        for rows in range(1, 6):
            assert_close(fast(x := torch.randn(rows, 4)), model(x))
    assert (len(caught), len(fast.programs), traces_of(fast), fast.eager_calls) == (1, 1, 3, 5)
    report = fast.explain()
    assert "whole, for Sequential.forward" in str(report) and "split         5 calls: the code calls" in str(report)
    assert "time.monotonic" in report.to_html(tmp_path / "report.html").read_text()
    with pytest.raises(anyshape.UnsupportedError, match=r"time\.monotonic"):
        anyshape.save(fast, tmp_path / "file")


def test_a_call_is_whole_again_once_its_obstacle_is_gone():
    fast, x = anyshape.compile(model := Timed()), torch.randn(2, 4)
    with pytest.warns(RuntimeWarning):
        fast(x)
    model.is_timed = False
    assert_close(fast(x), model(x))
    assert fast.eager_calls == 1


def test_strict_raises_and_leaves_no_mark():
    fast = anyshape.compile(model := Timed(), strict=True)
    with pytest.raises(anyshape.UnsupportedError, match=r"time\.monotonic"):
        fast(torch.ones(2, 4))
    assert not hasattr(model, "started")


def test_a_method_reaches_compiled_submodules_and_the_original_does_not():
    fast, x = anyshape.compile(model := Timed()), torch.randn(2, 4)
    assert_close(fast.encode(x), model.encode(x))
    assert (len(fast.programs), fast.eager_calls) == (1, 0)
    assert "1 program, 3 native calls" in str(fast.explain())


def test_each_branch_stays_native_and_can_be_saved(tmp_path):
    fast, calls = anyshape.compile(repair), [torch.ones(3), torch.tensor([1.0, torch.nan])]
    for x in calls * 20:
        assert_close(fast(x), repair(x))
    assert (traces_of(fast), fast.eager_calls) == (2, 0) and "speculated" in str(fast.explain())
    anyshape.save(fast, tmp_path / "file")
    loaded = anyshape.load(tmp_path / "file")
    for x in calls * 3:
        assert_close(loaded(x), repair(x))


def test_a_file_refuses_a_branch_that_it_lacks(tmp_path):
    (fast := anyshape.compile(repair))(torch.ones(3))
    anyshape.save(fast, tmp_path / "file")
    with pytest.raises(anyshape.ShapeError, match="not saved for this call"):
        anyshape.load(tmp_path / "file")(torch.tensor([torch.nan]))


def test_a_random_branch_follows_the_seed_of_its_own_call():
    fast = anyshape.compile(lambda x: x + 1 if torch.rand(()) < 0.5 else x - 1)
    assert {fast(torch.zeros(())).item() for _ in range(60)} == {-1, 1}
    assert (traces_of(fast), fast.eager_calls) == (2, 0)


def test_state_that_returns_costs_no_trace():
    settings = {"active": ["a"]}
    scales = {"a": 2.0, "b": 3.0}
    fast = anyshape.compile(lambda x: x * scales[settings["active"][0]])
    for name in "ab" * 20:
        settings["active"] = [name]
        assert fast(torch.ones(())) == scales[name]
    assert (traces_of(fast), fast.eager_calls) == (2, 0)


def test_a_hook_that_only_appends_costs_no_trace():
    model, kept = nn.Sequential(nn.Tanh()), {"tanh": []}
    model[0].register_forward_hook(lambda module, given, result: kept["tanh"].append(result))
    fast = anyshape.compile(model)
    assert_close([fast(torch.randn(rows)) for rows in range(20)], kept["tanh"])
    assert (traces_of(fast), fast.eager_calls) == (1, 0)


def test_an_equal_list_is_still_watched():
    settings = {"sizes": [1, 2]}
    fast = anyshape.compile(lambda x: x * sum(settings["sizes"]))
    fast(torch.ones(()))
    settings["sizes"] = [1, 2]
    assert (fast(torch.ones(())), traces_of(fast)) == (3, 1)
    settings["sizes"].append(4)
    assert fast(torch.ones(())) == 7


def test_a_number_that_the_caller_keeps_setting_becomes_an_input(tmp_path):
    fast = anyshape.compile(model := nn.LeakyReLU())
    for step in range(1, 30):
        model.negative_slope = step / 32
        assert_close(fast(x := torch.randn(5)), model(x))
    assert (traces_of(fast), fast.eager_calls) == (3, 0)
    anyshape.save(fast, tmp_path / "file")
    assert_close(anyshape.load(tmp_path / "file")(x), model(x))


def test_tracing_stops_where_each_call_would_need_a_trace():
    settings = {"name": ""}
    fast = anyshape.compile(lambda x: x * len(settings["name"]) * 0)
    with pytest.warns(RuntimeWarning, match="traced again at every call"):
        for step in range(50):
            settings["name"] = f"{step:02}"
            fast(torch.ones(2))
    assert traces_of(fast) <= 8


def test_a_rare_kind_of_call_leaves_room_for_the_usual_one():
    fast = anyshape.compile(lambda x, unrolls: sum(x[at] for at in range(len(x))) if unrolls else x.sum())
    with pytest.warns(RuntimeWarning, match="max_programs"):
        for length in range(1, 12):
            fast(torch.ones(length), True)
    before = fast.eager_calls
    assert (fast(torch.ones(5), False), fast.eager_calls) == (5, before)


def test_a_lazy_module_compiles_at_its_second_call():
    fast = anyshape.compile(model := nn.Sequential(nn.LazyLinear(3)))
    for rows in 2, 3, 4:
        assert_close(fast(x := torch.randn(rows, 5)), model(x))
    assert (len(fast.programs), fast.eager_calls) == (1, 1)


def test_a_script_module_is_one_program():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        fast = anyshape.compile(model := torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.ReLU())))
    for rows in 2, 3:
        assert_close(fast(x := torch.randn(rows, 4)), model(x))
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


def test_a_tokenizers_batch_is_one_trace_unless_its_encodings_are_used():
    from tokenizers import Tokenizer, models
    from transformers import BatchEncoding

    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))

    def batch(rows):
        return BatchEncoding({"ids": torch.ones(rows, 2)}, tokenizer.encode_batch(["a"] * rows))

    fast = anyshape.compile(lambda batch: batch["ids"] + 1)
    assert [fast(batch(rows)).sum() for rows in (1, 2, 3)] == [4, 8, 12]
    assert (traces_of(fast), fast.eager_calls) == (1, 0)
    with pytest.warns(RuntimeWarning, match="written in C"):
        assert anyshape.compile(lambda batch: batch["ids"].sum() + len(batch[0].ids))(batch(2)) == 5


def test_a_profiler_and_a_debugger_keep_working():
    def function(x):
        return x + 1

    def later():
        pass

    lines, earlier = [], sys.gettrace()

    def debugger(frame, event, argument):
        lines.extend([event] * (frame.f_code.co_name == "function"))
        return debugger

    with cProfile.Profile() as profile:
        sys.settrace(debugger)
        try:
            fast = anyshape.compile(function)
            fast(torch.ones(2))
            assert sys.gettrace() is debugger
        finally:
            sys.settrace(earlier)
        later()
    assert (lines, fast.eager_calls) == (["call", "line", "return"], 0)
    assert "later" in {name for _, _, name in pstats.Stats(profile).stats}
