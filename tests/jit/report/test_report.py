import gc
import re
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import anyshape


def pool(x, weights):
    if x.shape[0] > 64:
        x = x * 2
    return (x @ weights).exp() @ weights.T


def last_reasons(fast):
    text = str(anyshape.explain(fast))
    block = re.findall(r"because +(.*(?:\n {16,}.*)*)", text)[-1]
    return [line.strip() for line in block.splitlines()]


def test_the_whole_text_of_a_report():
    fast, weights = anyshape.compile(pool), torch.ones(3, 2)
    for rows in 5, 64, 65:
        fast(torch.ones(rows, 3), weights)
    text = re.sub(r"[\d.]+ (s|ms|us|ns)\b", "T", str(fast.explain()))
    text = re.sub(r"py:(\d+)", lambda line: f"py:+{int(line[1]) - pool.__code__.co_firstlineno}", text)
    requirement = "weights.shape[0] == x.shape[1]  # test_report.py:+3: return (x @ weights).exp() @ weights.T"
    stages = "T (tracing T, passes T, scheduling T, code generation T, machine code T, prepacking weights T)"
    assert text.splitlines() == [
        "pool: 2 programs, 3 native calls, 0 uncompiled calls",
        "",
        "program 1: 2 calls served",
        "  serves        x: float32[any, any]",
        "                weights: float32[x.shape[1], any]",
        "  runs          whole",
        "  arena         4*weights.shape[1]*x.shape[0] bytes",
        "  because       it was the first call",
        "  guard         x.shape[0] <= 64  # test_report.py:+1: if x.shape[0] > 64:",
        f"  requirement   {requirement}",
        f"  compile time  {stages}",
        "",
        "program 2: 1 call served",
        "  serves        x: float32[any, any]",
        "                weights: float32[x.shape[1], any]",
        "  runs          whole",
        "  arena         4*weights.shape[1]*x.shape[0] + 4*x.shape[0]*x.shape[1] bytes",
        "  because       program 1: the guard `x.shape[0] <= 64` from test_report.py:+1 failed: x.shape[0] is 65",
        "  guard         x.shape[0] >= 65  # test_report.py:+1: if x.shape[0] > 64:",
        f"  requirement   {requirement}",
        f"  compile time  {stages}",
        "",
        "fallbacks     none",
        "bail-outs     none",
    ]


def test_a_long_formula_for_the_arena_is_left_to_the_page(tmp_path):
    layers = [torch.nn.Conv2d(4 * n, 4 * n + 4, 3, 2, 1) for n in range(1, 5)]
    fast = anyshape.compile(torch.nn.Sequential(*layers).requires_grad_(False))
    fast(torch.ones(2, 4, 40, 50))
    assert "  arena         a long formula, which the report's page shows" in str(fast.explain()).splitlines()
    fast.explain().to_html(tmp_path / "report.html")
    assert re.search(r"<code>[^<]{200,} bytes</code>", (tmp_path / "report.html").read_text())


ONE = torch.ones(2)


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({}, {"x": ONE.double()}, "the dtype of `x` was float32, and is now float64"),
        ({}, {"x": ONE[None]}, "the rank of `x` was 1, and is now 2"),
        ({}, {"x": ONE.numpy()}, "the type of `x` was torch.Tensor, and is now numpy.ndarray"),
        ({}, {"y": [ONE + 1]}, "`y` is now passed"),
        ({"y": None}, {}, "`y` is no longer passed"),
        ({"y": None}, {"y": 2}, "the type of `y` was None, and is now int"),
        ({"y": True}, {"y": False}, "the value of `y` was True, and is now False"),
        ({"y": "one secret"}, {"y": "another"}, "the value of `y` has changed"),
        ({"y": [1]}, {"y": [1, 2]}, "the length of `y` was 1, and is now 2"),
        ({"y": {"a": 1}}, {"y": {"a": 1.5}}, "the type of `y['a']` was int, and is now float"),
        ({"y": ONE + 1}, {"y": ONE}, "the identity of `y` was its own, and is now that of `x`"),
    ],
)
def test_a_new_kind_of_argument_is_named(first, second, reason):
    fast = anyshape.compile(lambda x, y=None: x + 1)
    fast(**{"x": ONE, **first})
    fast(**{"x": ONE, **second})
    assert last_reasons(fast) == [f"program 1: {reason}"]


def test_changed_state_and_modes_are_named():
    model = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(0.5)).requires_grad_(False)
    fast = anyshape.compile(model)
    fast(ONE)
    with torch.no_grad():
        fast(ONE)
    assert last_reasons(fast) == ["program 1: PyTorch's gradient mode was on, and is now off"]
    model[1].negative_slope = 0.25
    fast(ONE)
    assert last_reasons(fast) == ["program 1: `1.negative_slope` was 0.5, and is now 0.25"]
    model[0].bias = nn.Parameter(torch.ones(2), requires_grad=False)
    fast(ONE)
    assert last_reasons(fast) == [
        "program 1: `1.negative_slope` was 0.5, and is now 0.25",
        "program 2: `0.bias` has been replaced",
    ]
    assert "requirement   input.shape[0] == 2  # linear.py:" in str(fast.explain())


def test_uncompiled_calls_are_counted_with_their_reasons():
    fast = anyshape.compile(lambda x: x * 2, shapes="profile", profile_runs=2, max_programs=1)
    for _ in range(4):
        fast(np.ones(3))
    fast(np.ones(4))
    with pytest.warns(RuntimeWarning, match="max_programs"):
        fast(np.ones(4))
    text = str(fast.explain())
    assert text.startswith("<lambda>: 1 program, 2 native calls, 4 uncompiled calls")
    assert 'x.shape[0] == 3  # shapes="profile", or a mark' in text
    assert "3 calls: it is being profiled" in text
    assert "1 call: it has 1 program, which is max_programs, and the guard `x.shape[0] == 3` failed" in text


def test_a_bail_out_is_reported_and_explains_the_next_program(positives):
    fast = anyshape.compile(lambda x: positives(x) * 2, shapes="auto")
    for values in [1.0, -1.0], [1.0, 1.0], [1.0, 1.0]:
        fast(anyshape.tensor(values))
    assert re.search(r"bail-outs +1 call: the guard `.* == 1`.* failed: .* is 2", str(fast.explain()))
    assert last_reasons(fast)[0].startswith("program 1: it bailed out, because the guard")


def test_only_calls_inside_profiling_time_their_kernels():
    fast, args = anyshape.compile(pool), (torch.ones(5, 3), torch.ones(3, 2))
    fast(*args)
    assert "slowest" not in str(fast.explain())
    with fast.profiling():
        torch.testing.assert_close(fast(*args), pool(*args))
        fast(*args)
    fast(*args)
    profile = fast.programs[0].profile
    assert profile.calls == 2 and len(profile.nanoseconds) == 2 and all(profile.nanoseconds)
    assert re.search(r"\d+% .* matmul, exp  # test_report.py", str(fast.explain()))


def test_a_kernel_for_other_sizes_gets_no_time():
    fast = anyshape.compile(lambda x: x.softmax(1))
    ran = []
    for shape in (50, 100), (1, 300_000):
        with fast.profiling():
            fast(torch.ones(shape))
        ran.append(sum(map(bool, fast.programs[0].profile.nanoseconds)))
    assert ran[0] == 1 < ran[1]


def test_a_modules_own_explain_wins_and_the_report_is_still_there():
    class Explainer(nn.Linear):
        def explain(self):
            return "mine"

    fast = anyshape.compile(Explainer(2, 2))
    assert fast.explain() == "mine"
    assert "Explainer.forward: 0 programs" in str(anyshape.explain(fast))
    with pytest.raises(anyshape.Error, match="not a plain Linear"):
        anyshape.explain(nn.Linear(2, 2))


def test_history_is_bounded_and_keeps_no_tensor_alive():
    fast = anyshape.compile(lambda x: x + 1)
    for _ in range(1500):
        fast(x := np.ones(2))
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
    assert "1,500 calls served" in str(fast.explain()) and len(fast._family.history.calls) == 1000
    fast.reset()
    assert "0 programs, 0 native calls" in str(fast.explain())
