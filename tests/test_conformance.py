"""A sample of the conformance run, and that its judge can tell a wrong answer."""

import os
from argparse import Namespace

import pytest
import torch

import anyshape

EVERY = 24  # Of the entries, in the order of their names.


@pytest.fixture
def conformance():
    """Imported late, since PyTorch's database of samples is slow to load."""
    import judging
    import operators

    return Namespace(judging=judging, operators=operators)


def test_a_sample_of_the_entries_is_as_good_as_the_docs_say(conformance):
    from tabulating import read_table

    judging, promised = conformance.judging, read_table(conformance.operators.PAGE)
    entries = judging.entries(torch.float32)
    if f"With PyTorch {torch.__version__.partition('+')[0]}," in conformance.operators.PAGE.read_text():
        assert promised.keys() == entries.keys()  # Other releases have other entries.
    for name in sorted(entries.keys() & promised.keys())[::EVERY]:
        outcome = judging.judge_entry(entries[name], torch.float32, most=2)
        assert judging.VERDICTS.index(outcome.verdict) <= judging.VERDICTS.index(promised[name]), (name, outcome)


@pytest.mark.parametrize(
    ("eager", "compiled", "cause"),
    [
        (lambda x: x * 2, lambda x: x * 2.001, "result 0"),
        (lambda x: x * 2, lambda x: x.double() * 2, "in place of"),
        (lambda x: x * 2, lambda x: x.mul_(2), "result 1"),
        (torch.rand_like, lambda x: torch.rand_like(x) * 0.9, "distribution"),
        (torch.rand_like, lambda x: torch.rand(()) * x, "distribution"),
    ],
)
def test_the_judge_finds_a_wrong_answer(conformance, eager, compiled, cause):
    verdict, detail = conformance.judging.judge_sample(eager, anyshape.compile(compiled), ((torch.ones(64),), {}))
    assert verdict == "wrong" and cause in detail


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_run_goes_on_after_an_entry_ends_its_process(conformance, monkeypatch):
    def judge(entry, *options):
        return os._exit(7) if entry.name == "cos" else conformance.judging.Outcome()

    monkeypatch.setattr(conformance.operators, "judge_entry", judge)
    options = Namespace(dtype=torch.float32, samples=1, constants=False, gradients=False)
    outcomes = dict(conformance.operators.judged(["abs", "cos", "sin"], options))
    assert [outcome.verdict for outcome in outcomes.values()] == ["native", "crashed", "native"]
    assert "status 7" in outcomes["cos"].detail
