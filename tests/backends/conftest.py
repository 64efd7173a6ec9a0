import pytest

from anyshape.backends.llvm.target import runnable_targets


@pytest.fixture(params=list(runnable_targets()))
def target(request, monkeypatch):
    """Whatever the test compiles, here or in a subprocess, is for each target that this processor runs."""
    monkeypatch.setenv("ANYSHAPE_CPU_TARGET", request.param)
    return runnable_targets()[request.param]
