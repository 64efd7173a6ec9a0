import logging
import os
import subprocess
import sys

import numpy as np
import pytest

import anyshape

SCRIPT = """
import anyshape, numpy as np
fast = anyshape.compile(lambda x: x * 2 if len(x) == 6 else x * 3, shapes="auto")
for size in 4, 6, 7:
    fast(np.ones(size))
"""


def branching(x):
    return x * 2 if x.shape[0] == 6 else x * 3


def logged(capsys):
    return capsys.readouterr().err.splitlines()


def run_script(logs):
    environment = {**os.environ, "ANYSHAPE_LOGS": logs}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == ""
    return done.stderr


def test_frame_state_logs_one_line_for_each_change(capsys):
    anyshape.set_logs("+shapes")
    fast = anyshape.compile(lambda x: x * 2, shapes="auto")
    for shape, programs, line in [
        ((2, 4), 1, "frame_state[x] = [2, 4] (new)"),
        ((3, 4), 2, "frame_state[x] = [?, 4] (size(0) 3 != 2)"),
        ((5, 4), 2, None),
        ((5, 6), 3, "frame_state[x] = [?, ?] (size(1) 6 != 4)"),
        ((2, 3, 4), 4, "frame_state[x] = ? (rank 3 != 2)"),
    ]:
        fast(np.ones(shape))
        assert len(fast.programs) == programs
        assert logged(capsys) == [f"[anyshape.jit.frame_state] {line}"] * bool(line)


def test_a_fixed_size_warns_once_for_a_function(caplog):
    caplog.set_level(logging.DEBUG, "anyshape.capture.violations")
    fast = anyshape.compile(lambda x: branching(x) + (x.shape[0] == 9), shapes="auto")
    levels = []
    for size in 4, 6, 7, 9:
        caplog.clear()
        fast(np.ones(size))
        levels.append([record.levelname for record in caplog.records])
    assert levels == [[], ["WARNING"], [], ["DEBUG"]]


def test_no_warning_comes_before_an_error(caplog):
    fast = anyshape.compile(lambda x, y: branching(x).sum() + branching(y).sum(), shapes="auto")
    fast(np.ones(4), np.ones(4))
    anyshape.mark_dynamic(marked := np.ones(6), 0)
    with pytest.raises(anyshape.ConstraintViolationError):
        fast(marked, np.ones(6))
    assert not caplog.records


def test_nothing_prints_by_default():
    assert run_script("") == ""


def test_the_environment_selects_logs():
    lines = run_script(" recompiles, -shapes").splitlines()
    assert lines == [
        "[anyshape.jit.history] <lambda>: compiled program 2, because",
        "  program 1: the guard `x.shape[0] == 4` failed: x.shape[0] is 6",
        "[anyshape.jit.history] <lambda>: compiled program 3, because",
        "  program 1: the guard `x.shape[0] == 4` failed: x.shape[0] is 7",
        "  program 2: the guard `x.shape[0] == 6` from <string>:3 failed: x.shape[0] is 7",
    ]


def test_an_unknown_name_lists_the_valid_ones():
    anyshape.set_logs("timing")
    with pytest.raises(anyshape.Error, match=r"(?s)no log named 'recompile'.*shapes, recompiles, guards.*jit\.variant"):
        anyshape.set_logs("graph,+recompile")
    assert logging.getLogger("anyshape.support.timing").level == logging.INFO
    assert logging.getLogger("anyshape.passes").level == logging.NOTSET
    assert "the topics are shapes, recompiles" in run_script("recompile")


@pytest.mark.parametrize(
    ("selection", "logger", "shown", "hidden"),
    [
        ("guards", "jit.variant", "guard x.shape[0] == 6  # test_logs.py:", None),
        ("graph", "passes", "def program(x: f64[x.shape[0]])", "# after tracing"),
        ("+graph", "passes", "# after tracing", None),
        ("code", "backends.cpu", "b0[", "define "),
        ("+code", "backends.cpu", "define ", None),
        ("timing", "support.timing", "branching: compiling took", None),
        ("+recompiles", "jit.history", "it was the first call", None),
        ("+jit.frame_state", "jit.frame_state", "frame_state[x] = [6] (new)", None),
        ("+anyshape.jit.frame_state,-jit", "jit.frame_state", "frame_state[x]", None),
    ],
)
def test_a_selection_shows_its_own_lines_and_a_warm_call_logs_nothing(selection, logger, shown, hidden, capsys):
    anyshape.set_logs(selection)
    fast = anyshape.compile(branching)
    fast(np.ones(6))
    text = capsys.readouterr().err
    assert shown in text and (hidden is None or hidden not in text)
    assert {line.split()[0] for line in text.splitlines() if line.startswith("[")} == {f"[anyshape.{logger}]"}
    fast(np.ones(6))
    assert logged(capsys) == []


def test_a_warm_call_never_enters_the_logging_module():
    fast, x, files = anyshape.compile(branching), np.ones(6), set()
    fast(x)
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        fast(x)
    finally:
        sys.setprofile(None)
    assert logging.__file__ not in files and any("anyshape" in file for file in files)


def test_a_line_is_printed_once_where_the_program_has_its_own_handler(capsys):
    handler = logging.StreamHandler(sys.stderr)
    logging.getLogger().addHandler(handler)
    try:
        anyshape.set_logs("+shapes")
        anyshape.compile(branching)(np.ones(6))
    finally:
        logging.getLogger().removeHandler(handler)
    assert logged(capsys) == ["frame_state[x] = [6] (new)"]
