"""A seeded run of the fuzzer, and proof that it finds the faults that it is for."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fuzz import sweeping
from fuzz.cases import Case, Data, Step
from fuzz.checking import Verdict, check
from fuzz.oracle import Invalid, expectations_of
from fuzz.shrinking import shrink
from fuzz.sweeping import check_in_child

from anyshape.backends.llvm.ir import Function, Pointer


def case_of(*steps, **options):
    calls = tuple({"v0": Data(shape, torch.float32, 0)} for shape in [(3, 16), (5, 19)])
    steps = tuple(Step(f"v{number}", *step) for number, step in enumerate(steps, 1))
    return Case(calls, {}, steps, (steps[-1].name,), compiles_quickly=True, **options)


def verdict_of(case, check=check):
    return check(case, expectations_of(case))


@pytest.mark.parametrize("first", [pytest.param(0, marks=pytest.mark.slow), 600])  # With one thread, and with three.
def test_random_programs_equal_eager(first):
    command = [sys.executable, "-m", "fuzz", f"{first}:{first + 30}", "--whole"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) right", done.stdout)[1]) >= 28


def test_random_layers_in_integers_are_near_eager():
    command = [sys.executable, "-m", "fuzz", "--precision", "45:55"]  # With one thread, and with three.
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "10 right" in done.stdout, done.stdout + done.stderr


def test_a_wrong_result_is_shrunk_to_its_step_and_printed_as_a_script(monkeypatch):
    case = case_of(("v0.flip(0)", "plain"), ("v1 * 2", "plain"), ("v2.sum(1)", "plain"))
    assert verdict_of(case).kind == "right"
    emit = Function.emit
    monkeypatch.setattr(Function, "emit", lambda self, text, *rest: emit(self, text.replace("fmul", "fadd"), *rest))
    small, verdict = shrink(case, verdict_of(case), check)
    assert verdict.kind == "mismatch" and list(map(str, small.steps)) == ["v2 = v1 * 2"]
    assert [call["v1"].shape for call in small.calls] == [(2, 2)]
    exec(str(small), script := {})
    assert torch.equal(script["results"][0], small.calls[0]["v1"].make() + 2)


def test_a_crash_is_shrunk_too(monkeypatch, capsys):
    case = case_of(("v0.flip(0)", "plain"), ("v1 * 2", "plain"))
    monkeypatch.setenv("ANYSHAPE_NUM_THREADS", "1")  # The sweep sets it.
    monkeypatch.setattr(sweeping, "draw_case", lambda _: (case, expectations_of(case)))
    monkeypatch.setattr(sweeping, "check", lambda case, _: os.abort() if "flip" in case.source else Verdict("right"))
    assert sweeping.sweep([0], shrinks=True, shows_excused=False) == {"crash": 1}
    printed = capsys.readouterr().out
    assert "flip" in printed and "* 2" not in printed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_right_value_of_a_long_sum_is_not_eagers_rounding_of_it(dtype):
    case = case_of(("(v0 / 3).norm(1)", "smooth"))._replace(calls=({"v0": Data((30_000,), dtype, 0, "flags")},))
    (expectation,) = expectations_of(case)
    exact = torch.tensor(int(case.calls[0]["v0"].make().sum()) / 3, dtype=dtype)
    eagers_error = expectation.outcome["v1"] - exact
    assert not expectation.wrong_elements("v1", exact)
    assert expectation.wrong_elements("v1", exact + eagers_error / 2)


def test_a_score_that_float32_swallows_stays_swallowed():
    expectation, _ = expectations_of(case_of(("(v0 - 1e9).softmax(1)", "smooth")))
    assert expectation.right_value("v1").eq(1 / 16).all()


def test_an_error_of_one_part_in_fifty_thousand_is_not_taken_for_rounding():
    case = case_of(("(v0 / 3).softmax(1) * 50", "smooth"))
    expectation, _ = expectations_of(case)
    wanted = expectation.outcome["v1"]
    in_float64 = ((case.calls[0]["v0"].make().double() / 3).softmax(1) * 50).float()
    assert not expectation.wrong_elements("v1", in_float64).any()
    assert expectation.wrong_elements("v1", wanted * (1 + 2e-5)).all()


def test_a_rounded_value_never_reaches_a_comparison():
    with pytest.raises(Invalid):
        expectations_of(case_of(("v0 / 3 * 3", "smooth"), ("v1 > 1", "jump")))


@pytest.mark.parametrize(
    ("access", "guards", "kind"),
    [("load", "end", "crash"), ("store", "end", "crash"), ("store", "start", "stray write")],
)
def test_the_checked_mode_catches_a_vector_that_overruns(access, guards, kind, monkeypatch):
    case = case_of(("v0[-1:, -3:].exp()", "smooth"), guards=guards)
    assert verdict_of(case, check_in_child).kind == "right"
    masked = getattr(Pointer, access)
    monkeypatch.setattr(Pointer, access, lambda pointer, *arguments: masked(pointer, *arguments[:1]))
    assert verdict_of(case, check_in_child).kind == kind
