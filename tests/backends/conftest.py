import pytest
from backends.integer_tiles import TARGETS

from anyshape.backends.llvm.target import current_target, runnable_targets


@pytest.fixture(params=list(runnable_targets()))
def target(request, monkeypatch):
    """Whatever the test compiles, here or in a subprocess, is for each target that this processor runs."""
    monkeypatch.setenv("ANYSHAPE_CPU_TARGET", request.param)
    return runnable_targets()[request.param]


@pytest.fixture(params=TARGETS)
def integer_target(request, monkeypatch):
    """As `target`, and also with each extension for integers that this processor has."""
    monkeypatch.setenv("ANYSHAPE_CPU_TARGET", request.param)
    return current_target()
