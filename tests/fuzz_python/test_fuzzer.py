"""A seeded run of the fuzzer, and proof that it finds the faults that it is for."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from fuzz_python.checking import check, eager, shrink
from fuzz_python.generating import draw_program
from fuzz_python.programs import Feature, Program, Step


def program_of(*features):
    steps = tuple(Step(f"result = fast(data({rows}, 0))", calls=1) for rows in (2, 3, 4))
    entry = "def run(PARAMETERS):\n    BODY\nreturn compile(run)"
    return Program(entry, "object", "y = x * 2", "return y, k, out", features, steps)


def runs_twice(function):
    """A faulty compiler, which repeats each effect."""
    return lambda *arguments: (function(*arguments), function(*arguments))[0]


def test_random_programs_equal_eager(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "fuzz_python", "0:40", "--whole"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"ANYSHAPE_CACHE_DIR": str(tmp_path), "ANYSHAPE_CACHE_MB": "64"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"Python to run: (\d+)%", done.stdout)[1]) >= 70, done.stdout


def test_eager_agrees_with_itself():
    assert [seed for seed in range(40) if check(draw_program(seed), eager).difference] == []


def test_most_programs_have_nothing_that_forces_python_to_run():
    assert 100 <= sum(not draw_program(seed).forces_python for seed in range(200)) < 180


@pytest.mark.parametrize(
    ("setup", "effect", "path"),
    [
        ("", "print(k)", "stdout.text"),
        ("", "random.random()", "random.state"),
        ("", "np.random.rand()", "np.random.state"),
        ("v = {'a': [0]}", "v['a'][0] += 1", "v['a'][0]"),
        ("v = iter([1, 2, 3])", "next(v)", "v.left"),
        ("v = itertools.count()", "next(v)", "v is count"),
        ("v = torch.zeros(2)", "v.add_(1)", "v is"),
        ("v = queue.Queue()", "v.put(0)", "v.queue.length"),
        ("Model.calls = 0", "Model.calls += 1", "Model.calls"),
    ],
)
def test_an_effect_that_happens_twice_is_found(setup, effect, path):
    assert check(program_of(Feature(effect, setup)), runs_twice).difference.startswith(f"after step 1, {path}")


@pytest.mark.parametrize(
    ("fault", "path"),
    [
        (lambda view: view.clone(), "x in memory"),
        (lambda view: view.detach(), "result[2][0] is"),
        (lambda view: view.register_hook(lambda gradient: gradient * 2) and view, "x.grad"),
    ],
)
def test_a_view_that_is_copied_or_has_another_gradient_is_found(fault, path):
    def spoils_views(function):
        return lambda x: (*function(x)[:2], [fault(view) for view in function(x)[2]])

    step = Step("x = data(3, 0).requires_grad_(); result = fast(x); (result[0][1:] + result[2][0]).sum().backward()")
    program = program_of(Feature("out.append(x[1:])"))._replace(steps=(step,))
    assert check(program, spoils_views).difference.startswith(f"after step 1, {path}")


def test_a_lost_error_is_found():
    def forgets_errors(function):
        return lambda x: function(x) if len(x) != 3 else None

    program = program_of(Feature("assert len(x) != 3"))
    assert re.match("after step 2, result .*AssertionError", check(program, forgets_errors).difference)


def test_a_failure_is_shrunk_and_printed_as_a_script():
    program = program_of(Feature("k += 1"), Feature("v.append(k)", "v = []"), Feature("out.append(k)"))
    small, _ = shrink(program, runs_twice, check(program, runs_twice).difference)
    assert (small.features, small.steps) == (program.features[1:2], program.steps[:1])
    exec(str(small).replace("from anyshape import compile", ""), script := {"compile": runs_twice})
    assert script["v"] == [0, 0]
