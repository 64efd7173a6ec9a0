"""Runs a program eagerly and compiled, and compares the two after every step."""

import contextlib
import contextvars
import functools
import io
import linecache
import os
import random
import re
from typing import NamedTuple

import numpy as np
import torch
from fuzz_python.observing import Raised, agree, snapshot
from fuzz_python.programs import PRELUDE

# Compiled code may give the right gradient where eager raises one of these. The comparison ends there.
_LIMITS_OF_EAGER = re.compile("the graph a second time|modified by an inplace operation|returns multiple views")


class Outcome(NamedTuple):
    difference: str | None
    calls: int = 0  # These returned, in steps that agreed with eager.
    native_calls: int = 0


def eager(function):
    return function


@contextlib.contextmanager
def _fresh_process_state():
    """Undoes all that a program can change outside its namespace."""
    relu, forward = torch.nn.functional.relu, torch.nn.ReLU.forward
    random.seed(0)
    np.random.seed(0)
    try:
        with torch.enable_grad(), contextlib.redirect_stdout(io.StringIO()) as printed:
            yield printed
    finally:
        torch.nn.functional.relu, torch.nn.ReLU.forward = relu, forward
        for name in [name for name in os.environ if name.startswith("FUZZ_")]:
            del os.environ[name]


_compiled = functools.lru_cache(256)(compile)


def _code(text, name):
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    return _compiled(text, name, "exec")


def _run(program, compiler, expected=None):
    """Gives each step's snapshot and the count of eager calls so far. It stops at a difference from `expected`."""
    namespace, records = {"__name__": "program", "compile": compiler}, []
    with _fresh_process_state() as printed:
        exec(_code(PRELUDE, "prelude.py"), namespace)
        hidden = {*namespace, "fast", "build"}
        exec(_code(program.source, "program.py"), namespace)
        shared = {
            "stdout": printed,
            "os.environ": os.environ,
            "random": random.random.__self__,
            "np.random": np.random.rand.__self__,
        }
        for number, step in enumerate(program.steps[: None if expected is None else len(expected)]):
            code, namespace["result"] = _code(program.text_of(step), "step.py"), None
            try:
                exec(code, namespace)
            except Exception as error:
                namespace["result"] = error
                if expected is None and _LIMITS_OF_EAGER.search(str(error)):
                    break
            roots = {name: value for name, value in namespace.items() if name not in hidden and name[:2] != "__"}
            leaves = snapshot({"result": namespace["result"], **roots, **shared, "grad mode": torch.is_grad_enabled()})
            records.append((leaves, getattr(namespace["fast"], "eager_calls", None)))
            if expected and _difference(expected[number][0], leaves):
                break
    return records


def _difference(wanted, got):
    for path in wanted | got:
        if not agree(theirs := wanted.get(path, "nothing"), ours := got.get(path, "nothing")):
            return f"{path} is {ours}, where eager has {theirs}"
    return None


def check(program, compiler):
    expected = contextvars.Context().run(_run, program, eager)
    actual = contextvars.Context().run(_run, program, compiler, expected)
    calls = native_calls = eager_before = 0
    for number, (step, (wanted, _), (got, eager_calls)) in enumerate(
        zip(program.steps, expected, actual, strict=False)
    ):
        if difference := _difference(wanted, got):
            return Outcome(f"after step {number + 1}, {difference}", calls, native_calls)
        if not any(isinstance(leaf, Raised) for leaf in wanted.values()):
            calls += step.calls
            native_calls += 0 if eager_calls is None else max(step.calls - (eager_calls - eager_before), 0)
        eager_before = eager_calls
    return Outcome(None, calls, native_calls)


def shrink(program, compiler, difference):
    """Drops each feature and step that the program does not need in order to differ from eager."""
    for part in (*program.features, *reversed(program.steps)):
        if found := check(smaller := program.without(part), compiler).difference:
            program, difference = smaller, found
    return program, difference
